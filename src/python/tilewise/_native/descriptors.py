"""What every call into the library needs: tw_tensor descriptors, a context and a stream."""

import ctypes
import os
import struct
import threading
from typing import Any

from . import abi
from .framework import Description, Framework

DEFAULT_FLAGS = abi.CHECK_LENGTHS if os.environ.get("TILEWISE_CHECK_LENGTHS") == "1" else 0

# Each writes a whole tw_tensor of one rank. Setting its fields through ctypes is ten times slower.
_PACKERS = [
    struct.Struct(f"Piiii{rank}q{8 * (abi.MAX_RANK - rank)}x{rank}q").pack_into
    for rank in range(abi.MAX_RANK + 1)
]


def pack(into: Any, offset: int, name: str, description: Description) -> None:
    """Writes a tw_tensor at a byte offset of a struct. `name` is for the error message."""
    address, (kind, ordinal), dtype, shape, strides = description
    rank = len(shape)
    if rank > abi.MAX_RANK:
        raise ValueError(f"{name} has shape {tuple(shape)}; expected at most four axes")
    _PACKERS[rank](into, offset, address, kind, ordinal, dtype, rank, *shape, *strides)


def describe_cache(framework: Framework, name: str, array: Any) -> Description:
    """Describes a KV cache, which is too large to copy."""
    copies: list[Any] = []
    description = framework.describe(name, array, copies)
    if copies:
        raise ValueError(
            f"{name} is a negated, byte-swapped or misaligned view; expected a cache that can be "
            "used without a copy"
        )
    return description


def context_and_stream(framework: Framework, device: abi.Device) -> tuple[ctypes.c_void_p, int]:
    if device is abi.CPU:
        handles_signals = threading.current_thread() is threading.main_thread()
        return abi.context(device, framework.threads(), handles_signals), 0
    return abi.context(device), framework.stream(device[1])
