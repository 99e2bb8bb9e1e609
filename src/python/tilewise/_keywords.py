"""Converts a user's keywords to fields of tw_attention_args, which the operators also take.

The library checks shapes, types and values. Only what the conversion to C would lose is checked
here. torch.compile traces all of this.
"""

import math
import numbers
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ._native.abi import DTYPES, Gradients, Unsupported
from ._native.framework import Framework, Given
from ._native.options import OPTIONS
from ._native.prepared import result_dtype

DENSE = "B", "S", "H", "D"
PACKED = "T", "H", "D"
PAGED = "N", "page_size", "H", "D"

_INT32_MAX = 2**31 - 1
_FLOAT32_MAX = (2 - 2**-23) * 2**127
_RANGES = {"int32": (-(2**31), 2**31), "int64": (-(2**63), 2**63), "64 bits": (-(2**63), 2**64)}


class BuiltMask:
    """What attention needs of a BlockMask."""

    def __init__(self, buffer: Any, queries: int, keys: int) -> None:
        self.buffer, self.queries, self.keys = buffer, queries, keys


def integer(framework: Framework, name: str, value: Any, width: str = "int64") -> Any:
    if framework.is_symbolic(value):
        return value
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} is {value!r}; expected an integer")
        value = operator.index(value)
    least, end = _RANGES[width]
    if not least <= value < end:
        raise ValueError(f"{name} is {value}; expected a value that fits in {width}")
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
        values = framework.clip(framework.convert(q, values, "int64"), -_INT32_MAX, _INT32_MAX)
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


def expect_out(framework: Framework, out: Any, inputs: Iterable[Any], first: str = "q") -> None:
    """As in PyTorch, a call with `out` is not differentiable. `inputs` may hold anything."""
    array(framework, "out", out, first)
    for x in (out, *inputs):
        if isinstance(x, framework.array_type) and framework.needs_gradient(x):
            raise Unsupported(
                "out is given, but a tensor requires grad; omit it, or use torch.no_grad()"
            )


def expect_like(name: str, found: Any, shape: Sequence[int], first: Any) -> None:
    """`found` has this shape, and is on the device of `first`."""
    if tuple(found.shape) != tuple(shape):
        raise ValueError(f"{name} has shape {tuple(found.shape)}; expected {tuple(shape)}")
    if getattr(found, "device", None) != getattr(first, "device", None):
        raise ValueError(f"{name} is on {found.device}; expected {first.device}")


def read_result_dtype(framework: Framework, q: Any, name: str, dtype: Any, given: Given) -> None:
    wanted, own = framework.dtype_name(dtype), result_dtype(framework, q, {})
    if wanted not in (own, "float32"):
        expected = own if own == "float32" else f"{own} or float32"
        raise TypeError(f"{name} is {wanted}; expected {expected}")
    if given.setdefault("float32_results", wanted != own) != (wanted != own):
        raise TypeError(
            f"{name} is {wanted}; expected out_dtype's {result_dtype(framework, q, given)}"
        )


# A reader checks the value of one keyword, and stores it in `given`.
Reader = Callable[[Framework, Any, str, Any, Given], None]


def _read_flag(framework: Framework, q: Any, name: str, value: Any, given: Given) -> None:
    if value is True or (value is not False and flag(name, value)):
        given[name] = True


def _read_real(framework: Framework, q: Any, name: str, value: Any, given: Given) -> None:
    given[name] = real(name, value)


def _read_integer(framework: Framework, q: Any, name: str, value: Any, given: Given) -> None:
    given[name] = integer(framework, name, value)


def _read_bits(framework: Framework, q: Any, name: str, value: Any, given: Given) -> None:
    bits = integer(framework, name, value, "64 bits") % 2**64
    given[name] = bits if bits < 2**63 else bits - 2**64  # An operator's ints are signed.


def _read_string(framework: Framework, q: Any, name: str, value: Any, given: Given) -> None:
    if not isinstance(value, str) or "\0" in value:
        raise TypeError(f"{name} is {value!r}; expected a name")
    if value != DEFAULTS[name]:
        given[name] = value


