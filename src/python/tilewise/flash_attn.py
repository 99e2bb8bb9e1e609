"""FlashAttention-2's seven functions, with its argument order and conventions.

docs/pytorch.md lists the differences.
"""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._append import append
from ._attention import attention, attention_paged, attention_varlen
from ._frameworks import torch_tensors
from ._keywords import DENSE, array, expect_axes, integer, real

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def _expect_tensors(**optional: Any) -> None:
    for name, x in optional.items():
        if x is not None:
            array(torch_tensors, name, x)


def _in_own_type(q: Tensor) -> contextlib.AbstractContextManager[Any]:
    """flash-attn ignores autocast, so callers pick a 16-bit type by hand, and expect it back."""
    if q.dtype in (torch.float16, torch.bfloat16) and not q.is_meta:
        device = q.device.type
        if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != q.dtype:
            return torch.autocast(device, q.dtype)
    return contextlib.nullcontext()


def _options(
    scale: float | None, causal: bool, window: Sequence[Any], softcap: float, slopes: Tensor | None
) -> dict[str, Any]:
    if window is None or len(window) != 2 or window[0] is None or window[1] is None:
        raise ValueError(f"window_size is {window!r}; expected (left, right), with -1 for no bound")
    softcap = real("softcap", torch_tensors.unwrapped(softcap))
    _expect_tensors(alibi_slopes=slopes)
    return {
        "scale": torch_tensors.unwrapped(scale),
        "causal": bool(causal),
        "window": tuple(int(side) if side >= 0 else None for side in window),
        "softcap": None if softcap <= 0 else softcap,
        "alibi_slopes": None if slopes is None else slopes.detach(),
    }


def _their_lse(lse: Tensor) -> Tensor:
    return lse.masked_fill(lse == -math.inf, math.inf)


def _attend(
    operands: Sequence[Tensor],
    packing: tuple[Any, ...],
    dropout_p: float,
    scores: tuple[Any, ...],
    deterministic: bool,
    return_attn_probs: bool,
    block_table: Tensor | None = None,
) -> Any:
    q, k, v = operands
    function: Any = attention_varlen if packing else attention
    if block_table is not None:
        function = functools.partial(_varlen_paged, block_table)
    options = _options(*scores)
    dropout_p = real("dropout_p", torch_tensors.unwrapped(dropout_p))
    options.update(dropout=dropout_p, deterministic=bool(deterministic))
    if packing:
        _expect_tensors(cu_seqlens_q=packing[0], cu_seqlens_k=packing[1], block_table=block_table)
        packing = (
            *packing[:2],
            torch_tensors.unwrapped(packing[2]),
            torch_tensors.unwrapped(packing[3]),
        )
    with _in_own_type(array(torch_tensors, "q", q)):
        if not return_attn_probs:
            return function(q, k, v, *packing, **options)
        if dropout_p > 0:
            options["seed"] = torch.randint(2**63 - 1, (), device=q.device)
        out, lse = function(q, k, v, *packing, return_lse=True, **options)
        if dropout_p > 0:
            return out, _their_lse(lse), _signed_weights(q, k, packing, block_table, options)
    return out, _their_lse(lse), q.new_empty(0)


def _varlen_paged(
    table: Tensor, q: Tensor, k: Tensor, v: Tensor, *packing: Any, **options: Any
) -> Any:
    cu_q, cu_k, longest_q, _ = packing
    return attention_paged(
        q, k, v, table, cu_k.diff(), cu_seqlens_q=cu_q, max_seqlen_q=longest_q, **options
    )


