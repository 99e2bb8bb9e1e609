"""Joins the results for disjoint sets of keys."""

from collections.abc import Iterable
from typing import Any, TypeVar

from ._frameworks import framework_of
from ._keywords import array
from ._native import abi
from ._native.framework import Framework
from ._native.merge import forward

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
    if len(outs) <= abi.MAX_PARTS:
        return _merge_group(framework, outs, lses, None)

    dtype = framework.dtype_name(outs[0].dtype)  # type: ignore[attr-defined]
    wide = None if dtype == "float64" else "float32"
    groups = [
        _merge_group(framework, outs[i : i + abi.MAX_PARTS], lses[i : i + abi.MAX_PARTS], wide)
        for i in range(0, len(outs), abi.MAX_PARTS)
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
