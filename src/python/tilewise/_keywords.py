"""From a user's keywords to the arguments of the operators, which _native hands to C.

The library checks shapes, types and values. Only what would not survive the trip to C is checked
here. torch.compile traces all of this.
"""

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

from ._native.abi import FLOAT8, Unsupported
from ._native.framework import Framework, Given

DENSE = "B", "S", "H", "D"
PACKED = "T", "H", "D"
PAGED = "N", "page_size", "H", "D"

_INT32_MAX = 2**31 - 1
_FLOAT32_MAX = (2 - 2**-23) * 2**127
_RANGES = {"int32": (-(2**31), 2**31), "int64": (-(2**63), 2**63), "64 bits": (-(2**63), 2**64)}


def integer(framework: Framework, name: str, value: Any, room: str = "int64") -> Any:
    if framework.is_symbolic(value):
        return value
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} is {value!r}; expected an integer")
        value = operator.index(value)
    least, end = _RANGES[room]
    if not least <= value < end:
        raise ValueError(f"{name} is {value}; expected a value that fits in {room}")
    return value


def real(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    symbolic = type(value).__name__ in ("SymFloat", "SymInt")
    if isinstance(value, bool) or not (symbolic or isinstance(value, numbers.Real)):
        raise TypeError(f"{name} is {value!r}; expected a number")
    try:
        return float(value)
    except OverflowError as error:
        raise ValueError(f"{name} is too large for a float") from error


def _float32(name: str, value: Any) -> float:
    number = real(name, value)
    if _FLOAT32_MAX < abs(number) < math.inf:
        raise ValueError(f"{name} is {number}; expected a value that fits in float32")
    return number


def flag(name: str, value: Any) -> bool:
    if value is not True and type(value).__name__ not in ("bool", "bool_", "SymBool"):
        raise TypeError(f"{name} is {value!r}; expected True or False")
    return bool(value)


def array(framework: Framework, name: str, value: Any, first: str = "q") -> Any:
    if not isinstance(value, framework.array_type):
        raise TypeError(
            f"{name} is a {type(value).__name__}; expected {framework.kind}, as {first} is"
        )
    return value


def _expect_array_or_list(framework: Framework, name: str, values: Any) -> None:
    if not isinstance(values, (framework.array_type, list, tuple)):
        raise TypeError(f"{name} is a {type(values).__name__}; expected {framework.kind} or a list")


def _listed(read: Callable[[str, Any], Any], name: str, values: Any) -> Any:
    if not isinstance(values, (list, tuple)):
        return read(name, values)
    rows = [_listed(read, f"{name}[{i}]", x) for i, x in enumerate(values)]
    if len({len(row) if isinstance(row, list) else None for row in rows}) > 1:
        raise ValueError(f"{name} has rows of different lengths; expected equal ones")
    return rows


def integers(framework: Framework, q: Any, name: str, values: Any) -> Any:
    _expect_array_or_list(framework, name, values)
    if isinstance(values, (list, tuple)):
        values = _listed(lambda label, x: integer(framework, label, x, "int32"), name, values)
    else:
        dtype = framework.dtype_name(values.dtype)
        if dtype == "int32":
            return values
        if "int" not in dtype:
            raise TypeError(f"{name} has type {dtype}; expected integers")
        # A value too large must stay too large, not wrap around.
        values = framework.convert(q, values, "int64").clip(-_INT32_MAX, _INT32_MAX)
    return framework.convert(q, values, "int32")


def _floats(framework: Framework, q: Any, name: str, values: Any) -> Any:
    _expect_array_or_list(framework, name, values)
    if isinstance(values, (list, tuple)):
        values = _listed(_float32, name, values)
    else:
        dtype = framework.dtype_name(values.dtype)
        if "float" not in dtype and "int" not in dtype:
            raise TypeError(f"{name} has type {dtype}; expected real numbers")
    return framework.convert(q, values, "float32")


def expect_no_gradient(framework: Framework, name: str, value: Any, advice: str) -> None:
    if framework.needs_gradient(value):
        raise Unsupported(f"{name} requires grad, but gets none; {advice}")


def read_scales(framework: Framework, q: Any, **scales: Any) -> Given:
    given = {}
    for name, value in scales.items():
        if isinstance(value, numbers.Real):
            given[name] = framework.convert(q, _float32(name, value), "float32")
        elif value is not None:
            given[name] = _floats(framework, q, name, value)
            expect_no_gradient(framework, name, given[name], "detach it")
    return given


def _window(framework: Framework, window: Any) -> Given:
    if not isinstance(window, (list, tuple)) or len(window) != 2:
        raise TypeError(f"window is {window!r}; expected (left, right)")
    given = {}
    if window[0] is not None:
        given["window_left"] = integer(framework, "window[0]", window[0])
    if window[1] is not None:
        given["window_right"] = integer(framework, "window[1]", window[1])
    return given


def _dropout(framework: Framework, q: Any, rate: Any, seed: Any) -> Given:
    given: Given = {"dropout": real("dropout", rate)}
    if seed is None and rate > 0:
        seed = framework.fresh_seed(q)
    if isinstance(seed, framework.array_type):
        given["device_seed"] = seed
    elif seed is not None:
        seed = integer(framework, "seed", seed, "64 bits") % 2**64
        given["seed"] = seed if seed < 2**63 else seed - 2**64  # An operator's ints are signed.
    return given


def expect_axes(
    framework: Framework, name: str, value: Any, axes: tuple[str, ...], first: str = "q"
) -> None:
    if array(framework, name, value, first).ndim != len(axes):
        raise ValueError(f"{name} has shape {tuple(value.shape)}; expected ({', '.join(axes)})")


def expect_operands(
    framework: Framework, q: Any, k: Any, v: Any, q_axes: tuple[str, ...], kv_axes: tuple[str, ...]
) -> None:
    array_type = framework.array_type
    if isinstance(k, array_type) and isinstance(v, array_type):  # noqa: SIM102
        if q.ndim == len(q_axes) and k.ndim == v.ndim == len(kv_axes):  # type: ignore[attr-defined]
            return
    for name, operand, axes in (("q", q, q_axes), ("k", k, kv_axes), ("v", v, kv_axes)):
        expect_axes(framework, name, operand, axes)


def read_packing(framework: Framework, like: Any, side: str, starts: Any, longest: Any) -> Given:
    """`side` is the suffix of the names."""
    starts_name, longest_name = f"cu_seqlens{side}", f"max_seqlen{side}"
    return {
        starts_name: integers(framework, like, starts_name, starts),
        longest_name: integer(framework, longest_name, longest),
    }


def usual_result_dtype(framework: Framework, q: Any) -> str:
    own = framework.dtype_name(q.dtype)
    return "bfloat16" if own == FLOAT8 else own


def read_options(
    framework: Framework,
    q: Any,
    /,
    causal: Any = False,
    window: Any = None,
    scale: Any = None,
    q_offset: Any = None,
    q_lengths: Any = None,
    kv_starts: Any = None,
    kv_lengths: Any = None,
    out_dtype: Any = None,
    softcap: Any = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    bias: Any = None,
    mask: Any = None,
    dropout: Any = 0.0,
    seed: Any = None,
    deterministic: Any = False,
    batch_invariant: Any = False,
    backend: Any = "auto",
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    check_lengths: Any = False,
    **unknown: Any,
) -> Given:
    """An option that is left alone costs one comparison: a small call is mostly Python."""
    if unknown:
        raise TypeError(f"{min(unknown)} is not an option; see help(tilewise.attention)")
    given: Given = {}
    if causal is not False and flag("causal", causal):
        given["causal"] = True
    if window is not None:
        given.update(_window(framework, window))
    if scale is not None:
        given["scale"] = real("scale", scale)
    if q_offset is not None:
        if isinstance(q_offset, (int, numbers.Number)) or framework.is_symbolic(q_offset):
            given["q_offset"] = integer(framework, "q_offset", q_offset)
        else:
            given["q_offsets"] = integers(framework, q, "q_offset", q_offset)
    if q_lengths is not None:
        given["q_lengths"] = integers(framework, q, "q_lengths", q_lengths)
    if kv_starts is not None:
        given["kv_starts"] = integers(framework, q, "kv_starts", kv_starts)
    if kv_lengths is not None:
        given["kv_lengths"] = integers(framework, q, "kv_lengths", kv_lengths)
    if out_dtype is not None:
        wanted, own = framework.dtype_name(out_dtype), usual_result_dtype(framework, q)
        if wanted not in (own, "float32"):
            expected = own if own == "float32" else f"{own} or float32"
            raise TypeError(f"out_dtype is {wanted}; expected {expected}")
        given["float32_results"] = wanted != own
    if softcap is not None:
        given["softcap"] = real("softcap", softcap)
    if alibi_slopes is not None:
        given["alibi_slopes"] = _floats(framework, q, "alibi_slopes", alibi_slopes)
        expect_no_gradient(framework, "alibi_slopes", given["alibi_slopes"], "learn a bias instead")
    if sinks is not None:
        given["sinks"] = _floats(framework, q, "sinks", sinks)
    if bias is not None:
        given["bias"] = array(framework, "bias", bias)
    if mask is not None:
        given["mask"] = array(framework, "mask", mask)
    if type(dropout) is not float or dropout != 0 or seed is not None:
        given.update(_dropout(framework, q, dropout, seed))
    if deterministic is not False and flag("deterministic", deterministic):
        given["deterministic"] = True
    if batch_invariant is not False and flag("batch_invariant", batch_invariant):
        given["batch_invariant"] = True
    if backend != "auto":
        if not isinstance(backend, str) or "\0" in backend:
            raise TypeError(f"backend is {backend!r}; expected a name")
        given["backend"] = backend
    if q_scale is not None or k_scale is not None or v_scale is not None:
        given.update(read_scales(framework, q, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale))
    if check_lengths is not False and flag("check_lengths", check_lengths):
        given["check_lengths"] = True
    return given
