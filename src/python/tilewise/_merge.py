"""Joins the results for disjoint sets of keys."""

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from . import _abi
from ._call import context_and_stream, pack
from ._frameworks import Framework, framework_of
from ._options import array

Array = TypeVar("Array")


def merge(outs: Iterable[Array], lses: Iterable[Array]) -> tuple[Array, Array]:
    """Attention over all the keys, from its results over disjoint sets of them. Differentiable.

    Where a part's lse is -inf, its out does not count, whatever it holds. At most one part may have
    had the sinks. For 16-bit inputs, parts made with out_dtype=float32 save a rounding.

    Args:
        outs: Each (B, Sq, H, Dv), or each (Tq, H, Dv).
        lses: Each (B, H, Sq), or each (H, Tq).

    Returns:
        (out, lse), of the parts' types.
    """
    outs, lses = list(outs), list(lses)
    if not outs or len(outs) != len(lses):
        raise ValueError(
            f"outs and lses have {len(outs)} and {len(lses)} parts; expected as many, and some"
        )
    framework = framework_of("outs[0]", outs[0])
    for name, parts in (("outs", outs), ("lses", lses)):
        for i, part in enumerate(parts):
            array(framework, f"{name}[{i}]", part, "outs[0]")
    if len(outs) <= _abi.MAX_PARTS:
        return _merge_group(framework, outs, lses, None)

    dtype = framework.dtype_name(outs[0].dtype)  # type: ignore[attr-defined]
    wide = None if dtype == "float64" else "float32"
    groups = [
        _merge_group(framework, outs[i : i + _abi.MAX_PARTS], lses[i : i + _abi.MAX_PARTS], wide)
        for i in range(0, len(outs), _abi.MAX_PARTS)
    ]
    out, lse = merge([group[0] for group in groups], [group[1] for group in groups])
    return framework.convert(out, out, dtype), lse


def _merge_group(
    framework: Framework, outs: list[Any], lses: list[Any], dtype: str | None
) -> tuple[Any, Any]:
    if framework.runs_directly(*outs, *lses):
        return forward(framework, outs, lses, dtype)
    from . import ops

    return ops.merge(outs, lses, dtype is not None)


class _Call:
    def __init__(self, framework: Framework, outs: Sequence[Any], lses: Sequence[Any]) -> None:
        self.framework = framework
        self.copies: list[Any] = []
        device = framework.describe("outs[0]", outs[0], self.copies)[1]
        self.context, self.stream = context_and_stream(framework, device)
        if len(outs) != len(lses):
            raise ValueError(f"outs and lses have {len(outs)} and {len(lses)} parts")
        parts = self.tensors("outs", outs), self.tensors("lses", lses)
        self.args = _abi.MergeArgs(ctypes.sizeof(_abi.MergeArgs), len(outs), *parts)

    def tensor(self, name: str, x: Any) -> _abi.Tensor:
        result = _abi.Tensor()
        if x is not None:
            pack(result, 0, name, self.framework.describe(name, x, self.copies))
        return result

    def tensors(self, name: str, parts: Sequence[Any]) -> Any:
        described = (self.tensor(f"{name}[{i}]", x) for i, x in enumerate(parts))
        return (_abi.Tensor * len(parts))(*described)


def forward(
    framework: Framework, outs: Sequence[Any], lses: Sequence[Any], dtype: str | None
) -> tuple[Any, Any]:
    call = _Call(framework, outs, lses)
    out = framework.empty(outs[0], outs[0].shape, dtype)
    lse = framework.empty(lses[0], lses[0].shape)
    call.args.out, call.args.lse = call.tensor("out", out), call.tensor("lse", lse)
    _abi.check(_abi.library.tw_merge(call.context, call.args, call.stream))
    return out, lse


def backward(
    framework: Framework, d_out: Any, d_lse: Any, outs: Sequence[Any], lses: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    call = _Call(framework, outs, lses)
    d_outs, d_lses = ([framework.empty(x, x.shape) for x in parts] for parts in (outs, lses))
    gradients = _abi.MergeGradients(
        ctypes.sizeof(_abi.MergeGradients),
        call.tensor("d_out", d_out),
        call.tensors("d_outs", d_outs),
        call.tensors("d_lses", d_lses),
        call.tensor("d_lse", d_lse),
    )
    _abi.check(_abi.library.tw_merge_backward(call.context, call.args, gradients, call.stream))
    return d_outs, d_lses
