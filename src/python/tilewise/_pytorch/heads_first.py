"""Attention in PyTorch's conventions: heads before rows, broadcasting and top-left causality.

`sdpa` and `patch()` both compute here, once they have decided that the call is Tilewise's.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .. import ops  # noqa: F401  A backward pass may need its operator.
from .._attention import attention
from .._frameworks import torch_autograd, torch_tensors
from .._keywords import read_options
from .._native.framework import Given
from .._native.prepared import HEADS_FIRST, Axes, Shape
from . import fallback


def is_causal_bias(attn_mask: Any) -> bool:
    """torch.nn.attention.bias.CausalBias is a rule with no data. Importing it takes seconds."""
    return attn_mask is not None and type(attn_mask).__name__ == "CausalBias"


def is_trivial(query: Tensor, value: Tensor, dropout_p: float) -> bool:
    """Whether the result is empty or all zeros."""
    return dropout_p == 1 or query.numel() == 0 or value.numel() == 0


def needs_no_broadcasting(q: torch.Size, k: torch.Size, v: torch.Size, enable_gqa: bool) -> bool:
    """Whether the shapes are (B, H, L, E), (B, Hk, S, E) and (B, Hk, S, Ev), and not empty."""
    if not len(q) == len(k) == len(v) == 4 or 0 in q or 0 in v:
        return False
    return bool(
        q[0] == k[0] == v[0]
        and k[1] == v[1]
        and (q[1] == k[1] or (enable_gqa and q[1] % k[1] == 0))
    )


def attention_heads_first(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """`attention` for q, k and v of (B, H, S, D). The result is (B, S, H, Dv) as ever. An eager
    call makes no views of them, each of which would cost a node of autograd's graph."""
    if not torch_tensors.is_eager(q, k, v, *[x for x in options.values() if isinstance(x, Tensor)]):
        return attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options)  # type: ignore[no-any-return]
    if torch._C._is_any_autocast_enabled():
        q, k, v, options["bias"] = torch_tensors.autocast(q, k, v, options.get("bias"))
    given = read_options(torch_tensors, q, **options)
    return torch_autograd.attend(q, k, v, given, False, HEADS_FIRST)[0]


def direct_result(query: Any, key: Any, value: Any, enable_gqa: bool) -> Shape | None:
    """The shape of the result, if a call without a mask can take the fast path: it is eager, it
    needs neither autocast nor broadcasting, and a backend takes it."""
    if not type(query) is type(key) is type(value) is Tensor or query.is_nested:
        return None
    if not torch_tensors.is_eager(query, key, value) or torch._C._is_any_autocast_enabled():
        return None
    backward = torch_tensors.any_needs_gradient(query, key, value)
    shapes = query.shape, key.shape, value.shape
    return _direct_result(shapes, enable_gqa, query.device, query.dtype, backward)


@functools.lru_cache(maxsize=256)
def _direct_result(
    shapes: Any, enable_gqa: bool, device: torch.device, dtype: torch.dtype, backward: bool
) -> Shape | None:
    q, k, v = shapes
    if not needs_no_broadcasting(q, k, v, enable_gqa):
        return None
    is_refused = fallback.refusal_of_kind(device, dtype, q[3], v[3], False, backward)
    return None if is_refused else (*q[:3], v[3])


@functools.lru_cache(maxsize=256, typed=True)
def _direct_options(is_causal: bool, scale: float | None, strides: Shape) -> tuple[Given, Axes]:
    q_offset = 0 if is_causal else None
    given = read_options(torch_tensors, None, causal=is_causal, scale=scale, q_offset=q_offset)
    return given, Axes(True, strides)


