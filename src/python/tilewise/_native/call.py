"""Fills in the structs of tilewise.h, allocates the results, and calls the library."""

import ctypes
import math
import os
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import abi
from .framework import Description, Framework, Given

# A tw_tensor of each rank in one step. Setting its fields through ctypes takes ten times as long.
_PACKERS = [
    struct.Struct(f"Piiii{rank}q{8 * (abi.MAX_RANK - rank)}x{rank}q").pack_into
    for rank in range(abi.MAX_RANK + 1)
]
_TENSOR_OFFSETS = abi.tensor_offsets(abi.Args) | abi.tensor_offsets(abi.Gradients)
_ADDRESS_WORDS = {name: offset // 8 for name, offset in _TENSOR_OFFSETS.items()}
_Q, _K, _V, _OUT, _LSE = (_ADDRESS_WORDS[name] for name in ("q", "k", "v", "out", "lse"))
_SWITCHES = {
    "causal": abi.CAUSAL,
    "deterministic": abi.DETERMINISTIC,
    "batch_invariant": abi.BATCH_INVARIANT,
    "check_lengths": abi.CHECK_LENGTHS,
    "float32_results": 0,
}
_PRESENCE_FLAGS = {
    "scale": abi.HAS_SCALE,
    "window_left": abi.HAS_WINDOW_LEFT,
    "window_right": abi.HAS_WINDOW_RIGHT,
    "q_offset": abi.HAS_Q_OFFSET,
}
ALWAYS = abi.CHECK_LENGTHS if os.environ.get("TILEWISE_CHECK_LENGTHS") == "1" else 0
_forward = abi.library.tw_attention_forward
_ARGS_SIZE = ctypes.sizeof(abi.Args)
_FLOAT8 = abi.DTYPES[abi.FLOAT8]
_TUNED_TYPES = abi.DTYPES["float16"], abi.DTYPES["bfloat16"], _FLOAT8


def pack(into: Any, offset: int, name: str, description: Description) -> None:
    """Writes a tw_tensor."""
    address, (kind, ordinal), dtype, shape, strides = description
    rank = len(shape)
    if rank > abi.MAX_RANK:
        raise ValueError(f"{name} has shape {tuple(shape)}; expected at most four axes")
    _PACKERS[rank](into, offset, address, kind, ordinal, dtype, rank, *shape, *strides)


def context_and_stream(framework: Framework, device: abi.Device) -> tuple[ctypes.c_void_p, int]:
    if device is abi.CPU:
        return abi.context(device, framework.threads()), 0
    return abi.context(device), framework.stream(device[1])


def lse_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """For a q or an out of this shape."""
    *batch, rows, heads, _ = shape
    return *batch, heads, rows


def lse_dtype(framework: Framework, q: Any) -> str:
    return "float64" if framework.dtype_name(q.dtype) == "float64" else "float32"


def _has_tuned_kernels(device: abi.Device, dtype: int) -> bool:
    return device is not abi.CPU and dtype in _TUNED_TYPES


def _in_16_bytes(dtype: int) -> int:
    return 16 if dtype == _FLOAT8 else 8


def _is_aligned(description: Description) -> bool:
    address, _, dtype, _, strides = description
    return strides[-1] == 1 and not (
        address % 16 or (strides[0] | strides[-3] | strides[-2]) % _in_16_bytes(dtype)
    )


def describe_cache(framework: Framework, name: str, array: Any) -> Description:
    copies: list[Any] = []
    description = framework.describe(name, array, copies)
    if copies:
        raise ValueError(
            f"{name} is a negated, byte-swapped or misaligned view; expected a cache that can be "
            "used as it lies"
        )
    return description


class Call:
    """One pass. "Rows" are q, k, v, out and their gradients. If a tuned kernel is to run, those
    that it cannot read as they lie are copied, and their last axis is padded with zeros. Pages
    never are."""

    def __init__(self, framework: Framework, q: Any, k: Any, v: Any, given: Given) -> None:
        self.framework = framework
        self.q = q
        self.args = args = abi.Args(_ARGS_SIZE)
        self.copies: list[Any] = []
        queries = framework.describe("q", q, self.copies)
        paged = "page_table" in given
        keys, values = (
            describe_cache(framework, name, x)
            if paged
            else framework.describe(name, x, self.copies)
            for name, x in (("k", k), ("v", v))
        )
        self.device = queries[1]
        self.result_dtype = "bfloat16" if queries[2] == _FLOAT8 else None
        if given.get("float32_results"):
            self.result_dtype = "float32"
        head_size = queries[3][-1]
        self.aligns = (
            _has_tuned_kernels(self.device, queries[2])
            and keys[3][-1] == head_size
            and given.get("backend") != "kokkos"
        )
        # What the head sizes are rounded up to a multiple of.
        self.unit = _in_16_bytes(keys[2]) if self.aligns and not paged else 1
        self.read_rows(args, "q", q, queries)
        for name, array, description in (("k", k, keys), ("v", v, values)):
            if paged:
                pack(args, _TENSOR_OFFSETS[name], name, description)
            else:
                self.read_rows(args, name, array, description)
        if head_size % self.unit:
            given = {"scale": 1 / math.sqrt(head_size), **given}

        flags = ALWAYS
        for name, value in given.items():
            if name in _SWITCHES:
                flags |= _SWITCHES[name] * value
            elif name in _TENSOR_OFFSETS:
                self.set(args, name, value)
            else:
                flags |= _PRESENCE_FLAGS.get(name, 0)
                setattr(args, name, value.encode() if name == "backend" else value)
        args.flags = flags

    def set(self, into: Any, name: str, array: Any) -> Any:
        """The array must outlive the call."""
        pack(into, _TENSOR_OFFSETS[name], name, self.framework.describe(name, array, self.copies))
        return array

    def read_rows(self, into: Any, name: str, array: Any, description: Description) -> None:
        *rows, size = description[3]
        padding = -size % self.unit
        if padding or (self.aligns and not _is_aligned(description)):
            allocate = array.new_zeros if padding else array.new_empty
            self.copies.append(padded := allocate((*rows, size + padding)))
            padded[..., :size] = array
            description = self.framework.describe(name, padded, self.copies)
        pack(into, _TENSOR_OFFSETS[name], name, description)

    def new_rows(self, into: Any, name: str, shape: Sequence[int]) -> Any:
        shape = (*shape[:-1], shape[-1] + -shape[-1] % self.unit)
        return self.set(into, name, self.framework.empty(self.q, shape, self.result_dtype))


def _run(call: Call, function: Any, *structs: Any) -> int:
    """Returns the size of the workspace."""
    framework = call.framework
    context, stream = context_and_stream(framework, call.device)
    size = abi.plan(context, *structs).workspace_bytes
    workspace = framework.empty(call.q, (size,), "uint8")
    abi.check(function(context, *structs, framework.address(workspace), size, stream))
    return int(size)


def _unpadded(array: Any, size: int) -> Any:
    if array.shape[-1] == size:
        return array
    result = array.new_empty((*array.shape[:-1], size))
    return result.copy_(array[..., :size])


class _Precedent(NamedTuple):
    """A forward call that succeeded on its arrays as they lay."""

    args: abi.Args  # It owns the backend's name.
    device: abi.Device
    aligns: bool
    workspace: tuple[int] | None
    out: tuple[tuple[int, ...], str | None]
    lse: tuple[tuple[int, ...], str]


# Filling in the struct takes longer than a small kernel, and a model makes the same call in every
# layer. So a call that differs from an earlier one only in its addresses starts from a copy.
_precedents: dict[tuple[Any, ...], _Precedent] = {}
_MOST_PRECEDENTS = 256


def forward(
    framework: Framework,
    q: Any,
    k: Any,
    v: Any,
    given: Given,
    with_lse: bool = True,
    heads_first: bool = False,
) -> tuple[Any, Any]:
    """With `heads_first`, q, k and v are (B, H, S, D), which spares the caller three views."""
    layout, address = framework.layout, framework.address
    key: tuple[Any, ...] = layout(q), layout(k), layout(v), with_lse, heads_first
    tensors: tuple[Any, ...] = ()
    for name, value in given.items():
        if name in _ADDRESS_WORDS:
            tensors += ((_ADDRESS_WORDS[name], value),)
            value = layout(value)
        key += name, value
    precedent = _precedents.get(key)
    if precedent is None:
        return _first_forward(framework, q, k, v, given, with_lse, heads_first, key)
    template, device, aligns, workspace_shape, out_form, lse_form = precedent
    q_address, k_address, v_address = address(q), address(k), address(v)
    if aligns and (q_address | k_address | v_address) % 16:
        return _first_forward(framework, q, k, v, given, with_lse, heads_first, key)

    args = abi.Args.from_buffer_copy(template)
    words = memoryview(args).cast("B").cast("P")
    words[_Q], words[_K], words[_V] = q_address, k_address, v_address
    for word, tensor in tensors:
        words[word] = address(tensor)
    out, lse = framework.empty(q, *out_form), None
    words[_OUT] = address(out)
    if with_lse:
        lse = framework.empty(q, *lse_form)
        words[_LSE] = address(lse)
    context, stream = context_and_stream(framework, device)
    if workspace_shape is None:
        status = _forward(context, args, None, 0, stream)
    else:
        workspace = framework.empty(q, workspace_shape, "uint8")
        status = _forward(context, args, address(workspace), workspace_shape[0], stream)
    if status == abi.WORKSPACE_TOO_SMALL:  # With more threads, say.
        return _first_forward(framework, q, k, v, given, with_lse, heads_first, key)
    if status:
        abi.check(status)
    return out, lse


def _first_forward(
    framework: Framework,
    q: Any,
    k: Any,
    v: Any,
    given: Given,
    with_lse: bool,
    heads_first: bool,
    key: Any,
) -> tuple[Any, Any]:
    if heads_first:
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    call = Call(framework, q, k, v, given)
    out_shape = (*q.shape[:-1], v.shape[-1])
    out = call.new_rows(call.args, "out", out_shape)
    lse, lse_form = None, (lse_shape(out_shape), lse_dtype(framework, q))
    if with_lse:
        lse = call.set(call.args, "lse", framework.empty(q, *lse_form))
    size = _run(call, _forward, call.args)
    if not call.copies:
        if len(_precedents) >= _MOST_PRECEDENTS:
            _precedents.clear()
        forms = (size,) if size else None, (out_shape, call.result_dtype), lse_form
        _precedents[key] = _Precedent(call.args, call.device, call.aligns, *forms)
    return _unpadded(out, out_shape[-1]), lse


def backward(
    framework: Framework, tensors: dict[str, Any], given: Given, with_bias: bool
) -> dict[str, Any]:
    """From q, k, v, out, lse, d_out and perhaps d_lse, the gradients by their names in C."""
    if "page_table" in given:
        raise abi.Unsupported("A paged cache has no gradients; attention_paged is forward only")
    if framework.dtype_name(tensors["k"].dtype) == abi.FLOAT8:
        raise abi.Unsupported("k is float8_e4m3fn, for which attention has no gradients")
    call = Call(framework, tensors["q"], tensors["k"], tensors["v"], given)
    gradients = abi.Gradients(ctypes.sizeof(abi.Gradients))
    out, d_out = tensors["out"], tensors["d_out"].to(call.q.dtype)
    if call.aligns and 0 in d_out.stride():  # A bulk copy cannot read an expanded tensor.
        d_out = d_out.contiguous()
    call.read_rows(call.args, "out", out, framework.describe("out", out, call.copies))
    call.read_rows(gradients, "d_out", d_out, framework.describe("d_out", d_out, call.copies))
    call.set(call.args, "lse", tensors["lse"])
    if tensors["d_lse"] is not None:
        call.set(gradients, "d_lse", tensors["d_lse"])

    results = {}
    for name in "qkv":
        results[f"d_{name}"] = call.new_rows(gradients, f"d_{name}", tensors[name].shape)
    for name in ("bias", "sinks") if with_bias else ("sinks",):
        if name in given:
            gradient = framework.empty(given[name], given[name].shape)
            results[f"d_{name}"] = call.set(gradients, f"d_{name}", gradient)
    _run(call, abi.library.tw_attention_backward, call.args, gradients)
    for name in "qkv":
        results[f"d_{name}"] = _unpadded(results[f"d_{name}"], tensors[name].shape[-1])
    return results
