"""What the kernels of patch() share: which calls they refuse, and how they lay out a result."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._native.abi import Unsupported
from .. import fallback, interception

# What Tilewise raises for a call that it turns out not to take. PyTorch then runs the call, or
# reports the mistake in its own words.
REJECTIONS = TypeError, ValueError, Unsupported
OTHER_REASON = "Tilewise does not take these shapes, types or values"


def refusal(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float
) -> str | None:
    """Why this call stays PyTorch's, or None."""
    modified = mask is not None or dropout_p > 0
    reason = interception.by_sdpa_kernel() or fallback.refusal(query, key, value, modified, mask)
    if reason is None and mask is not None and _has_row_at_lowest_value(mask):
        return "a row of the float mask has nothing above its type's lowest finite value"
    return reason


def _has_row_at_lowest_value(mask: Tensor) -> bool:
    """To Tilewise that value hides a key, so such a row gives 0. PyTorch adds it like any other,
    and the row attends to every key. On a GPU, looking would synchronise the stream."""
    if not (mask.is_cpu and mask.is_floating_point() and mask.numel()):
        return False
    return bool((mask.detach().amax(-1) == torch.finfo(mask.dtype).min).any())


def with_strides(x: Tensor, strides: Sequence[int]) -> Tensor:
    """x's values with these strides. It is copied only if an axis longer than 1 has to move."""
    if x.stride() == strides:
        return x
    if all(n == 1 or a == b for n, a, b in zip(x.shape, x.stride(), strides, strict=True)):
        return x.as_strided(x.shape, strides)
    return x.new_empty_strided(x.shape, strides).copy_(x)
