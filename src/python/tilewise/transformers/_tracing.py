"""What a mask function means, found by calling it with symbolic indices.

Transformers states a mask as a function of (batch, head, query, key). An expression that involves
the query or the key, but not both, is evaluated at once: it has one value for each token. Only a
comparison of the two stays symbolic. Any operation that is not defined here raises, and the caller
then evaluates the function for every pair. So a mask can be slow, but cannot be misread.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class UntraceableError(Exception):
    """The mask function does something that `Conditions` cannot express."""


class Band(NamedTuple):
    """-left <= of_key - of_query <= right. None leaves a side open."""

    of_query: Tensor
    of_key: Tensor
    left: int | None
    right: int | None


class Conditions:
    """A key is visible if all of these hold. Each tensor is (B or 1, Sq or Sk)."""

    device = None  # Transformers moves each operand of `&` to the device of the one before.

    def __init__(
        self,
        bands: tuple[Band, ...] = (),
        equal: tuple[tuple[Tensor, Tensor], ...] = (),
        keys: tuple[Tensor, ...] = (),
    ) -> None:
        self.bands = bands
        self.equal = equal  # The query's label and the key's, such as their document or chunk.
        self.keys = keys  # Which keys any query may see.

    def __and__(self, other: Any) -> Conditions:
        other = _as_conditions(other)
        return Conditions(
            self.bands + other.bands, self.equal + other.equal, self.keys + other.keys
        )

    def __bool__(self) -> bool:
        raise UntraceableError

    def to(self, device: None) -> Conditions:
        return self


def _as_conditions(value: Any) -> Conditions:
    if isinstance(value, Conditions):
        return value
    if isinstance(value, _Term) and value.axis == "key" and value.values.dtype == torch.bool:
        return Conditions(keys=(value.values,))
    raise UntraceableError


def _integer(value: Any) -> int:
    if not isinstance(value, int):
        raise UntraceableError
    return operator.index(value)  # Under torch.compile, this turns a symbol into a constant.


class _Distance:
    """The absolute difference of a query's term and a key's, or that difference before `abs`."""

    def __init__(self, of_query: Tensor, of_key: Tensor, absolute: bool = False) -> None:
        self.of_query, self.of_key, self.absolute = of_query, of_key, absolute

    def __abs__(self) -> _Distance:
        return _Distance(self.of_query, self.of_key, absolute=True)

    def __le__(self, limit: Any) -> Conditions:
        if not self.absolute:
            raise UntraceableError
        return Conditions((Band(self.of_query, self.of_key, _integer(limit), _integer(limit)),))

    def __lt__(self, limit: Any) -> Conditions:
        return self <= _integer(limit) - 1

    def __eq__(self, other: object) -> bool:
        raise UntraceableError

    def __bool__(self) -> bool:
        raise UntraceableError


class _Term:
    """values + shift, a function of the batch index and of `axis`: "query", "key" or None."""

    def __init__(
        self, axis: str | None, values: Tensor, shift: int = 0, is_index: bool = False
    ) -> None:
        self.axis, self.values, self.shift, self.is_index = axis, values, shift, is_index

    def evaluated(self) -> Tensor:
        return self.values + self.shift if self.shift else self.values

    def _apply(self, operation: Callable[[Any, Any], Tensor], other: Any) -> _Term:
        if not isinstance(other, _Term):
            return _Term(self.axis, operation(self.evaluated(), _integer(other)))
        if self._faces(other):
            raise UntraceableError
        return _Term(self.axis or other.axis, operation(self.evaluated(), other.evaluated()))

    def _faces(self, other: Any) -> bool:
        """Whether one is the query's and the other the key's."""
        if not isinstance(other, _Term) or self.axis is None or other.axis is None:
            return False
        return self.axis != other.axis

    def _at_most(self, other: Any, margin: int) -> Conditions:
        """self <= other + margin."""
        if not self._faces(other):
            raise UntraceableError
        limit = other.shift + margin - self.shift
        if self.axis == "key":
            return Conditions((Band(other.values, self.values, None, limit),))
        return Conditions((Band(self.values, other.values, limit, None),))

    def __add__(self, other: Any) -> _Term:
        if isinstance(other, _Term):
            return self._apply(operator.add, other)
        return _Term(self.axis, self.values, self.shift + _integer(other))

    def __sub__(self, other: Any) -> _Term | _Distance:
        if not isinstance(other, _Term):
            return self + -_integer(other)
        if not self._faces(other):
            return self._apply(operator.sub, other)
        query, key = (self, other) if self.axis == "query" else (other, self)
        return _Distance(query.evaluated(), key.evaluated())

    def __floordiv__(self, other: Any) -> _Term:
        return self._apply(operator.floordiv, other)

    def __le__(self, other: Any) -> Conditions:
        return self._at_most(other, 0)

    def __lt__(self, other: Any) -> Conditions:
        return self._at_most(other, -1)

    def __ge__(self, other: Any) -> Conditions:
        if isinstance(other, _Term):
            return other._at_most(self, 0)
        if self.is_index and _integer(other) <= 0:  # How Transformers writes "always".
            return Conditions()
        raise UntraceableError

    def __gt__(self, other: Any) -> Conditions:
        if not isinstance(other, _Term):
            raise UntraceableError
        return other._at_most(self, -1)

    def __eq__(self, other: Any) -> Conditions:  # type: ignore[override]
        if not self._faces(other):
            raise UntraceableError
        query, key = (self, other) if self.axis == "query" else (other, self)
        return Conditions(equal=((query.evaluated(), key.evaluated()),))

    def __bool__(self) -> bool:
        raise UntraceableError

    def new_ones(self, shape: tuple[()], dtype: torch.dtype) -> Conditions:
        return Conditions()

    def new_zeros(self, shape: tuple[()], dtype: torch.dtype) -> Conditions:
        raise UntraceableError  # The start of a union of masks.

    def to(self, device: None) -> _Term:
        if device is not None:
            raise UntraceableError
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> _Term:
        """A lookup in a table of integers or booleans: table[batch] or table[batch, token]."""
        if function.__name__ != "__getitem__":
            raise UntraceableError
        table, index = args
        terms = index if isinstance(index, tuple) else (index,)
        if table.is_floating_point() or table.ndim != len(terms):
            raise UntraceableError
        if not all(isinstance(x, _Term) for x in terms) or any(x.axis for x in terms[:-1]):
            raise UntraceableError
        return _Term(terms[-1].axis, table[tuple(x.evaluated() for x in terms)])


class _Lookups(torch.overrides.TorchFunctionMode):
    """The compiler of PyTorch 2.11 does not look for __torch_function__ inside a tuple of indices,
    but it does consult a mode."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if len(args) == 2 and isinstance(args[1], tuple):  # noqa: SIM102
            if any(isinstance(x, _Term) for x in args[1]):
                return _Term.__torch_function__(function, types, args)
        return function(*args, **(kwargs or {}))


def trace(mask_function: Any, batch_size: int, queries: Tensor, keys: Tensor) -> Conditions | None:
    """`queries` and `keys` are the indices, (1, Sq) and (1, Sk). A band on the indices themselves
    holds these very tensors. None means that the function must be evaluated for every pair."""
    batch = torch.arange(batch_size, device=keys.device)[:, None]
    query, key = _Term("query", queries, is_index=True), _Term("key", keys, is_index=True)
    try:
        with _Lookups():  # Transformers evaluates masks for head 0 alone.
            return _as_conditions(mask_function(_Term(None, batch), 0, query, key))
    except Exception:  # If the function itself is at fault, it raises again when it is evaluated.
        return None


def trace_indices(mask_function: Any) -> Conditions | None:
    """`trace` without tensors. None unless the function is only bands on the indices themselves."""
    nothing: Any = _Untouchable()
    query, key = _Term("query", nothing, is_index=True), _Term("key", nothing, is_index=True)
    try:
        conditions = _as_conditions(mask_function(_Term(None, nothing), 0, query, key))
    except Exception:
        return None
    return None if conditions.equal else conditions


class _Untouchable:
    """Stands for a term's values. It is no number and no index, so any use of it raises."""
