"""Calls that Tilewise does not compute, and the warnings that say so."""

import functools
import math
import warnings
from typing import Any

import torch
import transformers
from torch import Tensor

from ._visibility import Visibility


@functools.cache
def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def warn_once(message: str) -> None:
    """Under torch.compile, it warns while the graph is traced."""
    _warn(message)


def _dense(visibility: Visibility, q: Tensor, k: Tensor, memo: dict[str, Any]) -> Tensor | None:
    """The boolean mask, which is built once for all layers, as it is for "sdpa"."""
    if visibility.hides_nothing():
        return None
    if memo.get("dense of") is not visibility.cu_seqlens or "dense" not in memo:
        memo["dense of"] = visibility.cu_seqlens
        memo["dense"] = visibility.dense(q.shape[0], q.shape[2], k.shape[2], q.device)
    mask: Tensor = memo["dense"]
    return mask


def additive_mask(
    visibility: Visibility, bias: Tensor | None, q: Tensor, k: Tensor, memo: dict[str, Any]
) -> Tensor | None:
    """The mask that eager attention takes. q and k are (B, H, S, D), here and below."""
    visible = _dense(visibility, q, k, memo)
    if visible is None:
        return bias
    bias = q.new_zeros(()) if bias is None else bias
    return torch.where(visible, bias, torch.finfo(bias.dtype).min)


def _is_causal_flag(visibility: Visibility, q_length: int, kv_length: int) -> bool | None:
    """PyTorch's is_causal, if that says as much as the mask would."""
    if visibility.hides_nothing():
        return False
    if not visibility.is_only_a_window() or isinstance(visibility.q_offset, Tensor):
        return None
    left, right = visibility.left, visibility.right
    offset = kv_length - q_length if visibility.q_offset is None else 0
    if left is not None and left < offset + q_length - 1:
        return None
    if right is None or offset + right >= kv_length - 1:
        return False
    return True if right == 0 and offset == 0 and q_length > 1 else None


def to_sdpa(
    layer: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visibility: Visibility,
    bias: Tensor | None,
    memo: dict[str, Any],
    **arguments: Any,
) -> Tensor:
    """Transformers' own "sdpa" function, given the mask that its own mask function would make."""
    is_causal = None if bias is not None else _is_causal_flag(visibility, q.shape[2], k.shape[2])
    if bias is not None:
        mask = additive_mask(visibility, bias, q, k, memo)
    else:
        mask = _dense(visibility, q, k, memo) if is_causal is None else None
    if not hasattr(layer, "num_key_value_groups"):
        k, v = _repeat_heads(q, k), _repeat_heads(q, v)
    sdpa = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS["sdpa"]
    out: Tensor = sdpa(layer, q, k, v, mask, is_causal=bool(is_causal), **arguments)[0]
    return out


def _repeat_heads(q: Tensor, x: Tensor) -> Tensor:
    return x if x.shape[1] == q.shape[1] else x.repeat_interleave(q.shape[1] // x.shape[1], 1)


def to_unfused(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visibility: Visibility,
    memo: dict[str, Any],
    *,
    scale: float | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    deterministic: bool = True,
) -> Tensor:
    """For a softcap, which "sdpa" refuses, and for sinks, which it would drop without a word."""
    k, v = _repeat_heads(q, k), _repeat_heads(q, v)
    scores = (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32))
    scores = scores * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    visible = _dense(visibility, q, k, memo)
    if visible is not None:
        scores = scores.masked_fill(~visible, -math.inf)
    if sinks is None:  # A sink too low to matter gives a row that sees nothing its zeros.
        sinks = scores.new_full((1,), torch.finfo(scores.dtype).min)
    sinks = (sinks if sinks.ndim == 4 else sinks.view(-1, 1, 1)).expand(*scores.shape[:3], 1)
    weights = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
    return (torch.dropout(weights, dropout, True).to(v.dtype) @ v).transpose(1, 2).contiguous()
