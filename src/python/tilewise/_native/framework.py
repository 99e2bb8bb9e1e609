"""What the package needs from an array library."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from .abi import Device

# The arguments that differ from their defaults, by their names in tw_attention_args.
Given = dict[str, Any]

# Address, device, tw_dtype, shape, and strides in elements.
Description = tuple[int, Device, int, Sequence[int], Sequence[int]]


class Framework(Protocol):
    """One for each module in _frameworks. Element types are named as in abi.DTYPES."""

    @property
    def kind(self) -> str: ...

    @property
    def array_type(self) -> type: ...

    def runs_directly(self, *arrays: Any) -> bool:
        """False if the framework has to record, trace or transform the call. Skips any None."""

    def may_synchronise(self, array: Any) -> bool:
        """False while a graph is traced, or captured on the array's device."""

    def autocast(
        self, q: Any, k: Any, v: Any, bias: Any, paged: bool = False
    ) -> tuple[Any, Any, Any, Any]: ...

    def needs_gradient(self, array: Any) -> bool: ...

    def is_symbolic(self, value: Any) -> bool:
        """Whether it stands for an integer that is not known yet."""

    def describe(self, name: str, array: Any, copies: list[Any]) -> Description:
        """Describes the array, or a copy, put in `copies`, if the library cannot read it."""

    def will_write(self, name: str, array: Any) -> None:
        """Announces a change to one of the caller's arrays, or refuses it."""

    def locator(self, arrays: Sequence[Any]) -> Callable[..., list[int] | None]:
        """A function of as many arrays. It returns their addresses if they have the descriptions of
        these in all else, and otherwise None."""

    @property
    def address(self) -> Callable[[Any], int]: ...

    def dtype_name(self, dtype: Any) -> str: ...

    def empty(self, like: Any, shape: Sequence[int], dtype: str | None = None) -> Any:
        """A contiguous array, by default of `like`'s type."""

    def allocator(
        self, like: Any, shape: Sequence[int], dtype: str, strides: Sequence[int]
    ) -> Callable[[], Any]:
        """A quicker `empty`, to be called many times. It does not keep `like` alive. Only PyTorch
        is asked for strides that are not contiguous."""

    def convert(self, like: Any, values: Any, dtype: str) -> Any:
        """An array of this type. Numbers and lists go to `like`'s device; arrays do not move."""

    def clip(self, array: Any, least: int, most: int) -> Any: ...

    def fresh_seed(self, like: Any) -> Any: ...

    def threads(self) -> int: ...

    def stream(self, ordinal: int) -> int: ...
