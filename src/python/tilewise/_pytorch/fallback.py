"""Hands a call over to PyTorch when no backend takes it, with one warning for each cause."""

import functools
import operator
import warnings

import torch
from torch import Tensor

from .. import _inspect
from .._frameworks import torch_tensors
from .._native import abi
from .interception import at_trace_time


@functools.cache
def _warn_once(reason: str) -> None:
    message = f"Tilewise passes this attention call to PyTorch, and others like it: {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


@at_trace_time
def warn_once(reason: str) -> None:
    _warn_once(reason)


@functools.cache
def _refusal(
    device: torch.device, dtype: torch.dtype, d: int, dv: int, modified: bool, backward: bool
) -> str | None:
    name = torch_tensors.dtype_name(dtype)
    if device.type == "meta" or name not in abi.DTYPES:
        return None
    try:
        own = torch_tensors.device_of("q", device)
        return _inspect.refusal(own, name, d, dv, modified=modified, backward=backward)
    except abi.Unsupported as error:
        return str(error)


@at_trace_time
def refusal_of_kind(
    device: torch.device, dtype: torch.dtype, d: int, dv: int, modified: bool, backward: bool
) -> str | None:
    """Why no backend takes problems of this kind, or None. `modified` scores have a mask, a bias,
    softcap or dropout."""
    return _refusal(device, dtype, d, dv, modified, backward)


def refusal(q: Tensor, k: Tensor, v: Tensor, modified: bool, *learned: Tensor | None) -> str | None:
    """Why no backend takes this call, or None. It is decided in advance, because neither a compiled
    graph nor a backward pass could catch Unsupported and try PyTorch instead."""
    if q.is_nested:
        return "no backend takes nested tensors"
    device, dtype = q.device, q.dtype
    if torch._C._is_any_autocast_enabled() and dtype != torch.float64:  # noqa: SIM102
        if device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type):
            dtype = torch.get_autocast_dtype(device.type)
    backward = torch_tensors.any_needs_gradient(q, k, v, *learned)
    # Under torch.compile these may be symbolic, and the check needs their values.
    d, dv = operator.index(q.shape[-1]), operator.index(v.shape[-1])
    modified = True if modified else False  # noqa: SIM210
    return refusal_of_kind(device, dtype, d, dv, modified, backward)


def is_needed(q: Tensor, k: Tensor, v: Tensor, modified: bool, *learned: Tensor | None) -> bool:
    """Whether there is a `refusal`, of which the user is then warned."""
    reason = refusal(q, k, v, modified, *learned)
    if reason is not None:
        warn_once(reason)
    return reason is not None
