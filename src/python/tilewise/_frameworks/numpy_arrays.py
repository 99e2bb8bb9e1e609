"""NumPy, as a Framework."""

import functools
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._native.abi import CPU, DTYPES
from .._native.framework import Description

kind = "a NumPy array"
array_type = np.ndarray


def runs_directly(*arrays: Any) -> bool:
    return True


def may_synchronise(array: Any) -> bool:
    return True


def autocast(q: Any, k: Any, v: Any, bias: Any, paged: bool = False) -> tuple[Any, Any, Any, Any]:
    return q, k, v, bias


def needs_gradient(array: Any) -> bool:
    return False


def is_symbolic(value: Any) -> bool:
    return False


def describe(name: str, array: Any, copies: list[Any]) -> Description:
    dtype = DTYPES.get(array.dtype.name)
    if dtype is None:
        raise TypeError(f"{name} has type {array.dtype}, which Tilewise does not take")
    if not (array.dtype.isnative and array.flags.aligned):
        copies.append(array := array.astype(array.dtype.newbyteorder("=")))
    strides = [stride // array.itemsize for stride in array.strides]
    return address(array), CPU, dtype, array.shape, strides


def will_write(name: str, array: Any) -> None:
    if not array.flags.writeable:
        raise ValueError(f"{name} is read-only; expected a writeable array")


def locator(arrays: Sequence[Any]) -> Callable[..., list[int] | None]:
    def layouts(arrays: Sequence[Any]) -> object:
        return [(x.shape, x.strides, x.dtype, x.flags.aligned) for x in arrays]

    expected = layouts(arrays)
    return lambda *others: list(map(address, others)) if layouts(others) == expected else None


def address(array: Any) -> int:
    return int(array.ctypes.data)


def dtype_name(dtype: Any) -> str:
    try:
        return str(np.dtype(dtype).name)
    except TypeError:
        return str(dtype)


def empty(like: Any, shape: Sequence[int], dtype: str | None = None) -> Any:
    return np.empty(shape, dtype or like.dtype.newbyteorder("="))


def allocator(
    like: Any, shape: Sequence[int], dtype: str, strides: Sequence[int]
) -> Callable[[], Any]:
    return functools.partial(np.empty, shape, dtype)


def convert(like: Any, values: Any, dtype: str) -> Any:
    return np.asarray(values, dtype)


def clip(array: Any, least: int, most: int) -> Any:
    return array.clip(least, most)


def fresh_seed(like: Any) -> Any:
    return secrets.randbits(64)


def threads() -> int:
    return 0


def stream(ordinal: int) -> int:
    return 0
