"""Reads the description of an array from its DLPack capsule, without taking the capsule over."""

import ctypes
import math
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from . import abi
from .framework import Description

# DLPack's device types, with pinned and managed memory.
DEVICE_TYPES = {
    **dict.fromkeys((1, 3, 11), abi.DeviceType.CPU),
    **dict.fromkeys((2, 13), abi.DeviceType.CUDA),
    10: abi.DeviceType.HIP,
}
_TYPE_NAMES = {0: "int", 2: "float", 4: "bfloat"}
_NARROW_TYPES = {6: "bool", 10: abi.FLOAT8}
_READ_ONLY = 1


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("rank", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("owner", c_void_p * 2),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


_pointer_in = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)


class Export(NamedTuple):
    description: Description
    is_read_only: bool


def export(name: str, array: Any, stream: int | None) -> Export:
    """The array's library orders its pending work before `stream`, which is None on the CPU."""
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # This is how DLPack says to meet a library from before version 1.
        capsule = array.__dlpack__(stream=stream)
    address = _pointer_in(capsule, _name_of(capsule))
    if _name_of(capsule) == b"dltensor":
        tensor, flags = _Tensor.from_address(address), 0
    else:
        versioned = _Versioned.from_address(address)
        tensor, flags = versioned.tensor, versioned.flags

    type_name = _NARROW_TYPES.get(tensor.code, f"{_TYPE_NAMES.get(tensor.code)}{tensor.bits}")
    if type_name not in abi.DTYPES or tensor.lanes != 1:
        raise TypeError(f"{name} has type {array.dtype}, which Tilewise does not take")
    if tensor.device_type not in DEVICE_TYPES:
        raise ValueError(
            f"{name} is on DLPack device type {tensor.device_type}; expected CPU, CUDA or ROCm"
        )
    kind = DEVICE_TYPES[tensor.device_type]
    shape = tuple(tensor.shape[axis] for axis in range(tensor.rank))
    strides = [
        tensor.strides[axis] if tensor.strides else math.prod(shape[axis + 1 :])
        for axis in range(tensor.rank)
    ]
    first = (tensor.data or 0) + tensor.byte_offset
    device = abi.CPU if kind is abi.DeviceType.CPU else abi.Device(kind, tensor.device_id)
    return Export((first, device, abi.DTYPES[type_name], shape, strides), bool(flags & _READ_ONLY))
