"""Any set of visible pairs, in the form that lets kernels skip the tiles that it hides."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ._frameworks import framework_of
from ._keywords import BuiltMask, array, integer, integers
from ._native import block_mask as native
from ._native.framework import Framework, Given

_SHADES = " ░▒▓█"


class BlockMask(BuiltMask):
    """For `attention(block_mask=)`. Build it once, and share it among layers and both passes.

    It lives on the device of its source. Its batch and head axes broadcast. It keeps one pattern
    for each distinct block of 64 x 64 pairs that is partly visible.

    Every constructor takes a `capacity`, in patterns for each sequence and head. By default it
    grows until they fit, for which building waits for the device. With a number, in a CUDA graph or
    under torch.compile, building only enqueues, and a row whose pattern did not fit gives NaN.
    """

    __module__ = "tilewise"

    @classmethod
    def from_mask(cls, mask: Any, *, capacity: int | None = None) -> BlockMask:
        """From booleans of (Sq, Sk), (H, Sq, Sk) or (B, H, Sq, Sk). True keeps the key."""
        framework = framework_of("mask", mask)
        shape = _padded("mask", mask, 2, 4, "(..., Sq, Sk)")
        return _build(framework, shape, {"mask": mask}, capacity)

    @classmethod
    def from_segments(
        cls, q_segments: Any, kv_segments: Any = None, *, capacity: int | None = None
    ) -> BlockMask:
        """A query sees the keys that have its id, such as those of its document.

        Args:
            q_segments: Integers of (Sq,) or (B, Sq). A negative id matches nothing.
            kv_segments: (Sk,) or (B, Sk). By default, the same.
        """
        framework = framework_of("q_segments", q_segments)
        q_ids = integers(framework, q_segments, "q_segments", q_segments)
        kv_ids = q_ids
        if kv_segments is not None:
            kv_ids = integers(framework, q_ids, "kv_segments", kv_segments)
        batch, queries = _padded("q_segments", q_ids, 1, 2, "(Sq,) or (B, Sq)")
        kv_batch, keys = _padded("kv_segments", kv_ids, 1, 2, "(Sk,) or (B, Sk)")
        shape = kv_batch if batch == 1 else batch, 1, queries, keys
        return _build(framework, shape, {"q_segments": q_ids, "kv_segments": kv_ids}, capacity)

    @classmethod
    def from_intervals(
        cls, starts: Any, ends: Any, keys: int, *, capacity: int | None = None
    ) -> BlockMask:
        """A query sees n intervals of the keys, each without its end. They may be empty or overlap.

        Args:
            starts: Integers of (Sq, n), (H, Sq, n) or (B, H, Sq, n).
            ends: Likewise. The two broadcast against each other.
            keys: Sk.
        """
        framework = framework_of("starts", starts)
        source = {
            "starts": integers(framework, starts, "starts", starts),
            "ends": integers(framework, starts, "ends", ends),
        }
        first, second = (_padded(name, x, 2, 4, "(..., Sq, n)") for name, x in source.items())
        leading = [second[axis] if first[axis] == 1 else first[axis] for axis in range(3)]
        return _build(framework, (*leading, integer(framework, "keys", keys)), source, capacity)

    @classmethod
    def from_blocks(
        cls,
        blocks: Any,
        queries: int,
        keys: int,
        *,
        block_size: int | tuple[int, int] = 128,
        capacity: int | None = None,
    ) -> BlockMask:
        """Each block of queries sees the whole blocks of keys that it lists.

        Args:
            blocks: Integers of (..., ceil(Sq / block rows), n), with -1 for none. Any leading axes
                are (H,) or (B, H).
            queries: Sq.
            keys: Sk.
            block_size: One size, or (rows, keys).
        """
        framework = framework_of("blocks", blocks)
        blocks = integers(framework, blocks, "blocks", blocks)
        sizes = block_size if isinstance(block_size, (tuple, list)) else (block_size, block_size)
        rows, columns = (integer(framework, "block_size", x) for x in sizes)
        batch, heads, _, _ = _padded("blocks", blocks, 2, 4, "(..., blocks of queries, n)")
        extents = integer(framework, "queries", queries), integer(framework, "keys", keys)
        source = {"blocks": blocks, "block_rows": rows, "block_keys": columns}
        return _build(framework, (batch, heads, *extents), source, capacity)

    @classmethod
    def from_mask_mod(
        cls,
        mask_mod: Callable[..., Any],
        batch: int | None,
        heads: int | None,
        queries: int,
        keys: int,
        device: Any = None,
        *,
        capacity: int | None = None,
    ) -> BlockMask:
        """From FlexAttention's mask_mod(b, h, q_idx, kv_idx), with create_block_mask's arguments.

        It is evaluated now, for every pair, a strip of rows at a time.
        """
        from ._pytorch import mask_mods

        shape = 1 if batch is None else batch, 1 if heads is None else heads, queries, keys
        return from_strips(*mask_mods.strips_of_function(mask_mod, shape, device), capacity)

    @classmethod
    def from_flex(cls, block_mask: Any, *, capacity: int | None = None) -> BlockMask:
        """From FlexAttention's BlockMask. Its mask_mod is evaluated now, in its partial blocks."""
        from ._pytorch import mask_mods

        return from_strips(*mask_mods.strips_of_blocks(block_mask), capacity)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """(B or 1, H or 1, Sq, Sk)."""
        return self.buffer.shape[0], self.buffer.shape[1], self.queries, self.keys

    @property
    def density(self) -> float:
        """The share of all pairs that is visible."""
        return float(self._counts(256, 1024).sum()) / max(math.prod(self.shape), 1)

    def to(self, device: Any) -> BlockMask:
        """The same mask on another of PyTorch's devices."""
        return BlockMask(self.buffer.to(device), self.queries, self.keys)

    def dense(self) -> Any:
        """Booleans of `shape`. Making them takes eight bytes for each."""
        return self._counts(1, 1) > 0

    def picture(self, size: int = 256) -> Any:
        """The visible share of each square part, as (B or 1, H or 1, rows, columns) with neither
        side over `size`. An image viewer takes one of those as it is."""
        side = max(native.cells_in(max(self.queries, self.keys), size), 1)
        counts = self._counts(side, side)
        framework = framework_of("buffer", self.buffer)
        heights, widths = (
            framework.convert(counts, [min(side, n - i) for i in range(0, n, side)], "float32")
            for n in (self.queries, self.keys)
        )
        return counts / (heights[:, None] * widths)

    def draw(self, size: int = 24, batch: int = 0, head: int = 0) -> str:
        """One sequence and head as text: a line for each row of parts, shaded by `picture`."""
        darkest = len(_SHADES) - 1
        return "\n".join(
            "".join(2 * _SHADES[math.ceil(x * (darkest - 1)) + (x == 1)] for x in row)
            for row in self.picture(size)[batch, head].tolist()
        )

    def __repr__(self) -> str:
        try:
            contents = f"density={self.density:.2%}"
        except RuntimeError as error:
            contents = str(error)
        return f"BlockMask(shape={self.shape}, {contents})"

    def _counts(self, rows: int, columns: int) -> Any:
        framework = framework_of("buffer", self.buffer)
        arguments = self.buffer, self.queries, self.keys, rows, columns
        if not framework.runs_directly(self.buffer):
            from . import ops

            return ops.count_block_mask(*arguments)
        counts = native.count(framework, *arguments)
        if framework.may_synchronise(counts) and (counts < 0).any():
            raise RuntimeError("its patterns did not fit; build it with a larger capacity")
        return counts