@torch.no_grad()
def _signed_weights(
    q: Tensor, k: Tensor, packing: tuple[Any, ...], table: Tensor | None, options: Any
) -> Tensor:
    """The softmax, (B, H, Sq, Sk), negative where dropped. One-hot values read it out."""
    if packing:  # Dropout counts rows from each sequence's start, so unpacking changes nothing.
        cu_q, cu_k, longest_q, longest_k = packing
        q = _unpacked(q, cu_q, longest_q)
        if table is None:
            k = _unpacked(k, cu_k, longest_k)
        else:
            k = k[table.clamp(0, len(k) - 1)].flatten(1, 2)[:, :longest_k]
        options = {**options, "q_lengths": cu_q.diff(), "kv_lengths": cu_k.diff()}
    batch, keys, kv_heads, size = k.shape
    weights = q.new_empty(batch, q.shape[2], q.shape[1], keys)
    key = torch.arange(keys, device=k.device)
    uniform: Any = {**options, "alibi_slopes": None}  # With q = 0, no kept weight can underflow.
    undropped: Any = {**options, "dropout": 0.0}
    for first in range(0, keys, size):
        one_hot = (key[:, None] == key[first : first + size]).to(k.dtype)
        v = one_hot[:, None].repeat(batch, 1, kv_heads, 1)
        kept = attention(torch.zeros_like(q), k, v, **uniform) > 0
        part = attention(q, k, v, **undropped)
        least = torch.finfo(part.dtype).tiny * torch.finfo(part.dtype).eps  # So that it has a sign.
        part = torch.where(kept, part, -part.clamp(min=least))
        weights[..., first : first + size] = part.transpose(1, 2)
    return weights


def _unpacked(x: Tensor, starts: Tensor, longest: int) -> Tensor:
    if len(x) == 0:
        return x.new_zeros(len(starts) - 1, longest, *x.shape[1:])
    return x[(starts[:-1, None] + torch.arange(longest, device=x.device)).clamp(max=len(x) - 1)]