def attend_directly(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float | None, strides: Shape
) -> Tensor:
    """The fast path. The result is (B, H, L, Ev), with these strides."""
    given, axes = _direct_options(is_causal, scale, strides)
    return torch_autograd.attend(query, key, value, given, False, axes)[0]


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    """The general path, for tensors of any rank from 2."""
    shape = _leading_shape(query, key, value, enable_gqa)
    options: dict[str, Any] = {"causal": is_causal, "q_offset": 0 if is_causal else None}
    if is_causal_bias(attn_mask):
        top_left = attn_mask.variant.name == "UPPER_LEFT"
        offset = 0 if top_left else attn_mask.seq_len_kv - attn_mask.seq_len_q
        options = {"causal": True, "q_offset": min(offset, 0) if is_causal else offset}
    elif attn_mask is not None:
        if (axis := _axis_to_loop_over(attn_mask, shape)) is not None:
            slices = (_slices(x, axis, shape[axis + 2]) for x in (query, key, value, attn_mask))
            parts = [
                attend(q, k, v, mask, dropout_p, is_causal, scale, enable_gqa)
                for q, k, v, mask in zip(*slices, strict=True)
            ]
            return torch.cat([x.transpose(-3, -2) for x in parts], axis).transpose(-3, -2)
        name = "mask" if attn_mask.dtype == torch.bool else "bias"
        options[name] = _with_one_batch_axis(attn_mask, shape)

    q, k, v = (_as_bhsd(x, shape) for x in (query, key, value))
    heads = shape[-1] if shape else 1
    if q.shape[1] != heads:
        q = q.expand(-1, heads, -1, -1)
    if k.shape[1] != v.shape[1]:
        k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    result = attention_heads_first(q, k, v, scale=scale, dropout=dropout_p, **options).transpose(
        1, 2
    )
    return result if len(shape) == 2 else result.reshape(*shape, *result.shape[2:])


def _leading_shape(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[int, ...]:
    """The shape of the result without its last two axes: the batch axes, then the heads."""
    shapes = [tuple(x.shape[:-2]) for x in (query, key, value)]
    if enable_gqa and all(s and s[-1] != 0 for s in shapes):
        shapes = [(*s[:-1], shapes[0][-1]) if shapes[0][-1] % s[-1] == 0 else s for s in shapes]
    if shapes[0] == shapes[1] == shapes[2]:
        return shapes[0]
    try:
        return tuple(torch.broadcast_shapes(*shapes))  # type: ignore[no-untyped-call]
    except RuntimeError:
        raise ValueError(
            f"query, key and value have shapes {tuple(query.shape)}, {tuple(key.shape)} and "
            f"{tuple(value.shape)}; expected leading axes that broadcast, or with enable_gqa, "
            "head counts that divide query's"
        ) from None


def _batch_axes(mask: Tensor, leading: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """The batch axes along which the mask is broadcast, and those along which it is not. They count
    from the end, and an axis of one element is in neither list."""
    own, batch = mask.shape[:-3], leading[:-1]
    if len(own) > len(batch) or any(
        m != 1 and m != n for m, n in zip(reversed(own), reversed(batch), strict=False)
    ):
        raise ValueError(
            f"attn_mask has shape {tuple(mask.shape)}; expected leading axes that broadcast to "
            f"{leading}"
        )
    axes = [axis for axis in range(-len(leading) - 2, -3) if leading[axis + 2] != 1]
    held = [axis for axis in axes if -axis <= mask.ndim and mask.shape[axis] != 1]
    return [axis for axis in axes if axis not in held], held


def _axis_to_loop_over(mask: Tensor, leading: tuple[int, ...]) -> int | None:
    """One stride cannot step through a mask that is broadcast along only some batch axes, as
    AlphaFold's pair bias is. Rather than copy it, the call is made once for each slice."""
    if mask.ndim <= 3 or len(leading) <= 2 or mask.shape[-2] == 1 or 0 in leading:
        return None
    broadcast, held = _batch_axes(mask, leading)
    if not broadcast or not held:
        return None
    slices = [math.prod([leading[axis + 2] for axis in axes]) for axes in (broadcast, held)]
    return broadcast[0] if slices[0] < slices[1] else held[0]


def _slices(x: Tensor, axis: int, count: int) -> list[Tensor]:
    return [x] * count if -axis > x.ndim or x.shape[axis] == 1 else list(x.split(1, axis))  # type: ignore[no-untyped-call]


def _with_one_batch_axis(mask: Tensor, leading: tuple[int, ...]) -> Tensor:
    """The mask, with its batch axes flattened into one, which has one element if it can."""
    if mask.ndim <= 3 or len(leading) <= 2:
        return mask
    _, held = _batch_axes(mask, leading)
    return (mask.expand(*leading[:-1], -1, -1, -1) if held else mask).flatten(0, -4)


def _as_bhsd(x: Tensor, leading: tuple[int, ...]) -> Tensor:
    """x with four axes. Its batch axes are broadcast and flattened; its heads are not."""
    if x.ndim == 4 and len(leading) == 2 and x.shape[0] == leading[0]:
        return x
    x = x if x.ndim > 2 else x[None]
    return x.expand(1, *leading[:-1], *x.shape[-3:]).flatten(0, -4)
