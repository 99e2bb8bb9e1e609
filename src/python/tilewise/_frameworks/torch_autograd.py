"""The derivative of attention, for the operator and for eager calls that bypass the dispatcher."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._native import call
from .._native.framework import Given
from . import torch_tensors

# What has a gradient, in the order of the operator's first arguments.
DIFFERENTIABLE = "q", "k", "v", "bias", "sinks"


def save(ctx: Any, operands: Sequence[Tensor], results: Sequence[Tensor], given: Given) -> None:
    tensors, ctx.scalars = {}, {}
    for name, value in given.items():
        if isinstance(value, Tensor):
            tensors[name] = value
        elif name != "float32_results":  # Gradients have their inputs' type, whatever out's is.
            ctx.scalars[name] = value
    ctx.tensor_names = tuple(tensors)
    ctx.save_for_backward(*operands, *results, *tensors.values())
    ctx.set_materialize_grads(False)


def differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
    """The gradient of each input of the call. The first five are those of DIFFERENTIABLE."""
    saved = ctx.saved_tensors
    q, k, v, out, lse, *tensors = saved
    needed = ctx.needs_input_grad
    given = dict(zip(ctx.tensor_names, tensors, strict=True), **ctx.scalars)
    if torch.are_deterministic_algorithms_enabled():
        given["deterministic"] = True
    if d_out is None:
        d_out = q.new_zeros(out.shape)
    with_bias = "bias" in given and needed[3]
    # Grad mode is on here only for a second derivative, which the operator refuses.
    if not torch.is_grad_enabled() and torch_tensors.is_eager(d_out, d_lse, *saved):
        arrays = {"q": q, "k": k, "v": v, "out": out, "lse": lse, "d_out": d_out, "d_lse": d_lse}
        found = call.backward(torch_tensors, arrays, given, with_bias)
        gradients = (
            found["d_q"],
            found["d_k"],
            found["d_v"],
            found.get("d_bias"),
            found.get("d_sinks"),
        )
    else:
        gradients = torch.ops.tilewise.attention_backward.default(
            d_out, d_lse, q, k, v, out, lse, with_bias, **given
        )
    return tuple([gradients[i] if wanted else None for i, wanted in enumerate(needed)])


class TilewiseAttention(torch.autograd.Function):
    """The dispatcher's Python autograd wrapper costs several times as much as this whole call."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Any, sinks: Any, given: Given
    ) -> tuple[Tensor, Tensor]:
        """`given` holds bias and sinks too. Autograd sees only the tensors that are arguments."""
        results = call.forward(torch_tensors, q, k, v, given)
        save(ctx, (q, k, v), results, given)
        return results

    backward = staticmethod(differentiate)
