"""tilewise.h, through ctypes."""

import ctypes
import enum
import functools
import itertools
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import NamedTuple


class Unsupported(NotImplementedError):
    """The problem is valid, but no backend takes it. The message gives each backend's reason."""

    __module__ = "tilewise"


OK, INVALID_ARGUMENT, UNSUPPORTED, WORKSPACE_TOO_SMALL, DEVICE_ERROR, OUT_OF_MEMORY = range(6)

CAUSAL = 1 << 0
HAS_SCALE = 1 << 1
HAS_WINDOW_LEFT = 1 << 2
HAS_WINDOW_RIGHT = 1 << 3
HAS_Q_OFFSET = 1 << 4
DETERMINISTIC = 1 << 5
BATCH_INVARIANT = 1 << 6
CHECK_LENGTHS = 1 << 7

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
    )


class Args(ctypes.Structure):
    """tw_attention_args."""

    _fields_ = (
        ("size", c_size_t),
        *((name, Tensor) for name in ("q", "k", "v", "out", "lse")),
        ("backend", c_char_p),
        ("flags", c_uint64),
        ("scale", c_double),
        *((name, c_int64) for name in ("window_left", "window_right", "q_offset")),
        *((name, Tensor) for name in ("q_offsets", "q_lengths", "kv_starts", "kv_lengths")),
        ("softcap", c_double),
        *((name, Tensor) for name in ("alibi_slopes", "sinks", "bias", "mask")),
        ("dropout", c_double),
        ("seed", c_uint64),
        *((name, Tensor) for name in ("device_seed", "cu_seqlens_q", "cu_seqlens_k")),
        *((name, c_int64) for name in ("max_seqlen_q", "max_seqlen_k")),
        *((name, Tensor) for name in ("page_table", "q_scale", "k_scale", "v_scale")),
    )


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
        *((name, Tensor) for name in ("k_scale", "v_scale")),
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
    )


def tensor_offsets(owner: type[ctypes.Structure]) -> dict[str, int]:
    names = (field[0] for field in owner._fields_ if field[1] is Tensor)
    return {name: getattr(owner, name).offset for name in names}


def _load() -> ctypes.CDLL:
    path = Path(__file__).parents[1] / "libtilewise.so"
    try:
        loaded = ctypes.CDLL(str(path))
    except OSError as error:
        remedy = ". On Debian or Ubuntu: apt-get install libgomp1" * ("libgomp" in str(error))
        raise ImportError(f"Tilewise cannot load its library: {error}{remedy}") from error
    args, gradients, merge, plan = map(POINTER, (Args, Gradients, MergeArgs, Plan))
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
        ("tw_cache_append", c_int32, c_void_p, POINTER(AppendArgs), c_void_p),
        ("tw_merge", c_int32, c_void_p, merge, c_void_p),
        ("tw_merge_backward", c_int32, c_void_p, merge, POINTER(MergeGradients), c_void_p),
    ):
        function = getattr(loaded, name)
        function.restype = result
        function.argtypes = parameters
    return loaded


library = _load()

_ERRORS: dict[int, type[Exception]] = {
    INVALID_ARGUMENT: ValueError,
    UNSUPPORTED: Unsupported,
    OUT_OF_MEMORY: MemoryError,
}


def check(status: int) -> None:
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
def context(device: Device, threads: int = 0) -> c_void_p:
    """Contexts last as long as the process."""
    handle = c_void_p()
    options = ContextOptions(ctypes.sizeof(ContextOptions), device, threads)
    check(library.tw_context_create(options, handle))
    return handle


def plan(handle: c_void_p, args: Args, gradients: Gradients | None = None) -> Plan:
    result = Plan(ctypes.sizeof(Plan))
    if gradients is None:
        check(library.tw_attention_forward_plan(handle, args, result))
    else:
        check(library.tw_attention_backward_plan(handle, args, gradients, result))
    return result