def _padded(name: str, x: Any, least: int, most: int, axes: str) -> tuple[int, ...]:
    if not least <= x.ndim <= most:
        raise ValueError(f"{name} has shape {tuple(x.shape)}; expected {axes}")
    return *[1] * (most - x.ndim), *x.shape


def _read_capacity(framework: Framework, capacity: Any) -> int | None:
    if capacity is not None and integer(framework, "capacity", capacity, "int32") < 0:
        raise ValueError(f"capacity is {capacity}; expected 0 or more")
    return capacity  # type: ignore[no-any-return]


def _build(framework: Framework, shape: Sequence[int], source: Given, capacity: Any) -> BlockMask:
    first = next(iter(source))
    tensors = [array(framework, n, x, first) for n, x in source.items() if hasattr(x, "shape")]
    if framework.runs_directly(*tensors) or framework.may_synchronise(tensors[0]):
        return from_strips(tensors[0], shape, lambda: [source], capacity)
    from . import ops

    buffer = ops.build_block_mask(shape, _read_capacity(framework, capacity), source)
    return BlockMask(buffer, shape[2], shape[3])


def from_strips(
    like: Any, shape: Sequence[int], strips: Callable[[], Iterable[Given]], capacity: Any = None
) -> BlockMask:
    """Each strip holds fields of tw_block_mask_args. The mask goes to the device of `like`."""
    framework = framework_of("like", like)
    if min(shape) < 0:
        raise ValueError(f"The mask's shape is {tuple(shape)}; expected no negative extent")
    capacity = _read_capacity(framework, capacity)
    may_grow = capacity is None and framework.may_synchronise(like)
    _, _, queries, keys = shape
    while True:
        buffer = framework.empty(like, native.buffer_shape(shape, capacity), "int32")
        target = {"block_mask": buffer, "queries": queries, "keys": keys}
        if all(native.build(framework, target | strip, may_grow) for strip in strips()):
            return BlockMask(buffer, queries, keys)
        cells = native.cells_in(queries) * native.cells_in(keys)
        capacity = min(8 * (capacity or native.default_capacity(queries, keys)), cells)
