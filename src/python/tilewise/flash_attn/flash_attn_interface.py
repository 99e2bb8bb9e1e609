"""FlashAttention-2's seven functions, with its argument order and conventions."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._frameworks import torch_tensors
from .._keywords import real
from . import _common, _kvcache, _s_dmask

# ring-flash-attn and Diffusers import these private names from this module.
from ._passes import (  # noqa: F401
    _flash_attn_backward,
    _flash_attn_forward,
    _flash_attn_varlen_backward,
    _flash_attn_varlen_forward,
    _wrapped_flash_attn_backward,
    _wrapped_flash_attn_forward,
    _wrapped_flash_attn_varlen_backward,
    _wrapped_flash_attn_varlen_forward,
)


def _attend(
    operands: Sequence[Tensor],
    packing: tuple[Any, ...],
    dropout_p: float,
    scores: tuple[Any, ...],
    deterministic: bool,
    return_attn_probs: bool,
    block_table: Tensor | None = None,
) -> Any:
    """`packing` is empty, or both cu_seqlens and both max_seqlen. `scores` go to score_options."""
    q, k, v = operands
    options = _common.score_options(*scores)
    dropout_p = real("dropout_p", torch_tensors.unwrapped(dropout_p))
    options.update(dropout=dropout_p, deterministic=bool(deterministic))
    packing = _common.read_packing(*packing) if packing else ()
    _common.expect_tensors(q=q, block_table=block_table)
    if not return_attn_probs:
        return _common.attend(q, k, v, packing, block_table, options)
    if dropout_p > 0:
        options["seed"] = torch_tensors.fresh_seed(q)
    out, lse = _common.attend(q, k, v, packing, block_table, {**options, "return_lse": True})
    s_dmask = _s_dmask.compute(q, k, packing, block_table, options) if dropout_p else q.new_empty(0)
    return out, _common.lse_of_version_2(lse), s_dmask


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
    operands = _common.unbind("qkv", qkv, 5)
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
    operands = q, *_common.unbind("kv", kv, 5)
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
    operands = _common.unbind("qkv", qkv, 4)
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
    operands = q, *_common.unbind("kv", kv, 4)
    packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    return _attend(operands, packing, dropout_p, scores, deterministic, return_attn_probs)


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
    _common.expect_tensors(block_table=block_table)
    options = _common.score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    result = _kvcache.append_and_attend(
        q,
        _kvcache.Cache(
            k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table
        ),
        _kvcache.NewTokens(k, v),
        _kvcache.Rotary(rotary_cos, rotary_sin, rotary_interleaved),
        {**options, "return_lse": bool(return_softmax_lse)},
    )
    return (result[0], _common.lse_of_version_2(result[1])) if return_softmax_lse else result
