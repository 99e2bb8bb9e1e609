"""Joins the results for disjoint sets of keys."""

from collections.abc import Iterable
from typing import Any, TypeVar

from ._frameworks import framework_of
from ._keywords import array, expect_like, expect_out
from ._native import abi
from ._native.framework import Framework
from ._native.merge import forward

Array = TypeVar("Array")


def merge(
    outs: Iterable[Array], lses: Iterable[Array], *, out: Array | None = None
) -> tuple[Array, Array]:
    """Attention over all the keys, from its results over disjoint sets of them. Differentiable.

    Where a part's lse is -inf, its out does not count, whatever it holds. At most one part may have
    had the sinks. For 16-bit inputs, parts made with out_dtype=float32 save a rounding.

    Args:
        outs: Each (B, Sq, H, Dv), or each (Tq, H, Dv).
        lses: Each (B, H, Sq), or each (H, Tq).
        out: Where to write the result. It has the parts' type or float32, or if they are float32,
            a 16-bit type. It overlaps no part, and there are then no gradients.

    Returns:
        (out, lse), by default of the parts' types.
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
    dtype = framework.dtype_name(outs[0].dtype)  # type: ignore[attr-defined]
    if out is not None:
        _expect_destination(framework, out, outs, lses, dtype)
    if len(outs) <= abi.MAX_PARTS:
        return _merge_group(framework, outs, lses, None, out)

    wide = None if dtype == "float64" else "float32"
    groups = [
        _merge_group(framework, outs[i : i + abi.MAX_PARTS], lses[i : i + abi.MAX_PARTS], wide)
        for i in range(0, len(outs), abi.MAX_PARTS)
    ]
    merged, lse = merge([group[0] for group in groups], [group[1] for group in groups], out=out)
    return framework.convert(merged, merged, dtype) if out is None else out, lse


def _expect_destination(
    framework: Framework, out: Any, outs: list[Any], lses: list[Any], dtype: str
) -> None:
    expect_out(framework, out, (*outs, *lses), "outs[0]")
    expect_like("out", out, outs[0].shape, outs[0])
    allowed = ("float32", "float16", "bfloat16") if dtype == "float32" else (dtype, "float32")
    if (found := framework.dtype_name(out.dtype)) not in allowed:
        raise TypeError(f"out is {found}; expected {' or '.join(allowed)}")


def _merge_group(
    framework: Framework, outs: list[Any], lses: list[Any], dtype: str | None, out: Any = None
) -> tuple[Any, Any]:
    if framework.runs_directly(*outs, *lses, out):
        return forward(framework, outs, lses, dtype, out)
    from . import ops

    return ops.merge(outs, lses, dtype is not None, out)
