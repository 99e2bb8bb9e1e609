"""torch.nn.functional.scaled_dot_product_attention, on Tilewise."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .._attention import attention
from .._frameworks import torch_tensors
from .._keywords import array, read_options, real
from .._native import call
from .._native.abi import Unsupported
from . import fallback


def sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's scaled_dot_product_attention: heads before rows, and top-left causality.

    A call that no backend takes goes to PyTorch, with one RuntimeWarning for each cause.

    Args:
        query: (..., H, L, E).
        key: (..., Hk, S, E).
        value: (..., Hk, S, Ev).
        attn_mask: Broadcasts to (..., H, L, S). True keeps a key; a float is added to its score.
        dropout_p: Applies whenever it is above 0.
        is_causal: Row i sees keys 0 to i.
        scale: E ** -0.5 by default.
        enable_gqa: Lets Hk be any divisor of H.

    Returns:
        (..., H, L, Ev).
    """
    if type(dropout_p) is not float:
        dropout_p = real("dropout_p", torch_tensors.unwrapped(dropout_p))
    if scale is not None:
        scale = torch_tensors.unwrapped(scale)
    if attn_mask is None and dropout_p == 0 and _is_ordinary(query, key, value, enable_gqa):
        given = read_options(
            torch_tensors, query, causal=is_causal, scale=scale, q_offset=0 if is_causal else None
        )
        try:
            out, _ = call.forward(torch_tensors, query, key, value, given, False, heads_first=True)
            return torch.transpose(out, 1, 2)
        except Unsupported:
            pass  # PyTorch gets it below.

    for name, x in (("query", query), ("key", key), ("value", value)):
        if array(torch_tensors, name, x, "query").ndim < 2:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; expected (..., rows, columns)")
    if attn_mask is not None:
        array(torch_tensors, "attn_mask", attn_mask, "query")
    nothing_to_do = dropout_p == 1 or query.numel() == 0 or value.numel() == 0
    modified = attn_mask is not None or dropout_p > 0
    if nothing_to_do or fallback.is_needed(query, key, value, modified, attn_mask):
        return scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )

    shape = _leading_shape(query, key, value, enable_gqa)
    options: dict[str, Any] = {"causal": is_causal, "q_offset": 0 if is_causal else None}
    if type(attn_mask).__name__ == "CausalBias":  # A rule from torch.nn.attention.bias; no data.
        top_left = attn_mask.variant.name == "UPPER_LEFT"  # type: ignore[union-attr]
        options = {"causal": True, "q_offset": 0 if top_left else None}
    elif attn_mask is not None:
        options["mask" if attn_mask.dtype == torch.bool else "bias"] = _one_batch(attn_mask, shape)

    q, k, v = (_four_axes(x, shape) for x in (query, key, value))
    heads = shape[-1] if shape else 1
    if q.shape[2] != heads:
        q = q.expand(-1, -1, heads, -1)
    if k.shape[2] != v.shape[2]:
        k, v = (x.repeat_interleave(heads // x.shape[2], 2) for x in (k, v))
    result: Tensor = attention(q, k, v, scale=scale, dropout=dropout_p, **options).transpose(1, 2)
    return result if len(shape) == 2 else result.reshape(*shape, *result.shape[2:])


def _is_ordinary(query: Any, key: Any, value: Any, enable_gqa: bool) -> bool:
    """Whether the library can take the tensors as they are, with no broadcasting or autograd."""
    if not type(query) is type(key) is type(value) is Tensor or query.is_nested:
        return False
    if not torch_tensors.runs_directly(query, key, value):
        return False
    q, k, v = query.shape, key.shape, value.shape
    if not len(q) == len(k) == len(v) == 4 or 0 in q or 0 in v:
        return False
    return bool(
        q[0] == k[0] == v[0]
        and k[1] == v[1]
        and (q[1] == k[1] or (enable_gqa and q[1] % k[1] == 0))
    )


def _leading_shape(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[int, ...]:
    """The result's axes up to the heads."""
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


def _one_batch(mask: Tensor, leading: tuple[int, ...]) -> Tensor:
    """With the axes before the heads made into one."""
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


def _four_axes(x: Tensor, leading: tuple[int, ...]) -> Tensor:
    """(B, S, H, D), with its own number of heads."""
    if x.ndim != 4 or len(leading) != 2 or x.shape[0] != leading[0]:
        x = x if x.ndim > 2 else x[None]
        x = x.expand(1, *leading[:-1], *x.shape[-3:]).flatten(0, -4)
    return x.transpose(1, 2)
