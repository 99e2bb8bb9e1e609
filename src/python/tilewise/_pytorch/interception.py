"""Finds out whether something in PyTorch needs to see PyTorch's own attention call.

Context parallelism, tensor subclasses, modes and function transforms recognise
scaled_dot_product_attention by identity, and would not recognise Tilewise's operator. So a drop-in
takes a call only if everything that could intercept it is on the short lists below, of things known
to treat every operator alike. torch.compile traces all of this.
"""

import functools
import inspect
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _get_flash_sdp_enabled,
    _get_sdp_priority_order,
    _is_tracing,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
)
from torch.autograd import forward_ad
from torch.nn import Parameter, functional
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

Function = TypeVar("Function", bound=Callable[..., Any])

BUILTIN_SDPA: Callable[..., Tensor] = torch._C._nn.scaled_dot_product_attention

# The tracers' stand-ins for a tensor, and the result of a collective that may still be in flight.
_TRANSPARENT_SUBCLASSES = "FakeTensor", "FunctionalTensor", "AsyncCollectiveTensor"
# The modules that define the function modes of torch.device, make_fx and torch.export.
_TRANSPARENT_MODES = (
    "torch.utils._device",
    "torch.fx.experimental.proxy_tensor",
    "torch._export.non_strict_utils",
    "torch.export._safeguard",
)
_MATH, _FLASH = SDPBackend.MATH.value, SDPBackend.FLASH_ATTENTION.value


def at_trace_time(function: Function) -> Function:
    """torch.compiler.assume_constant_result, without the seconds spent importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def reason(*tensors: Any) -> str | None:
    """Why a call with these arguments must go to `pytorch_sdpa()`, or None."""
    return by_context() or by_subclass(*tensors)


def by_subclass(*tensors: Any) -> str | None:
    for tensor in tensors:
        kind = type(tensor)
        if kind is Tensor or tensor is None or kind is Parameter:
            continue
        if hasattr(kind, "__torch_function__") and kind.__name__ not in _TRANSPARENT_SUBCLASSES:
            if kind.__name__ == "NestedTensor":
                return "no backend takes nested tensors"
            return f"an argument is a {kind.__name__}, which may have its own rule for attention"
    return None


def _by_replacement() -> str | None:
    if functional.scaled_dot_product_attention is not BUILTIN_SDPA and not _replacement_calls_us():
        return "torch.nn.functional's attention has been replaced, as context_parallel does"
    return None


def by_eager_context() -> str | None:
    """`by_context`, once torch_tensors.is_eager has ruled out modes, tracers and transforms."""
    return _by_replacement() or by_sdpa_kernel()


def by_context() -> str | None:
    if replaced := _by_replacement():
        return replaced
    if _len_torch_function_stack():
        for mode in torch.overrides._get_current_function_mode_stack():  # type: ignore[no-untyped-call]
            if type(mode).__module__ not in _TRANSPARENT_MODES:
                return f"the function mode {type(mode).__name__} is active"
    return _by_dispatcher()


@at_trace_time
def by_sdpa_kernel() -> str | None:
    """Tilewise counts as a flash kernel. The math kernel is chosen for its second derivatives."""
    order = _get_sdp_priority_order()
    if not _get_flash_sdp_enabled() or order.index(_MATH) < order.index(_FLASH):
        return "sdpa_kernel asks for a backend other than FLASH_ATTENTION"
    return None


@at_trace_time
def _by_dispatcher() -> str | None:
    if _are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "a torch.func transform or forward-mode AD is active"
    if _is_tracing():
        return "torch.jit.trace is recording"
    if _len_torch_dispatch_stack():
        for mode in _get_current_dispatch_mode_stack():
            if type(mode).__module__ == "torch.utils.checkpoint":  # It has a mode for each pass.
                return "selective checkpointing chooses what to save by PyTorch's operators"
            if not mode.is_infra_mode():
                return f"the dispatch mode {type(mode).__name__} is active"
        if torch.onnx.is_in_onnx_export():
            return "the model is being exported to ONNX"
    return by_sdpa_kernel()


def pytorch_sdpa() -> Callable[..., Tensor]:
    """The function that the caller would have run without Tilewise."""
    current: Callable[..., Tensor] = functional.scaled_dot_product_attention
    return BUILTIN_SDPA if current is BUILTIN_SDPA or _replacement_calls_us() else current


@at_trace_time
def _replacement_calls_us() -> bool:
    """Whether the function that replaced PyTorch's is among our callers. A user may install
    tilewise.sdpa there, or a wrapper of it, and handing the call back to it would never end."""
    function: Any = functional.scaled_dot_product_attention
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(function if inspect.isroutine(function) else function.__call__, "__code__", None)
    frames = traceback.walk_stack(inspect.currentframe())
    callers = [(f.f_code.co_filename, f.f_code.co_name) for f, _ in frames]
    traced = [(f.filename, f.name) for f in torch._guards.TracingContext.extract_stack()]
    return code is not None and (code.co_filename, code.co_name) in callers + traced
