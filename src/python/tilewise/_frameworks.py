"""What the package needs from PyTorch and from NumPy. Neither is imported unless the caller has."""

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

from ._abi import Device

# Address, device, tw_dtype, shape, and strides in elements.
Description = tuple[int, Device, int, Sequence[int], Sequence[int]]


class Framework(Protocol):
    """The modules _torch and _numpy. Types go by the names in _abi.DTYPES."""

    @property
    def kind(self) -> str: ...

    @property
    def array_type(self) -> type: ...

    def runs_directly(self, *arrays: Any) -> bool:
        """False if the framework has to see the call, as an operator. Skips any None."""

    def autocast(
        self, q: Any, k: Any, v: Any, bias: Any, paged: bool = False
    ) -> tuple[Any, Any, Any, Any]: ...

    def needs_gradient(self, array: Any) -> bool: ...

    def is_symbolic(self, value: Any) -> bool:
        """Whether it stands for an integer that is not known yet."""

    def describe(self, name: str, array: Any, copies: list[Any]) -> Description:
        """Describes the array, or a copy, put in `copies`, if it cannot be read as it lies."""

    def will_write(self, name: str, array: Any) -> None:
        """Announces a change to one of the caller's arrays, or refuses it."""

    def layout(self, array: Any) -> Hashable:
        """All that `describe` depends on, but for the address. Quicker, and never raises."""

    @property
    def address(self) -> Callable[[Any], int]: ...

    def dtype_name(self, dtype: Any) -> str: ...

    def empty(self, like: Any, shape: Sequence[int], dtype: str | None = None) -> Any:
        """A contiguous array, by default of `like`'s type."""

    def convert(self, like: Any, values: Any, dtype: str) -> Any:
        """An array of this type. Numbers and lists go to `like`'s device; arrays stay put."""

    def fresh_seed(self, like: Any) -> Any: ...

    def threads(self) -> int: ...

    def stream(self, ordinal: int) -> int: ...


def framework_of(name: str, array: object) -> Framework:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        import tilewise._torch

        return tilewise._torch
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(array, numpy.ndarray):
        import tilewise._numpy

        return tilewise._numpy
    raise TypeError(
        f"{name} is a {type(array).__name__}; expected a PyTorch tensor or a NumPy array"
    )