def _unbound(name: str, packed: Tensor, rank: int) -> Sequence[Tensor]:
    if not isinstance(packed, Tensor):
        raise TypeError(f"{name} is a {type(packed).__name__}; expected {torch_tensors.kind}")
    if packed.ndim != rank or packed.shape[-3] != len(name):
        rows = "B, S" if rank == 5 else "T"
        expected = f"({rows}, {len(name)}, H, D)"
        raise ValueError(f"{name} has shape {tuple(packed.shape)}; expected {expected}")
    return packed.unbind(-3)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q (B, Sq, H, D), k and v (B, Sk, Hk, D) -> out, or (out, lse, S_dmask)."""
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    return _attend((q, k, v), (), dropout_p, scores, deterministic, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv (B, S, 3, H, D)."""
    operands = _unbound("qkv", qkv, 5)
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    return _attend(operands, (), dropout_p, scores, deterministic, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q (B, Sq, H, D), kv (B, Sk, 2, Hk, D)."""
    operands = q, *_unbound("kv", kv, 5)
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    return _attend(operands, (), dropout_p, scores, deterministic, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """q (Tq, H, D), k and v (Tk, Hk, D). With a block_table they are (pages, page size, Hk, D),
    and there is no backward pass."""
    packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    return _attend(
        (q, k, v), packing, dropout_p, scores, deterministic, return_attn_probs, block_table
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv (T, 3, H, D)."""
    operands = _unbound("qkv", qkv, 4)
    packing = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    return _attend(operands, packing, dropout_p, scores, deterministic, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q (Tq, H, D), kv (Tk, 2, Hk, D)."""
    operands = q, *_unbound("kv", kv, 4)
    packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    return _attend(operands, packing, dropout_p, scores, deterministic, return_attn_probs)


def _expect_tables(cos: Tensor, sin: Tensor, capacity: int, size: int) -> None:
    if cos.shape != sin.shape or cos.ndim != 2 or len(cos) < capacity or 2 * cos.shape[1] > size:
        raise ValueError(
            f"rotary_cos and rotary_sin have shapes {tuple(cos.shape)} and {tuple(sin.shape)}; "
            f"expected both to be (at least {capacity}, at most {size // 2})"
        )


def _rotated(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    pairs = cos.shape[1]
    positions = positions.clamp(0, len(cos) - 1)  # On a GPU nothing has checked them.
    wide = torch.promote_types(x.dtype, torch.float32)
    cos, sin = (table[positions][:, :, None].to(wide) for table in (cos, sin))
    first = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    result = x.clone()
    result[..., first] = x[..., first] * cos - x[..., second] * sin
    result[..., second] = x[..., first] * sin + x[..., second] * cos
    return result


def _expect_lengths(cache_seqlens: Any, batch: int, most: int) -> None:
    if isinstance(cache_seqlens, Tensor):
        if cache_seqlens.shape != (batch,):
            raise ValueError(
                f"cache_seqlens has shape {tuple(cache_seqlens.shape)}; expected (B) = ({batch})"
            )
        if not cache_seqlens.is_cpu or torch.compiler.is_compiling():
            return  # Reading them would synchronise.
        lengths = cache_seqlens.tolist()
    else:
        lengths = [integer(torch_tensors, "cache_seqlens", cache_seqlens)]
    if not all(0 <= length <= most for length in lengths):
        raise ValueError(f"cache_seqlens is {cache_seqlens}; expected 0 to {most}")


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v, if given, into the caches at cache_seqlens, and attends to them. They are
    (Bc, Smax, Hk, D), or (pages, page size, Hk, D) with a block_table. The caller advances the
    lengths. There is no backward pass."""
    if block_table is not None and cache_batch_idx is not None:
        raise ValueError("block_table and cache_batch_idx are both given; expected at most one")
    if (k is None) != (v is None) or (rotary_cos is None) != (rotary_sin is None):
        raise ValueError("k goes with v, and rotary_cos with rotary_sin; expected both or neither")
    if k is not None and cache_seqlens is None:
        raise ValueError("k is given but cache_seqlens is not; expected where to write it")
    if k is None and rotary_cos is not None:
        raise ValueError("rotary_cos is given but k is not; expected new keys to rotate")
    for name, x in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache)):
        expect_axes(torch_tensors, name, x, DENSE)
    if k is not None:
        expect_axes(torch_tensors, "k", k, DENSE)
    _expect_tensors(rotary_cos=rotary_cos, rotary_sin=rotary_sin)
    _expect_tensors(cache_batch_idx=cache_batch_idx, block_table=block_table)
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    batch = len(q)
    # A cache's rows are pages too, one for each sequence.
    table = block_table if cache_batch_idx is None else cache_batch_idx[:, None]
    if table is None:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    capacity = k_cache.shape[1] * (1 if table is None else table.shape[-1])
    lengths = capacity if cache_seqlens is None else cache_seqlens
    most = capacity - (0 if k is None else k.shape[1])
    # Unless their order matters, all queries turn by the first one's angle.
    turns = q.shape[1] if causal or options["window"] != (None, None) else 1
    if rotary_cos is not None and rotary_sin is not None:
        _expect_tables(rotary_cos, rotary_sin, capacity, q.shape[3])
        most = min(most, len(rotary_cos) - turns)
    _expect_lengths(lengths, batch, most)
    if not isinstance(lengths, Tensor):
        lengths = torch.full((batch,), lengths, dtype=torch.int32, device=q.device)

    if k is not None and v is not None:
        if rotary_cos is not None and rotary_sin is not None:
            slots = lengths[:, None] + torch.arange(k.shape[1], device=q.device)
            positions = lengths[:, None] + torch.arange(turns, device=q.device)
            q = _rotated(q, positions, rotary_cos, rotary_sin, rotary_interleaved)
            k = _rotated(k, slots, rotary_cos, rotary_sin, rotary_interleaved)
        lengths = lengths + k.shape[1]
        append(k, v, k_cache, v_cache, lengths, page_table=table)

    if cache_batch_idx is not None and (q.shape[-1] % 8 or v_cache.shape[-1] % 8):
        # A GPU needs these head sizes padded, which pages never are.
        k_cache, v_cache, table = k_cache[cache_batch_idx], v_cache[cache_batch_idx], None
    options.update(kv_starts=cache_leftpad, return_lse=bool(return_softmax_lse))
    with _in_own_type(q):
        if table is None:
            result = attention(q, k_cache, v_cache, kv_lengths=lengths, **options)
        else:
            result = attention_paged(q, k_cache, v_cache, table, lengths, **options)
    return (result[0], _their_lse(result[1])) if return_softmax_lse else result
