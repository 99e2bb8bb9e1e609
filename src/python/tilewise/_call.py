"""From Python arguments to a tw_attention_args.

The library checks shapes, types and values. Only what would not survive the trip to C is checked
here.
"""

import ctypes
import dataclasses
import math
import numbers
import operator
import os
import struct
from collections.abc import Sequence
from typing import Any

from . import _abi
from ._frameworks import framework_of

# A tw_tensor of each rank in one step. Setting its fields through ctypes takes ten times as long.
_PACKERS = [
    struct.Struct(f"Piiii{rank}q{8 * (_abi.MAX_RANK - rank)}x{rank}q").pack_into
    for rank in range(_abi.MAX_RANK + 1)
]
_OFFSETS = {field[0]: getattr(_abi.Args, field[0]).offset for field in _abi.Args._fields_}
_ARGS_SIZE = ctypes.sizeof(_abi.Args)
_ALWAYS = _abi.CHECK_LENGTHS if os.environ.get("TILEWISE_CHECK_LENGTHS") == "1" else 0
_INT32_MAX = 2**31 - 1


@dataclasses.dataclass(slots=True)
class Options:
    """The keyword arguments of `attention`."""

    causal: bool = False
    window: tuple[int | None, int | None] | None = None
    scale: float | None = None
    q_offset: Any = None
    q_lengths: Any = None
    kv_starts: Any = None
    kv_lengths: Any = None
    out_dtype: Any = None
    softcap: float | None = None
    alibi_slopes: Any = None
    sinks: Any = None
    bias: Any = None
    mask: Any = None
    dropout: float = 0.0
    seed: Any = None
    deterministic: bool = False
    batch_invariant: bool = False
    return_lse: bool = False
    backend: str = "auto"


def _integer(name: str, value: Any, bits: int = 64) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}; expected an integer")
    integer = operator.index(value)
    if not -(2 ** (bits - 1)) <= integer < 2 ** (bits - 1):
        raise ValueError(f"{name} is {value}; expected a value that fits in int{bits}")
    return integer


def _real(name: str, value: Any) -> float:
    if type(value) is not float and (
        isinstance(value, bool) or not isinstance(value, numbers.Real)
    ):
        raise TypeError(f"{name} is {value!r}; expected a number")
    try:
        return float(value)
    except OverflowError as error:
        raise ValueError(f"{name} is too large for a float") from error


def _flag(name: str, value: Any, bit: int) -> int:
    if value is not False and value is not True and type(value).__name__ not in ("bool", "bool_"):
        raise TypeError(f"{name} is {value!r}; expected True or False")
    return bit if value else 0


def _suits_tuned_kernels(array: Any) -> bool:
    batch, row, head, column = array.stride()
    return bool(
        column == 1 and (array.data_ptr() % 16 | (batch | row | head | array.shape[3]) % 8) == 0
    )


