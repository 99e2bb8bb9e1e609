"""FlashAttention-2's forward and backward passes as separate calls, outside autograd.

They are private in flash-attn, but context-parallel libraries are built on them: they merge the
forward results of many blocks of keys, then call the backward pass with the merged `out` and LSE.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .. import ops  # noqa: F401  It registers the backward operator.
from .._frameworks import torch_tensors
from .._keywords import read_options, read_packing
from . import _common, _s_dmask

Results = tuple[Tensor, Tensor, Tensor, Tensor]


@torch.no_grad()
def _forward(
    operands: tuple[Tensor, Tensor, Tensor],
    packing: tuple[Any, ...],
    table: Tensor | None,
    options: dict[str, Any],
    return_softmax: bool,
) -> Results:
    """(out, lse, S_dmask, rng_state). The first word of rng_state is dropout's seed."""
    q, k, v = operands
    rng_state, s_dmask = q.new_empty(2, dtype=torch.int64), q.new_empty(0)
    if options["dropout"] > 0:
        rng_state = torch_tensors.fresh_seed(q).repeat(2)
        options["seed"] = rng_state[0]
        if return_softmax:
            s_dmask = _s_dmask.compute(q, k, packing, table, options)
    out, lse = _common.attend(q, k, v, packing, table, {**options, "return_lse": True})
    return out, _common.lse_of_version_2(lse), s_dmask, rng_state


@torch.no_grad()
def _backward(
    saved: tuple[Tensor, ...],
    gradients: tuple[Tensor | None, ...],
    packing: tuple[Any, ...],
    options: dict[str, Any],
    rng_state: Tensor | None,
) -> Tensor:
    """Writes into `gradients`. Returns softmax_d, each row's dot product of dout and out."""
    d_out, q, k, v, out, lse = saved
    if options["dropout"] > 0:
        if rng_state is None:
            raise ValueError(
                "rng_state is None; expected the forward pass's, since there is dropout"
            )
        options["seed"] = rng_state[0]
    given = read_options(torch_tensors, q, **options)
    if packing:
        given |= read_packing(torch_tensors, q, "_q", packing[0], packing[2])
        given |= read_packing(torch_tensors, q, "_k", packing[1], packing[3])
    lse = lse.masked_fill(lse == math.inf, -math.inf)
    found = torch.ops.tilewise.attention_backward(d_out, None, q, k, v, out, lse, False, **given)
    for destination, gradient in zip(gradients, found, strict=False):
        if destination is not None:
            destination.copy_(gradient)
    return (d_out.to(lse.dtype) * out).sum(-1).mT


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> Results:
    window = window_size_left, window_size_right
    options = _common.score_options(softmax_scale, causal, window, softcap, alibi_slopes)
    return _forward((q, k, v), (), None, {**options, "dropout": dropout_p}, return_softmax)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> Results:
    window = window_size_left, window_size_right
    options = _common.score_options(softmax_scale, causal, window, softcap, alibi_slopes)
    options.update(dropout=dropout_p, kv_starts=leftpad_k)
    if seqused_k is not None:
        options["kv_lengths"] = seqused_k
    packing = _common.read_packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return _forward((q, k, v), packing, block_table, options, return_softmax)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    window = window_size_left, window_size_right
    options = _common.score_options(softmax_scale, causal, window, softcap, alibi_slopes)
    options.update(dropout=dropout_p, deterministic=bool(deterministic))
    return _backward((dout, q, k, v, out, softmax_lse), (dq, dk, dv), (), options, rng_state)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    window = window_size_left, window_size_right
    options = _common.score_options(softmax_scale, causal, window, softcap, alibi_slopes)
    options.update(dropout=dropout_p, deterministic=bool(deterministic))
    packing = _common.read_packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return _backward((dout, q, k, v, out, softmax_lse), (dq, dk, dv), packing, options, rng_state)


# In flash-attn these are the same four, registered as operators for torch.compile.
_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward
