"""tilewise.h, through ctypes. tests/python/test_mirror.py holds it to the header."""

import ctypes
import enum
import functools
import itertools
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any, NamedTuple

from . import signals
from .loader import library as library
from .options import OPTIONS


class Unsupported(NotImplementedError):
    """The problem is valid, but no backend takes it. The message gives each backend's reason."""

    __module__ = "tilewise"


OK, INVALID_ARGUMENT, UNSUPPORTED, WORKSPACE_TOO_SMALL, DEVICE_ERROR, OUT_OF_MEMORY = range(6)
INTERRUPTED = 7

CHECK_LENGTHS = OPTIONS["check_lengths"].flag

FLOAT8 = "float8_e4m3fn"
MAX_RANK = 4
MAX_PARTS = 16

# tw_dtype, by the name that PyTorch, NumPy and ml_dtypes agree on.
DTYPES = {
    "float16": 1,
    "bfloat16": 2,
    "float32": 3,
    "float64": 4,
    FLOAT8: 5,
    "int32": 6,
    "int64": 7,
    "bool": 8,
}
DTYPE_NAMES = {code: name for name, code in DTYPES.items()}
ELEMENT_BYTES = dict(zip(DTYPES.values(), (2, 2, 4, 8, 1, 4, 8, 1), strict=True))


class DeviceType(enum.IntEnum):
    CPU = 0
    CUDA = 1
    HIP = 2


class Device(NamedTuple):
    type: DeviceType
    ordinal: int = 0

    def __str__(self) -> str:
        return "cpu" if self.type == DeviceType.CPU else f"{self.type.name.lower()}:{self.ordinal}"


CPU = Device(DeviceType.CPU)


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("dtype", c_int32),
        ("rank", c_int32),
        ("shape", c_int64 * MAX_RANK),
        ("strides", c_int64 * MAX_RANK),
    )


class ContextOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("device", c_int32 * 2),
        ("threads", c_int32),
        ("shared_memory_limit", c_int32),
        ("should_stop", signals.ShouldStop),
        ("should_stop_data", c_void_p),
    )


C_TYPES: dict[str, Any] = {
    "tw_tensor": Tensor,
    "double": c_double,
    "int64_t": c_int64,
    "uint64_t": c_uint64,
    "const char*": c_char_p,
}


def _attention_fields() -> list[tuple[str, Any]]:
    by_offset = sorted(OPTIONS.items(), key=lambda row: row[1].offset)
    lse, backend, *rest = ((name, C_TYPES[x.type]) for name, x in by_offset if x.type != "bool")
    operands = ((name, Tensor) for name in ("q", "k", "v", "out"))
    return [("size", c_size_t), *operands, lse, backend, ("flags", c_uint64), *rest]


class Args(ctypes.Structure):
    """tw_attention_args."""

    _fields_ = _attention_fields()


class Gradients(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        *((name, Tensor) for name in ("d_out", "d_q", "d_k", "d_v", "d_lse", "d_bias", "d_sinks")),
    )


class AppendArgs(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        *((name, Tensor) for name in ("k", "v", "k_cache", "v_cache", "kv_lengths")),
        ("flags", c_uint64),
        *((name, Tensor) for name in ("page_table", "cu_seqlens")),
        ("max_seqlen", c_int64),
        *((name, Tensor) for name in ("k_scale", "v_scale", "slot_mapping")),
    )


class BlockMaskArgs(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("block_mask", Tensor),
        *((name, c_int64) for name in ("queries", "keys")),
        ("flags", c_uint64),
        *((x, Tensor) for x in ("mask", "q_segments", "kv_segments", "starts", "ends", "blocks")),
        *((name, c_int64) for name in ("block_rows", "block_keys", "first_row", "row_count")),
    )


class MergeArgs(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("count", c_int64),
        *((name, POINTER(Tensor)) for name in ("outs", "lses")),
        *((name, Tensor) for name in ("out", "lse")),
    )


class MergeGradients(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("d_out", Tensor),
        *((name, POINTER(Tensor)) for name in ("d_outs", "d_lses")),
        ("d_lse", Tensor),
    )


class Plan(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("workspace_bytes", c_size_t),
        ("backend", c_char_p),
        ("kernel", c_char_p),
        ("launch_count", c_int64),
    )


class Launch(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("name", c_char_p),
        *(
            (x, c_int64)
            for x in ("blocks", "min_queries", "max_queries", "packed_rows", "kv_splits")
        ),
        *((x, c_size_t) for x in ("workspace_offset", "workspace_bytes")),
    )


class Layout(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("head_size_multiple", c_int64), ("row_alignment", c_int64))


def tensor_offsets(owner: type[ctypes.Structure]) -> dict[str, int]:
    names = (field[0] for field in owner._fields_ if field[1] is Tensor)
    return {name: getattr(owner, name).offset for name in names}


def _declare_functions() -> None:
    args, gradients, merge, plan = map(POINTER, (Args, Gradients, MergeArgs, Plan))
    mask, parts = POINTER(BlockMaskArgs), (c_int64, c_int64, POINTER(Tensor))
    workspace_and_stream = c_void_p, c_size_t, c_void_p
    for name, result, *parameters in (
        ("tw_last_error", c_char_p),
        ("tw_version", c_char_p),
        ("tw_backend_name", c_char_p, c_int32),
        ("tw_device_count", c_int32, c_int32),
        ("tw_context_create", c_int32, POINTER(ContextOptions), POINTER(c_void_p)),
        ("tw_context_device_name", c_char_p, c_void_p),
        ("tw_attention_forward_plan", c_int32, c_void_p, args, plan),
        ("tw_attention_forward", c_int32, c_void_p, args, *workspace_and_stream),
        ("tw_attention_backward_plan", c_int32, c_void_p, args, gradients, plan),
        ("tw_attention_backward", c_int32, c_void_p, args, gradients, *workspace_and_stream),
        ("tw_attention_launch", c_int32, c_void_p, args, gradients, c_int64, POINTER(Launch)),
        ("tw_attention_layout", c_int32, c_void_p, args, gradients, POINTER(Layout)),
        ("tw_block_mask_size", c_int32, c_int64, c_int64, c_int64, POINTER(c_int64)),
        ("tw_block_mask_build", c_int32, c_void_p, mask, c_void_p),
        ("tw_block_mask_count", c_int32, c_void_p, mask, *parts, c_void_p),
        ("tw_cache_append", c_int32, c_void_p, POINTER(AppendArgs), c_void_p),
        ("tw_merge", c_int32, c_void_p, merge, c_void_p),
        ("tw_merge_backward", c_int32, c_void_p, merge, POINTER(MergeGradients), c_void_p),
    ):
        function = getattr(library, name)
        function.restype = result
        function.argtypes = parameters


_declare_functions()


def by_addresses(function: Any) -> Any:
    """The function, taking an integer for each pointer to a struct."""
    parameters = (x if x is c_size_t else c_void_p for x in function.argtypes)
    return ctypes.CFUNCTYPE(function.restype, *parameters)((function.__name__, library))


_ERRORS: dict[int, type[Exception]] = {
    INVALID_ARGUMENT: ValueError,
    UNSUPPORTED: Unsupported,
    OUT_OF_MEMORY: MemoryError,
}


def check(status: int) -> None:
    if status == INTERRUPTED:
        raise signals.take_exception()
    if status != OK:
        raise _ERRORS.get(status, RuntimeError)(library.tw_last_error().decode(errors="replace"))


def version() -> str:
    return str(library.tw_version().decode())


def backend_names() -> list[str]:
    names = map(library.tw_backend_name, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def devices() -> list[Device]:
    return [Device(kind, i) for kind in DeviceType for i in range(library.tw_device_count(kind))]


@functools.cache
def context(device: Device, threads: int = 0, interruptible: bool = False) -> c_void_p:
    """Contexts last as long as the process. An interruptible one is for the main thread alone."""
    handle = c_void_p()
    options = ContextOptions(ctypes.sizeof(ContextOptions), device, threads)
    if interruptible:
        options.should_stop = signals.should_stop
    check(library.tw_context_create(options, handle))
    return handle


def plan(handle: c_void_p, args: Args, gradients: Gradients | None = None) -> Plan:
    result = Plan(ctypes.sizeof(Plan))
    if gradients is None:
        check(library.tw_attention_forward_plan(handle, args, result))
    else:
        check(library.tw_attention_backward_plan(handle, args, gradients, result))
    return result


def launches(handle: c_void_p, args: Args, gradients: Gradients | None = None) -> list[Launch]:
    results = [
        Launch(ctypes.sizeof(Launch)) for _ in range(plan(handle, args, gradients).launch_count)
    ]
    for index, result in enumerate(results):
        check(library.tw_attention_launch(handle, args, gradients, index, result))
    return results


def layout(handle: c_void_p, args: Args, gradients: Gradients | None = None) -> Layout:
    result = Layout(ctypes.sizeof(Layout))
    check(library.tw_attention_layout(handle, args, gradients, result))
    return result