class Call:
    """One forward call. It keeps alive every array that `args` points to."""

    def __init__(self, q: Any, k: Any, v: Any, options: Options) -> None:
        self.framework = framework_of(q)
        self.args = _abi.Args(_ARGS_SIZE)
        self._arrays: list[Any] = []
        self._like = q

        self.device, self._dtype, q_shape = self._set("q", q)
        k_shape = self._set("k", k)[2]
        v_shape = self._set("v", v)[2]
        threads = self.framework.threads() if self.device == _abi.CPU else 0
        self.context = _abi.context(self.device, threads)
        if not isinstance(options.backend, str) or "\0" in options.backend:
            raise TypeError(f"backend is {options.backend!r}; expected a name")
        self.args.backend = options.backend.encode()
        self.args.flags = (
            _ALWAYS
            | _flag("causal", options.causal, _abi.CAUSAL)
            | _flag("deterministic", options.deterministic, _abi.DETERMINISTIC)
            | _flag("batch_invariant", options.batch_invariant, _abi.BATCH_INVARIANT)
        )
        _flag("return_lse", options.return_lse, 0)
        self._set_visibility(options)
        self._set_scores(options)

        for name, shape in (("q", q_shape), ("k", k_shape), ("v", v_shape)):
            if len(shape) != 4:
                raise ValueError(f"{name} has shape {tuple(shape)}; expected (B, S, H, D)")
        batch, queries, heads, head_size = q_shape
        self.value_size = padded_value_size = v_shape[3]
        tuned = self.device != _abi.CPU and self._dtype in ("float16", "bfloat16")
        if tuned and options.backend != "kokkos" and k_shape[3] == head_size > 0:
            padded_value_size = self._adapt(q, k, v)

        self.out_shape = (batch, queries, heads, padded_value_size)
        self.out_dtype = self._dtype
        if options.out_dtype is not None:
            self.out_dtype = self.framework.dtype_name(options.out_dtype)
            if self.out_dtype not in (self._dtype, "float32"):
                raise TypeError(f"out_dtype is {self.out_dtype}; expected {self._dtype} or float32")
        self.lse_shape = (batch, heads, queries)
        self.lse_dtype = "float64" if self._dtype == "float64" else "float32"

    def allocate(self, name: str, shape: Sequence[int], dtype: str) -> Any:
        """A new output."""
        array = self.framework.empty(self._like, shape, dtype)
        self._set(name, array)
        return array

    def run(self) -> None:
        stream = self.framework.stream(self.device)
        forward = _abi.library.tw_attention_forward
        # Small problems need no workspace, and large ones do not notice a second call.
        status = forward(self.context, self.args, None, 0, stream)
        if status == _abi.WORKSPACE_TOO_SMALL:
            size = _abi.plan(self.context, self.args).workspace_bytes
            workspace = self.framework.empty(self._like, (size,), "uint8")
            address = self.framework.describe("workspace", workspace)[0]
            status = forward(self.context, self.args, address, size, stream)
        _abi.check(status)

    def _set(self, name: str, array: Any) -> tuple[_abi.Device, str, Sequence[int]]:
        framework = self.framework
        if not isinstance(array, framework.array_type):
            raise TypeError(
                f"{name} is a {type(array).__name__}; expected {framework.kind}, as q is"
            )
        array = framework.addressable(array)
        self._arrays.append(array)
        address, device, dtype, shape, strides = framework.describe(name, array)
        if dtype not in _abi.DTYPES:
            raise TypeError(f"{name} has type {dtype}, which Tilewise does not take")
        if len(shape) > _abi.MAX_RANK:
            raise ValueError(f"{name} has shape {tuple(shape)}; expected at most four axes")
        _PACKERS[len(shape)](
            self.args,
            _OFFSETS[name],
            address,
            *device,
            _abi.DTYPES[dtype],
            len(shape),
            *shape,
            *strides,
        )
        return device, dtype, shape

    def _set_integers(self, name: str, values: Any) -> None:
        """Takes a list, or an array of any integer type."""
        if isinstance(values, self.framework.array_type):
            array: Any = values
            dtype = self.framework.dtype_name(array.dtype)
            if "int" not in dtype:
                raise TypeError(f"{name} has type {dtype}; expected integers")
            if dtype != "int32":  # A value too large must stay too large, not wrap around.
                values = self.framework.convert(self._like, array, "int64").clip(
                    -_INT32_MAX, _INT32_MAX
                )
        elif isinstance(values, list | tuple):
            values = [_integer(f"{name}[{i}]", value, 32) for i, value in enumerate(values)]
        else:
            raise TypeError(
                f"{name} is a {type(values).__name__}; expected {self.framework.kind} or a list"
            )
        self._set(name, self.framework.convert(self._like, values, "int32"))

    def _set_floats(self, name: str, values: Any) -> None:
        """Takes a list, or an array of any real type."""
        if not isinstance(values, self.framework.array_type | list | tuple):
            raise TypeError(
                f"{name} is a {type(values).__name__}; expected {self.framework.kind} or a list"
            )
        try:
            array = self.framework.convert(self._like, values, "float32")
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} is not an array of numbers: {error}") from error
        self._set(name, array)

    def _set_visibility(self, options: Options) -> None:
        args = self.args
        if options.window is not None:
            if not isinstance(options.window, list | tuple) or len(options.window) != 2:
                raise TypeError(f"window is {options.window!r}; expected (left, right)")
            left, right = options.window
            if left is not None:
                args.flags |= _abi.HAS_WINDOW_LEFT
                args.window_left = _integer("window[0]", left)
            if right is not None:
                args.flags |= _abi.HAS_WINDOW_RIGHT
                args.window_right = _integer("window[1]", right)
        if options.q_offset is not None:
            if isinstance(options.q_offset, numbers.Number):
                args.flags |= _abi.HAS_Q_OFFSET
                args.q_offset = _integer("q_offset", options.q_offset)
            else:
                self._set_integers("q_offsets", options.q_offset)
        if options.q_lengths is not None:
            self._set_integers("q_lengths", options.q_lengths)
        if options.kv_starts is not None:
            self._set_integers("kv_starts", options.kv_starts)
        if options.kv_lengths is not None:
            self._set_integers("kv_lengths", options.kv_lengths)

    def _set_scores(self, options: Options) -> None:
        args = self.args
        if options.scale is not None:
            args.flags |= _abi.HAS_SCALE
            args.scale = _real("scale", options.scale)
        if options.softcap is not None:
            args.softcap = _real("softcap", options.softcap)
        if options.alibi_slopes is not None:
            self._set_floats("alibi_slopes", options.alibi_slopes)
        if options.sinks is not None:
            self._set_floats("sinks", options.sinks)
        if options.bias is not None:
            self._set("bias", options.bias)
        if options.mask is not None:
            self._set("mask", options.mask)
        args.dropout = _real("dropout", options.dropout)
        seed = options.seed
        if seed is None and args.dropout > 0:
            seed = self.framework.fresh_seed(self._like)
        if isinstance(seed, self.framework.array_type):
            self._set("device_seed", seed)
        elif seed is not None:
            args.seed = _integer("seed", seed, 65) % 2**64

    def _adapt(self, q: Any, k: Any, v: Any) -> int:
        """Copies what a tuned kernel cannot read as it lies. Returns v's new head size."""
        if not self.args.flags & _abi.HAS_SCALE and q.shape[3] % 8 != 0:
            self.args.flags |= _abi.HAS_SCALE
            self.args.scale = 1 / math.sqrt(q.shape[3])
        for name, array in (("q", q), ("k", k), ("v", v)):
            if not _suits_tuned_kernels(array):
                size = array.shape[3]
                padded = array.new_zeros((*array.shape[:3], size + -size % 8))
                padded[..., :size] = array
                self._set(name, padded)
        return int(self.value_size + -self.value_size % 8)
