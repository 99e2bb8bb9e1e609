"""Calls tw_merge and tw_merge_backward."""

import ctypes
from collections.abc import Sequence
from typing import Any

from . import abi
from .descriptors import context_and_stream, pack
from .framework import Framework


class _Call:
    def __init__(self, framework: Framework, outs: Sequence[Any], lses: Sequence[Any]) -> None:
        self.framework = framework
        self.copies: list[Any] = []
        device = framework.describe("outs[0]", outs[0], self.copies)[1]
        self.context, self.stream = context_and_stream(framework, device)
        if len(outs) != len(lses):
            raise ValueError(f"outs and lses have {len(outs)} and {len(lses)} parts")
        parts = self.tensors("outs", outs), self.tensors("lses", lses)
        self.args = abi.MergeArgs(ctypes.sizeof(abi.MergeArgs), len(outs), *parts)

    def tensor(self, name: str, x: Any) -> abi.Tensor:
        result = abi.Tensor()
        if x is not None:
            pack(result, 0, name, self.framework.describe(name, x, self.copies))
        return result

    def tensors(self, name: str, parts: Sequence[Any]) -> Any:
        described = (self.tensor(f"{name}[{i}]", x) for i, x in enumerate(parts))
        return (abi.Tensor * len(parts))(*described)


def forward(
    framework: Framework,
    outs: Sequence[Any],
    lses: Sequence[Any],
    dtype: str | None,
    out: Any = None,
) -> tuple[Any, Any]:
    """Without `out`, the result is allocated, by default in the parts' type."""
    call = _Call(framework, outs, lses)
    if out is None:
        out = framework.empty(outs[0], outs[0].shape, dtype)
    else:
        framework.will_write("out", out)
    lse = framework.empty(lses[0], lses[0].shape)
    stand_in: list[Any] = []
    pack(call.args, abi.MergeArgs.out.offset, "out", framework.describe("out", out, stand_in))
    call.args.lse = call.tensor("lse", lse)
    abi.check(abi.library.tw_merge(call.context, call.args, call.stream))
    if stand_in:  # out is a view that the library cannot write.
        out[...] = stand_in[0]
    return out, lse


def backward(
    framework: Framework, d_out: Any, d_lse: Any, outs: Sequence[Any], lses: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    call = _Call(framework, outs, lses)
    d_outs, d_lses = ([framework.empty(x, x.shape) for x in parts] for parts in (outs, lses))
    gradients = abi.MergeGradients(
        ctypes.sizeof(abi.MergeGradients),
        call.tensor("d_out", d_out),
        call.tensors("d_outs", d_outs),
        call.tensors("d_lses", d_lses),
        call.tensor("d_lse", d_lse),
    )
    abi.check(abi.library.tw_merge_backward(call.context, call.args, gradients, call.stream))
    return d_outs, d_lses
