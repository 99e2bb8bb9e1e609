"""Any other library whose arrays have `__dlpack__`, such as CuPy, as a Framework.

Results and workspaces come from that library's own `empty`, and so from its memory pool.
"""

import functools
import secrets
import sys
from collections.abc import Callable, Sequence
from typing import Any

from .._native import dlpack
from .._native.abi import DeviceType
from .._native.framework import Description

# As DLPack numbers them, and as each runtime accepts them.
_DEFAULT_STREAMS = {DeviceType.CUDA: 1, DeviceType.HIP: 0}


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

    def locator(self, arrays: Sequence[Any]) -> Callable[..., list[int] | None]:
        expected = [self.describe("an array", x, [])[1:] for x in arrays]

        def locate(*others: Any) -> list[int] | None:
            try:
                found = [self.describe("an array", x, []) for x in others]
            except (TypeError, ValueError):  # Preparing the call will name the array.
                return None
            return [x[0] for x in found] if [x[1:] for x in found] == expected else None

        return locate

    def address(self, array: Any) -> int:
        return self.describe("an array", array, [])[0]

    def dtype_name(self, dtype: Any) -> str:
        return str(getattr(dtype, "__name__", dtype)).rpartition(".")[2]

    def empty(self, like: Any, shape: Sequence[int], dtype: str | None = None) -> Any:
        return self.allocator(like, shape, dtype or self.dtype_name(like.dtype), ())()

    def allocator(
        self, like: Any, shape: Sequence[int], dtype: str, strides: Sequence[int]
    ) -> Callable[[], Any]:
        library, home = _library_of(like)
        # The library may have no name for a type that it holds, as CuPy has none for bfloat16.
        element = like.dtype if dtype == self.dtype_name(like.dtype) else getattr(library, dtype)
        return functools.partial(library.empty, tuple(shape), dtype=element, **home)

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
        on_cpu = _device_type(array) is DeviceType.CPU
        return dlpack.export(name, array, None if on_cpu else self._stream)


def _device_type(array: Any) -> DeviceType:
    return dlpack.DEVICE_TYPES.get(array.__dlpack_device__()[0], DeviceType.CPU)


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
