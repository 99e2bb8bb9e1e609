"""The derivative of attention, for the operator and for eager calls that bypass the dispatcher."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._native import call
from .._native.framework import Given
from .._native.prepared import TENSOR_OFFSETS
from . import torch_tensors

# What has a gradient, in the order of the operator's first arguments.
DIFFERENTIABLE = "q", "k", "v", "bias", "sinks"


def save(ctx: Any, tensors: Sequence[Tensor], given: Given, heads_first: bool = False) -> None:
    """`tensors` are q, k, v, out and lse."""
    names, scalars = [], {}
    for name, value in given.items():
        if name in TENSOR_OFFSETS:
            names.append(name)
        elif name != "float32_results":  # Gradients have their inputs' type, whatever out's is.
            scalars[name] = value
    ctx.call = names, scalars, heads_first
    ctx.save_for_backward(*tensors, *[given[name] for name in names])
    ctx.set_materialize_grads(False)


def differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None = None) -> tuple[Any, ...]:
    """The gradient of each input of the call. The first five are those of DIFFERENTIABLE."""
    saved = ctx.saved_tensors
    q, k, v, out, lse, *tensors = saved
    names, given, heads_first = ctx.call
    needed = ctx.needs_input_grad
    if names:
        given = dict(zip(names, tensors, strict=True), **given)
    if torch.are_deterministic_algorithms_enabled():
        given = {**given, "deterministic": True}
    if d_out is None:
        d_out = q.new_zeros(out.shape)
    with_bias = "bias" in given and needed[3]
    # Grad mode is on here only for a second derivative, which the operator refuses.
    if not torch.is_grad_enabled() and torch_tensors.is_eager(d_out, d_lse, *saved):
        arrays = {"q": q, "k": k, "v": v, "out": out, "lse": lse, "d_out": d_out, "d_lse": d_lse}
        found = call.backward(torch_tensors, arrays, given, with_bias, heads_first)
        gradients: list[Any] = [
            found["d_q"],
            found["d_k"],
            found["d_v"],
            found.get("d_bias"),
            found.get("d_sinks"),
        ]
    else:
        operands = [x.transpose(1, 2) if heads_first else x for x in (q, k, v)]
        backward = torch.ops.tilewise.attention_backward.default
        gradients = list(backward(d_out, d_lse, *operands, out, lse, with_bias, **given))
    if heads_first:
        gradients[:3] = [x.transpose(1, 2) for x in gradients[:3]]
    return tuple([gradients[i] if wanted else None for i, wanted in enumerate(needed)])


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
        heads_first: bool,
    ) -> Any:
        """`given` holds bias and sinks too. Autograd sees only the tensors that are arguments."""
        out, lse = call.forward(torch_tensors, q, k, v, given, True, heads_first)
        save(ctx, (q, k, v, out, lse), given, heads_first)
        return (out, lse) if with_lse else out

    backward = staticmethod(differentiate)


# Function.apply adds only what torch.func needs, and torch_tensors.is_eager rules that out.
_apply: Any = super(torch.autograd.Function, TilewiseAttention).apply


def attend(
    q: Tensor, k: Tensor, v: Tensor, given: Given, with_lse: bool, heads_first: bool = False
) -> tuple[Tensor, Any]:
    """As call.forward, with gradients. The tensors have passed torch_tensors.is_eager."""
    bias, sinks = given.get("bias"), given.get("sinks")
    if torch_tensors.any_needs_gradient(q, k, v, bias, sinks):
        results = _apply(q, k, v, bias, sinks, given, with_lse, heads_first)
        return results if with_lse else (results, None)
    return call.forward(torch_tensors, q, k, v, given, with_lse, heads_first)
