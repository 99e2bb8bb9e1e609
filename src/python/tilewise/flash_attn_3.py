"""FlashAttention-3's interface, on Tilewise. docs/flash-attn.md lists the differences.

It has no dropout, so the fourth argument is the scale. num_splits, pack_gqa, sm_margin and
scheduler_metadata only tune FlashAttention-3's kernels, and are ignored.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._frameworks import torch_tensors
from ._keywords import integer
from ._merge import merge
from ._native.abi import Unsupported
from .flash_attn import _chunks, _common, _kvcache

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
    return_lse: bool,
) -> dict[str, Any]:
    options = {**_common.score_options(*scores), "return_lse": bool(return_lse)}
    for name, x, descale in zip("qkv", operands, descales, strict=True):
        if descale is None and isinstance(x, Tensor):
            continue
        _common.expect_tensors(**{name: x, f"{name}_descale": descale})
        # Engines pass descales whatever the type, and FlashAttention-3 reads them only for fp8.
        if descale is not None and x.dtype == torch.float8_e4m3fn:
            options[f"{name}_scale"] = descale.detach()
    return options


def _with_qv(q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """MLA's scores qv.v + q.k are one dot product of longer heads, with the same default scale.
    The values are then the keys' first columns, which the latent kernel reads only once."""
    if qv is None:
        return q, k, v
    _common.expect_tensors(qv=qv)
    latent = torch.cat([v, k], -1)
    return torch.cat([qv, q], -1), latent, latent[..., : v.shape[-1]]


def _chunk_size(attention_chunk: Any) -> int:
    size: int = integer(torch_tensors, "attention_chunk", attention_chunk, "int32")
    return max(size, 0)


def _attend(
    operands: Sequence[Tensor],
    attention_chunk: int,
    options: dict[str, Any],
    packing: tuple[Any, ...] = (None,) * 4,
) -> Any:
    """`packing` is both cu_seqlens and both max_seqlen. A side without cu_seqlens is dense."""
    q, k, v = operands
    cu_q, cu_k, max_q, max_k = packing
    size = 0 if attention_chunk == 0 else _chunk_size(attention_chunk)
    if cu_q is None and cu_k is None and not size:
        return _common.attend(q, k, v, (), None, options)

    dense_rows = q.shape[:2] if cu_q is None else None
    if cu_q is None:
        q, cu_q, max_q = _common.as_packed("q", q)
    if cu_k is None:
        (k, cu_k, max_k), v = _common.as_packed("k", k), v.flatten(0, 1)
    cu_q, cu_k, max_q, max_k = _common.read_packing(cu_q, cu_k, max_q, max_k)
    if size:
        used = options.get("kv_lengths")
        max_q = integer(torch_tensors, "max_seqlen_q", max_q)
        cu_q, keys, options = _chunks.cut(
            size, cu_q, max_q, cu_k.diff() if used is None else used, options
        )
        cu_k, options["kv_lengths"] = _chunks.refined(cu_k, keys), keys.diff().flatten()
    result = _common.attend(q, k, v, (cu_q, cu_k, max_q, max_k), None, options)
    return result if dense_rows is None else _common.as_dense(result, dense_rows)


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
    options = _options((q, k, v), descales, scores, return_attn_probs)
    options["deterministic"] = bool(deterministic)
    return _attend(_with_qv(q, k, v, qv), attention_chunk, options)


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
    options = _options((q, k, v), descales, scores, return_attn_probs)
    return _attend((q, k, v), attention_chunk, {**options, "deterministic": bool(deterministic)})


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
    options = _options((q, k, v), descales, scores, return_attn_probs)
    options.update(q_lengths=seqused_q, kv_lengths=seqused_k, deterministic=bool(deterministic))
    packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return _attend(_with_qv(q, k, v, qv), attention_chunk, options, packing)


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
    options = _options((q, k_cache, v_cache), descales, scores, return_softmax_lse)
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
        _chunk_size(attention_chunk),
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
