"""The derivative of attention, for the operator and for eager calls that bypass the dispatcher."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._native import call
from .._native.framework import Given
from .._native.prepared import ROWS_FIRST, TENSOR_OFFSETS, Axes
from . import torch_tensors

# What has a gradient, in the order of the operator's first arguments.
DIFFERENTIABLE = "q", "k", "v", "bias", "sinks"


def save(ctx: Any, tensors: tuple[Tensor, ...], given: Given, axes: Axes = ROWS_FIRST) -> None:
    """`tensors` are q, k, v, out and lse."""
    names, scalars = [], {}
    for name, value in given.items():
        if name in TENSOR_OFFSETS:
            names.append(name)
            tensors += (value,)
        elif name != "float32_results":  # Gradients have their inputs' type, whatever out's is.
            scalars[name] = value
    ctx.call = names, scalars, axes
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)


def differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None = None) -> tuple[Any, ...]:
    """The gradient of each input of the call. The first five are those of DIFFERENTIABLE."""
    saved = ctx.saved_tensors
    names, given, axes = ctx.call
    needed = ctx.needs_input_grad
    if names:
        given = dict(zip(names, saved[5:], strict=True), **given)
    if torch._C._get_deterministic_algorithms():
        given = {**given, "deterministic": True}
    if d_out is None:
        d_out = saved[0].new_zeros(saved[3].shape)
    with_bias = "bias" in given and needed[3]
    # Grad mode is on here only for a second derivative, which the operator refuses.
    if not torch.is_grad_enabled() and torch_tensors.is_eager(d_out, d_lse, *saved):
        gradients = call.backward(torch_tensors, saved[:5], d_out, d_lse, given, with_bias, axes)
    else:
        gradients = _through_operator(saved[:5], d_out, d_lse, given, with_bias, axes)
    return tuple([gradients[i] if wanted else None for i, wanted in enumerate(needed)])


def _through_operator(
    saved: Sequence[Tensor], d_out: Tensor, d_lse: Any, given: Given, with_bias: bool, axes: Axes
) -> list[Any]:
    """As call.backward. The operator has rows first."""

    def turned(name: str, x: Tensor) -> Tensor:
        return x.transpose(1, 2) if axes.is_heads_first(name) else x

    tensors = map(turned, ("q", "k", "v", "out", "lse"), saved)
    backward = torch.ops.tilewise.attention_backward.default
    gradients = backward(turned("d_out", d_out), d_lse, *tensors, with_bias, **given)
    return list(map(turned, DIFFERENTIABLE, gradients))


class TilewiseAttention(torch.autograd.Function):
    """The dispatcher's Python autograd wrapper costs several times as much as this whole call."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Any,
        sinks: Any,
        given: Given,
        with_lse: bool,
        axes: Axes,
    ) -> Any:
        """`given` holds bias and sinks too. Autograd sees only the tensors that are arguments."""
        out, lse = call.forward(torch_tensors, q, k, v, given, True, axes)
        save(ctx, (q, k, v, out, lse), given, axes)
        return (out, lse) if with_lse else out

    backward = staticmethod(differentiate)


# Function.apply adds only what torch.func needs, and torch_tensors.is_eager rules that out.
_apply: Any = super(torch.autograd.Function, TilewiseAttention).apply


def attend(
    q: Tensor, k: Tensor, v: Tensor, given: Given, with_lse: bool, axes: Axes = ROWS_FIRST
) -> tuple[Tensor, Any]:
    """As call.forward, with gradients. The tensors have passed torch_tensors.is_eager."""
    bias, sinks = given.get("bias"), given.get("sinks")
    if torch_tensors.any_needs_gradient(q, k, v, bias, sinks):
        results = _apply(q, k, v, bias, sinks, given, with_lse, axes)
        return results if with_lse else (results, None)
    return call.forward(torch_tensors, q, k, v, given, with_lse, axes)