def _read_tensor(framework: Framework, q: Any, name: str, value: Any, given: Given) -> None:
    if name in _INT32_TENSORS:
        given[name] = integers(framework, q, name, value)
        return
    is_float32 = name in _FLOAT32_TENSORS
    given[name] = (
        _floats(framework, q, name, value) if is_float32 else array(framework, name, value)
    )
    if name not in _DIFFERENTIABLE:
        advice = "learn a bias instead" if name == "alibi_slopes" else "detach it"
        expect_no_gradient(framework, name, given[name], advice)


def _read_window(framework: Framework, q: Any, name: str, window: Any, given: Given) -> None:
    if not isinstance(window, (list, tuple)) or len(window) != 2:
        raise TypeError(f"window is {window!r}; expected (left, right)")
    if window[0] is not None:
        given["window_left"] = integer(framework, "window[0]", window[0])
    if window[1] is not None:
        given["window_right"] = integer(framework, "window[1]", window[1])


def _read_q_offset(framework: Framework, q: Any, name: str, value: Any, given: Given) -> None:
    if isinstance(value, (int, numbers.Number)) or framework.is_symbolic(value):
        given["q_offset"] = integer(framework, name, value)
    else:
        given["q_offsets"] = integers(framework, q, name, value)


def _read_dropout(framework: Framework, q: Any, name: str, value: Any, given: Given) -> None:
    if (rate := real(name, value)) != 0:
        given[name] = rate


def _read_seed(framework: Framework, q: Any, name: str, seed: Any, given: Given) -> None:
    if isinstance(seed, framework.array_type):
        given["device_seed"] = seed
    else:
        _read_bits(framework, q, name, seed, given)


def _read_block_mask(framework: Framework, q: Any, name: str, mask: Any, given: Given) -> None:
    if not isinstance(mask, BuiltMask):
        kind = f"{type(mask).__module__}.{type(mask).__name__}"
        raise TypeError(f"block_mask is a {kind}; expected a tilewise.BlockMask")
    given["block_mask"] = array(framework, "block_mask's buffer", mask.buffer)
    given["block_mask_queries"], given["block_mask_keys"] = mask.queries, mask.keys


def _read_scale(framework: Framework, q: Any, name: str, value: Any, given: Given) -> None:
    given.update(read_scales(framework, q, **{name: value}))


_INT32_TENSORS = {name for name, x in OPTIONS.items() if x.dtype == DTYPES["int32"]}
_FLOAT32_TENSORS = {name for name, x in OPTIONS.items() if x.dtype == DTYPES["float32"]}
_DIFFERENTIABLE = {name for name in OPTIONS if hasattr(Gradients, f"d_{name}")}

_READERS_BY_TYPE: dict[str, Reader] = {
    "bool": _read_flag,
    "double": _read_real,
    "int64_t": _read_integer,
    "uint64_t": _read_bits,
    "const char*": _read_string,
    "tw_tensor": _read_tensor,
}
# Every option of the table is a keyword, except these. They are set through another keyword, or are
# parameters of attention_varlen and attention_paged.
_NOT_KEYWORDS = (
    *("lse", "window_left", "window_right", "q_offsets", "device_seed", "page_table"),
    *("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"),
    *("block_mask_queries", "block_mask_keys"),
)
_READERS: dict[str, Reader] = {
    **{name: _READERS_BY_TYPE[x.type] for name, x in OPTIONS.items() if name not in _NOT_KEYWORDS},
    "window": _read_window,
    "q_offset": _read_q_offset,
    "out_dtype": read_result_dtype,
    "dropout": _read_dropout,
    "seed": _read_seed,
    "block_mask": _read_block_mask,
    **dict.fromkeys(("q_scale", "k_scale", "v_scale"), _read_scale),
}
DEFAULTS: dict[str, Any] = {
    **{name: False if read is _read_flag else None for name, read in _READERS.items()},
    "dropout": 0.0,
    "backend": "auto",
}


def read_options(framework: Framework, q: Any, /, **keywords: Any) -> Given:
    given: Given = {}
    for name, value in keywords.items():
        if name not in DEFAULTS:
            raise TypeError(f"{name} is not an option; see help(tilewise.attention)")
        if value is not None or DEFAULTS[name] is not None:
            _READERS[name](framework, q, name, value, given)
    if "dropout" in given and keywords.get("seed") is None and given["dropout"] > 0:
        _read_seed(framework, q, "seed", framework.fresh_seed(q), given)
    return given
