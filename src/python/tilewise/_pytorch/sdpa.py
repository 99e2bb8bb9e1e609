"""torch.nn.functional.scaled_dot_product_attention, on Tilewise."""

from typing import Any

from torch import Tensor

from .._frameworks import torch_tensors
from .._keywords import array, real
from . import dtensor, fallback, heads_first, interception, report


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

    A call goes to PyTorch, with one RuntimeWarning for each cause, if no backend takes it, or if
    something has to see PyTorch's own operator: context_parallel, a tensor subclass, a function or
    dispatch mode, a torch.func transform, or sdpa_kernel without FLASH_ATTENTION.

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
        (..., H, L, Ev), which lies in memory as (..., L, H, Ev).
    """
    mask = None if heads_first.is_causal_bias(attn_mask) else attn_mask
    reason = interception.by_context()
    if reason is None:
        reason = interception.by_subclass(query, key, value, mask)
        if reason and dropout_p == 0 and dtensor.is_local(query, key, value, mask, enable_gqa):
            q, k, v, own_mask = dtensor.local_parts(query, key, value, attn_mask)
            part = sdpa(q, k, v, own_mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa)
            return dtensor.sharded_like(query, part)

    if reason is None:
        if type(dropout_p) is not float:
            dropout_p = real("dropout_p", torch_tensors.unwrapped(dropout_p))
        if scale is not None:
            scale = torch_tensors.unwrapped(scale)
        is_plain = attn_mask is None and dropout_p == 0
        if is_plain and (shape := heads_first.direct_result(query, key, value, enable_gqa)):
            _, heads, rows, size = shape
            strides = rows * heads * size, size, heads * size, 1
            return heads_first.attend_directly(query, key, value, is_causal, scale, strides)
        _expect_tensors(query, key, value, attn_mask)
        if not heads_first.is_trivial(query, value, dropout_p):
            reason = fallback.refusal(query, key, value, mask is not None or dropout_p > 0, mask)
            if reason is None:
                return heads_first.attend(
                    query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
                )

    if reason is not None:
        _warn_unless_patched(reason)
    return interception.pytorch_sdpa()(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


# After `F.scaled_dot_product_attention = tilewise.sdpa`, context_parallel finds the attribute to
# wrap by this name. Under any other it would wrap nothing, and each rank would see only its keys.
sdpa.__name__ = "scaled_dot_product_attention"


@interception.at_trace_time
def _warn_unless_patched(reason: str) -> None:
    """Under patch(), PyTorch's operator may still run on Tilewise, and warns if it does not."""
    if not report.active:
        fallback.warn_once(reason)


def _expect_tensors(query: Any, key: Any, value: Any, attn_mask: Any) -> None:
    for name, x in (("query", query), ("key", key), ("value", value)):
        if array(torch_tensors, name, x, "query").ndim < 2:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; expected (..., rows, columns)")
    if attn_mask is not None:
        array(torch_tensors, "attn_mask", attn_mask, "query")
