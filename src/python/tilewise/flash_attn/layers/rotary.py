"""flash_attn.layers.rotary, in PyTorch operations where flash-attn has a Triton kernel.

cos and sin are (positions, n), and rotate the first 2n channels of each head. A pair of channels is
two neighbours if `interleaved`, and otherwise channels i and n + i.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _rotary

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Every pair (a, b) becomes (-b, a)."""
    pairs = x.shape[-1] // 2
    return _rotary.rotate(x, x.new_zeros(pairs), x.new_ones(pairs), interleaved)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """x is (B, S, H, D), and the tables (S, n) or (B, S, n). The result has the wider type."""
    x = x.to(torch.promote_types(x.dtype, cos.dtype))
    return _rotary.rotate(x, cos.unsqueeze(-2), sin.unsqueeze(-2), interleaved)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """x is (B, S, H, D), or (T, H, D) with cu_seqlens. A sequence's first token has the position
    `seqlen_offsets`, an integer or (B,)."""
    if x.ndim != (4 if cu_seqlens is None else 3):
        expected = "(B, S, H, D), or (T, H, D) with cu_seqlens"
        raise ValueError(f"x has shape {tuple(x.shape)}; expected {expected}")
    rows = x.shape[1] if cu_seqlens is None else max_seqlen or 0
    rows += 0 if isinstance(seqlen_offsets, Tensor) else seqlen_offsets
    if cos.shape != sin.shape or cos.ndim != 2 or len(cos) < rows or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"cos and sin have shapes {tuple(cos.shape)} and {tuple(sin.shape)}; "
            f"expected both to be (at least {rows}, at most {x.shape[-1] // 2})"
        )
    positions = _rotary.positions(x, seqlen_offsets, cu_seqlens)
    result = _rotary.rotate_at(x, positions, cos.detach(), sin.detach(), interleaved)
    return _overwrite(x, result) if inplace else result


apply_rotary_emb_func = apply_rotary_emb


@torch.no_grad()
def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """flash_attn.ops.triton.rotary's function, which has no gradient. `conjugate` rotates back."""
    sin = -sin if conjugate else sin
    return apply_rotary_emb(
        x, cos, sin, interleaved, inplace, seqlen_offsets, cu_seqlens, max_seqlen
    )


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates q and k in place. qkv is (B, S, 3, H, D), or (B, S, num_heads_q + 2 Hk, D)."""
    heads = qkv.flatten(2, -2)
    q_heads = qkv.shape[3] if qkv.ndim == 5 else num_heads_q
    if q_heads is None:
        raise ValueError("num_heads_q is None; expected a number, since qkv has four axes")
    kv_heads = (heads.shape[2] - q_heads) // 2
    q, k, v = heads.split([q_heads, kv_heads, kv_heads], 2)  # type: ignore[no-untyped-call]
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q = apply_rotary_emb(q, cos, sin, interleaved, seqlen_offsets=seqlen_offsets)
    k = apply_rotary_emb(k, cos_k, sin_k, interleaved, seqlen_offsets=seqlen_offsets)
    return _overwrite(qkv, torch.cat([q, k, v], 2).reshape(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Rotates k in place. kv is (B, S, 2, Hk, D)."""
    k, v = kv.unbind(2)
    k = apply_rotary_emb(k, cos, sin, interleaved, seqlen_offsets=seqlen_offsets)
    return _overwrite(kv, torch.stack([k, v], 2))


def _overwrite(x: Tensor, result: Tensor) -> Tensor:
    """flash-attn writes in place without telling autograd, so callers pass leaves and the views of
    unbind(), which copy_ would refuse. Gradients flow through the returned tensor."""
    x.data.copy_(result.detach())
    return result if result.requires_grad else x


class RotaryEmbedding(torch.nn.Module):
    """RoPE with cached tables. A `scale_base` adds XPos's decay with distance."""

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved = dim, float(base), interleaved
        self.scale_base = scale_base
        channels = torch.arange(0, dim, 2, dtype=torch.float32, device=device)
        decay = None if scale_base is None else (channels / dim + 0.4) / 1.4
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", decay, persistent=False)
        # Subclasses in other packages use these private names, and those of the two methods below.
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        channels = torch.arange(0, self.dim, 2, dtype=torch.float32, device=device)
        return torch.pow(self.base, channels / self.dim).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        old = self._cos_cached
        fits = old is not None and (old.device, old.dtype) == (device, dtype)
        # Autograd cannot save a table that was made under inference_mode.
        if fits and seqlen <= self._seq_len_cached and not (self.training and old.is_inference()):
            return
        # A model that was cast to 16 bits has cast the buffer, but angles need all of fp32.
        exact = self.inv_freq.dtype == torch.float32
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        angles = positions * (self.inv_freq if exact else self._compute_inv_freq(device))
        tables, decay = torch.stack([angles.cos(), angles.sin()]), angles.new_ones(())
        if self.scale is not None and self.scale_base is not None:
            decay = self.scale ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (tables / decay).to(dtype)
        self._cos_cached, self._sin_cached = (tables * decay).to(dtype)
        self._seq_len_cached = seqlen

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotates qkv in place, or q and kv. With a tensor of offsets, `max_seqlen` says how long
        the tables must be."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = seqlen_offset + qkv.shape[1]
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        if self._cos_cached is None:
            raise ValueError("max_seqlen is None; expected a length, as seqlen_offset is a tensor")
        q_tables = self._cos_cached, self._sin_cached
        k_tables = q_tables if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, *q_tables, *k_tables, self.interleaved, seqlen_offset, num_heads_q
            )
        q = apply_rotary_emb(qkv, *q_tables, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *k_tables, self.interleaved, seqlen_offset)
