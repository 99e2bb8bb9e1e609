"""What the package needs from PyTorch and from NumPy. Neither is imported unless the caller has."""

import secrets
import sys
from collections.abc import Sequence
from typing import Any, Protocol

from ._abi import CPU, Device, DeviceType, Unsupported

# Address, device, name of the type, shape, and strides in elements.
Description = tuple[int, Device, str, Sequence[int], Sequence[int]]


class Framework(Protocol):
    kind: str
    array_type: type

    def describe(self, name: str, array: Any) -> Description: ...

    def addressable(self, array: Any) -> Any:
        """The array itself, or a copy if its memory cannot be read as it lies."""

    def dtype_name(self, dtype: Any) -> str: ...

    def empty(self, like: Any, shape: Sequence[int], dtype: str) -> Any: ...

    def convert(self, like: Any, values: Any, dtype: str) -> Any:
        """An array of this type. Numbers and lists go to `like`'s device; arrays stay put."""

    def fresh_seed(self, like: Any) -> Any: ...

    def threads(self) -> int: ...

    def stream(self, device: Device) -> int: ...


class Torch:
    kind = "a PyTorch tensor"

    def __init__(self) -> None:
        import torch

        self._torch = torch
        self.array_type: type = torch.Tensor
        self._gpu = DeviceType.HIP if torch.version.hip else DeviceType.CUDA
        self._devices: dict[Any, Device] = {torch.device("cpu"): CPU}
        self._dtype_names = {
            dtype: str(dtype).removeprefix("torch.")
            for dtype in vars(torch).values()
            if isinstance(dtype, torch.dtype)
        }
        # The public form builds a Stream object, which takes longer than a small kernel does.
        self._current_stream = getattr(
            torch._C,
            "_cuda_getCurrentRawStream",
            lambda index: torch.cuda.current_stream(index).cuda_stream,
        )

    def describe(self, name: str, array: Any) -> Description:
        if array.requires_grad and self._torch.is_grad_enabled():
            raise Unsupported(
                f"{name} requires grad, but no backend has a backward pass; "
                "call under torch.no_grad()"
            )
        if array.layout is not self._torch.strided or array.is_nested:
            raise TypeError(f"{name} is sparse or nested; expected a dense tensor")
        device = self._devices.get(array.device) or self._new_device(name, array.device)
        return array.data_ptr(), device, self._dtype_names[array.dtype], array.shape, array.stride()

    def _new_device(self, name: str, device: Any) -> Device:
        if device.type != "cuda":
            raise Unsupported(f"{name} is on {device}; expected a CPU, CUDA or ROCm tensor")
        return self._devices.setdefault(device, Device(self._gpu, device.index))

    def addressable(self, array: Any) -> Any:
        return array.resolve_neg() if array.is_neg() else array

    def dtype_name(self, dtype: Any) -> str:
        return self._dtype_names.get(dtype, str(dtype))

    def empty(self, like: Any, shape: Sequence[int], dtype: str) -> Any:
        return like.new_empty(shape, dtype=getattr(self._torch, dtype))

    def convert(self, like: Any, values: Any, dtype: str) -> Any:
        target = getattr(self._torch, dtype)
        if isinstance(values, self._torch.Tensor):
            return values.to(target)
        return self._torch.tensor(values, dtype=target, device=like.device)

    def fresh_seed(self, like: Any) -> Any:
        # Drawn on the device, it follows torch.manual_seed and changes with each graph replay.
        return self._torch.randint(2**63 - 1, (), device=like.device)

    def threads(self) -> int:
        return self._torch.get_num_threads()

    def stream(self, device: Device) -> int:
        return 0 if device == CPU else int(self._current_stream(device.ordinal))


class NumPy:
    kind = "a NumPy array"

    def __init__(self) -> None:
        import numpy

        self._numpy = numpy
        self.array_type: type = numpy.ndarray

    def describe(self, name: str, array: Any) -> Description:
        strides = [stride // array.itemsize for stride in array.strides]
        return array.ctypes.data, CPU, array.dtype.name, array.shape, strides

    def addressable(self, array: Any) -> Any:
        if array.dtype.isnative and array.flags.aligned:
            return array
        return array.astype(array.dtype.newbyteorder("="))

    def dtype_name(self, dtype: Any) -> str:
        try:
            return str(self._numpy.dtype(dtype).name)
        except TypeError:
            return str(dtype)

    def empty(self, like: Any, shape: Sequence[int], dtype: str) -> Any:
        return self._numpy.empty(shape, dtype)

    def convert(self, like: Any, values: Any, dtype: str) -> Any:
        return self._numpy.asarray(values, dtype)

    def fresh_seed(self, like: Any) -> Any:
        return secrets.randbits(64)

    def threads(self) -> int:
        return 0

    def stream(self, device: Device) -> int:
        return 0


_by_type: dict[type, Framework] = {}


def framework_of(q: object) -> Framework:
    framework = _by_type.get(type(q))
    if framework is not None:
        return framework
    if "torch" in sys.modules and isinstance(q, sys.modules["torch"].Tensor):
        return _by_type.setdefault(type(q), Torch())
    if "numpy" in sys.modules and isinstance(q, sys.modules["numpy"].ndarray):
        return _by_type.setdefault(type(q), NumPy())
    raise TypeError(f"q is a {type(q).__name__}; expected a PyTorch tensor or a NumPy array")
