"""Any other library whose arrays have `__dlpack__`, such as CuPy, as a Framework.

Results and workspaces come from that library's own `empty`, and so from its memory pool.
"""

import functools
import secrets
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from .._native import dlpack
from .._native.framework import Description

_CUDA, _HIP = 1, 2
_DEFAULT_STREAMS = {_CUDA: 1, _HIP: 0}  # As DLPack numbers them, and as each runtime accepts them.


class DLPackArrays:
    def __init__(self, array_type: type, stream: int | None) -> None:
        self.array_type = array_type
        self.kind = f"an array of {array_type.__module__.partition('.')[0]}"
        self._stream = stream

    def runs_directly(self, *arrays: Any) -> bool:
        return True

    def may_synchronise(self, array: Any) -> bool:
        return self._stream is None  # There is no common way to ask whether a graph is captured.

    def autocast(
        self, q: Any, k: Any, v: Any, bias: Any, paged: bool = False
    ) -> tuple[Any, Any, Any, Any]:
        return q, k, v, bias

    def needs_gradient(self, array: Any) -> bool:
        return False

    def is_symbolic(self, value: Any) -> bool:
        return False

    def describe(self, name: str, array: Any, copies: list[Any]) -> Description:
        return self._export(name, array).description

    def will_write(self, name: str, array: Any) -> None:
        if self._export(name, array).is_read_only:
            raise ValueError(f"{name} is read-only; expected a writeable array")

    def shape(self, array: Any) -> Hashable:
        return tuple(array.shape)

    def guard(self, array: Any) -> Callable[[Any], bool]:
        def layout(x: Any) -> object:
            return self.describe("an array", x, [])[1:]

        expected = layout(array)
        return lambda other: layout(other) == expected

    def address(self, array: Any) -> int:
        return self.describe("an array", array, [])[0]

    def dtype_name(self, dtype: Any) -> str:
        return str(getattr(dtype, "__name__", dtype)).rpartition(".")[2]

    def empty(self, like: Any, shape: Sequence[int], dtype: str | None = None) -> Any:
        library, home = _library_of(like)
        return library.empty(
            tuple(shape), dtype=getattr(library, dtype) if dtype else like.dtype, **home
        )

    def convert(self, like: Any, values: Any, dtype: str) -> Any:
        library, home = _library_of(like)
        if isinstance(values, self.array_type):
            home = {}
        return library.asarray(values, dtype=getattr(library, dtype), **home)

    def clip(self, array: Any, least: int, most: int) -> Any:
        return _library_of(array)[0].clip(array, least, most)

    def fresh_seed(self, like: Any) -> Any:
        return secrets.randbits(64)

    def threads(self) -> int:
        return 0

    def stream(self, ordinal: int) -> int:
        return self._stream or 0

    def _export(self, name: str, array: Any) -> dlpack.Export:
        return dlpack.export(name, array, self._stream if _device_type(array) else None)


def _device_type(array: Any) -> int:
    return dlpack.DEVICE_TYPES.get(array.__dlpack_device__()[0], 0)


def _library_of(array: Any) -> tuple[Any, dict[str, Any]]:
    """Its functions, and the keywords that put a new array beside this one. A library outside the
    array API standard uses its current device."""
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__(), {"device": array.device}
    return sys.modules[type(array).__module__.partition(".")[0]], {}


_framework = functools.lru_cache(maxsize=256)(DLPackArrays)


def framework_for(array: Any) -> DLPackArrays:
    """It works on the stream that the array's library names in `__cuda_array_interface__`, which is
    its current one, or else on the device's default stream."""
    named = getattr(array, "__cuda_array_interface__", {}).get("stream")
    array_type: type = type(array)
    return _framework(array_type, named or _DEFAULT_STREAMS.get(_device_type(array)))
