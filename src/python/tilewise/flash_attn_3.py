"""FlashAttention-3's interface, on Tilewise. docs/flash-attn.md lists the differences.

It has no dropout, so the fourth argument is the scale. num_splits, pack_gqa, sm_margin and
scheduler_metadata only tune FlashAttention-3's kernels, and are ignored.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._frameworks import torch_tensors
from ._keywords import DENSE, expect_axes
from ._merge import merge
from ._native.abi import Unsupported
from .flash_attn import _common, _kvcache

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def _options(
    operands: Sequence[Tensor],
    descales: Sequence[Tensor | None],
    scores: tuple[Any, ...],
    attention_chunk: int,
    return_lse: bool,
) -> dict[str, Any]:
    if attention_chunk > 0:
        raise Unsupported(f"attention_chunk is {attention_chunk}; no backend takes chunks")
    options = {**_common.score_options(*scores), "return_lse": bool(return_lse)}
    for name, x, descale in zip("qkv", operands, descales, strict=True):
        _common.expect_tensors(**{name: x, f"{name}_descale": descale})
        # Engines pass descales whatever the type, and FlashAttention-3 reads them only for fp8.
        if descale is not None and x.dtype == torch.float8_e4m3fn:
            options[f"{name}_scale"] = descale.detach()
    return options


def _with_qv(q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """MLA's scores q.k + qv.v are one dot product of longer heads, with the same default scale."""
    _common.expect_tensors(qv=qv)
    return (q, k, v) if qv is None else (torch.cat([q, qv], -1), torch.cat([k, v], -1), v)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """q (B, Sq, H, D), k (B, Sk, Hk, D), v (B, Sk, Hk, Dv) -> out, or (out, lse). The descales of
    fp8 inputs are (B, Hk), and their result is bf16."""
    descales, scores = (
        (q_descale, k_descale, v_descale),
        (softmax_scale, causal, window_size, softcap),
    )
    options = _options((q, k, v), descales, scores, attention_chunk, return_attn_probs)
    options["deterministic"] = bool(deterministic)
    return _common.attend(*_with_qv(q, k, v, qv), (), None, options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """qkv (B, S, 3, H, D), or (B, S, num_heads_q + 2 Hk, D)."""
    if num_heads_q is not None and isinstance(qkv, Tensor) and qkv.ndim == 4:
        q, k, v = qkv.tensor_split([num_heads_q, (qkv.shape[2] + num_heads_q) // 2], 2)
    else:
        q, k, v = _common.unbind("qkv", qkv, 5)
    descales, scores = (
        (q_descale, k_descale, v_descale),
        (softmax_scale, causal, window_size, softcap),
    )
    options = _options((q, k, v), descales, scores, attention_chunk, return_attn_probs)
    return _common.attend(q, k, v, (), None, {**options, "deterministic": bool(deterministic)})


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """q (Tq, H, D), k and v (Tk, Hk, D). A side whose cu_seqlens is None is dense. seqused_q and
    seqused_k, (B,), say how many of each sequence's tokens are in use."""
    descales, scores = (
        (q_descale, k_descale, v_descale),
        (softmax_scale, causal, window_size, softcap),
    )
    options = _options((q, k, v), descales, scores, attention_chunk, return_attn_probs)
    options.update(q_lengths=seqused_q, kv_lengths=seqused_k, deterministic=bool(deterministic))
    q, k, v = _with_qv(q, k, v, qv)
    if cu_seqlens_q is None and cu_seqlens_k is None:
        return _common.attend(q, k, v, (), None, options)

    dense_rows = q.shape[:2] if cu_seqlens_q is None else None
    if cu_seqlens_q is None:
        q, cu_seqlens_q, max_seqlen_q = _packed("q", q)
    if cu_seqlens_k is None:
        (k, cu_seqlens_k, max_seqlen_k), v = _packed("k", k), v.flatten(0, 1)
    packing = _common.read_packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    out, lse = _common.attend(q, k, v, packing, None, {**options, "return_lse": True})
    if dense_rows is not None:
        out, lse = out.unflatten(0, dense_rows), lse.unflatten(1, dense_rows).transpose(0, 1)
    return (out, lse) if return_attn_probs else out


def _packed(name: str, x: Tensor) -> tuple[Tensor, Tensor, int]:
    """A dense batch as a packed one, with its cu_seqlens and max_seqlen."""
    expect_axes(torch_tensors, name, x, DENSE)
    starts = torch.arange(len(x) + 1, dtype=torch.int32, device=x.device) * x.shape[1]
    return x.flatten(0, 1), starts, x.shape[1]


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v, if given, into the caches at cache_seqlens, and attends to them. They are
    (Bc, Smax, Hk, D), or (pages, page size, Hk, D) with a page_table. q is packed if there is
    cu_seqlens_q, and k and v if there is cu_seqlens_k_new. There is no backward pass.

    Returns:
        out, or (out, lse) and two empty tensors, where FlashAttention-3 has its split-KV partials.
    """
    if qv is not None:
        raise Unsupported("qv is given; with a cache, no backend takes it")
    descales, scores = (
        (q_descale, k_descale, v_descale),
        (softmax_scale, causal, window_size, softcap),
    )
    options = _options((q, k_cache, v_cache), descales, scores, attention_chunk, return_softmax_lse)
    _common.expect_tensors(page_table=page_table, cache_batch_idx=cache_batch_idx)
    if page_table is not None and cache_batch_idx is not None:
        page_table, cache_batch_idx = page_table[cache_batch_idx], None
    result = _kvcache.append_and_attend(
        q,
        _kvcache.Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, page_table),
        _kvcache.NewTokens(k, v, cu_seqlens_k_new),
        _kvcache.Rotary(rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens),
        options,
        cu_seqlens_q,
        None if cu_seqlens_q is None else torch_tensors.unwrapped(max_seqlen_q),
    )
    return (*result, *result[1].new_empty(2, 0)) if return_softmax_lse else result


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Merges split-KV partials, (splits, B, S, H, Dv) and (splits, B, S, H), into (out, lse)."""
    merged, lse = merge(out_partial.unbind(), lse_partial.mT.unbind())
    return merged.to(out_dtype or merged.dtype) if out is None else out.copy_(merged), lse.mT


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    *others: Any,
    **keywords: Any,
) -> Tensor:
    """An empty tensor: Tilewise schedules inside each call, so nothing can be prepared for it."""
    return cache_seqlens.new_empty(0)
