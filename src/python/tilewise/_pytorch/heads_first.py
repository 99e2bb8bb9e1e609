"""Attention in PyTorch's conventions: heads before rows, broadcasting and top-left causality.

`sdpa` and `patch()` both compute here, once they have decided that the call is Tilewise's.
"""

from typing import Any

import torch
from torch import Tensor

from .._attention import attention
from .._frameworks import torch_tensors
from .._keywords import read_options
from .._native import call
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


def attend_directly(
    query: Any, key: Any, value: Any, is_causal: bool, scale: float | None, enable_gqa: bool
) -> Tensor | None:
    """The fast path for eager inference without a mask, which makes no views of its arguments.
    Returns None if the call needs autograd or broadcasting, or no backend takes it."""
    if not type(query) is type(key) is type(value) is Tensor or query.is_nested:
        return None
    if not torch_tensors.runs_directly(query, key, value):
        return None
    q, v = query.shape, value.shape
    if not needs_no_broadcasting(q, key.shape, v, enable_gqa):
        return None
    if fallback.refusal_of_kind(query.device, query.dtype, q[3], v[3], False, False):
        return None
    q_offset = 0 if is_causal else None
    given = read_options(torch_tensors, query, causal=is_causal, scale=scale, q_offset=q_offset)
    out, _ = call.forward(torch_tensors, query, key, value, given, False, heads_first=True)
    return torch.transpose(out, 1, 2)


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
        name = "mask" if attn_mask.dtype == torch.bool else "bias"
        options[name] = _with_one_batch_axis(attn_mask, shape)

    q, k, v = (_as_bshd(x, shape) for x in (query, key, value))
    heads = shape[-1] if shape else 1
    if q.shape[2] != heads:
        q = q.expand(-1, -1, heads, -1)
    if k.shape[2] != v.shape[2]:
        k, v = (x.repeat_interleave(heads // x.shape[2], 2) for x in (k, v))
    result: Tensor = attention(q, k, v, scale=scale, dropout=dropout_p, **options).transpose(1, 2)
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


def _with_one_batch_axis(mask: Tensor, leading: tuple[int, ...]) -> Tensor:
    """The mask, with its batch axes broadcast and flattened into one."""
    if mask.ndim <= 3 or len(leading) <= 2:
        return mask
    own, batch = mask.shape[:-3], leading[:-1]
    if len(own) > len(batch) or any(
        m != 1 and m != n for m, n in zip(reversed(own), reversed(batch), strict=False)
    ):
        raise ValueError(
            f"attn_mask has shape {tuple(mask.shape)}; expected leading axes that broadcast to "
            f"{leading}"
        )
    return mask.expand(*batch, -1, -1, -1).flatten(0, -4)


def _as_bshd(x: Tensor, leading: tuple[int, ...]) -> Tensor:
    """x as (B, S, H, D). Its batch axes are broadcast and flattened; its heads are not."""
    if x.ndim != 4 or len(leading) != 2 or x.shape[0] != leading[0]:
        x = x if x.ndim > 2 else x[None]
        x = x.expand(1, *leading[:-1], *x.shape[-3:]).flatten(0, -4)
    return x.transpose(1, 2)
