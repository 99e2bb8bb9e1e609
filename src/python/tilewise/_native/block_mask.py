"""Calls tw_block_mask_build and tw_block_mask_count."""

import ctypes
from collections.abc import Sequence
from typing import Any

from . import abi
from .descriptors import DEFAULT_FLAGS, context_and_stream, pack
from .framework import Framework, Given

CELL = 64
_PATTERN_WORDS = 262
_OFFSETS = abi.tensor_offsets(abi.BlockMaskArgs)


def cells_in(length: int, size: int = CELL) -> int:
    return (length + size - 1) // size


def default_capacity(queries: int, keys: int) -> int:
    return (queries + keys) // 16 + 16


def buffer_shape(shape: Sequence[int], capacity: int | None) -> tuple[int, int, int]:
    """tw_block_mask_size, in a form that takes the symbolic lengths of torch.compile."""
    batch, heads, queries, keys = shape
    down, across = cells_in(queries), cells_in(keys)
    planes = down * cells_in(across, 32) + across * cells_in(down, 32)
    patterns = default_capacity(queries, keys) if capacity is None else capacity
    return (
        batch,
        heads,
        4 + down * across + planes + 4 * (down + across) + patterns * _PATTERN_WORDS,
    )


def _call(framework: Framework, given: Given, copies: list[Any]) -> tuple[Any, Any, int]:
    args = abi.BlockMaskArgs(ctypes.sizeof(abi.BlockMaskArgs))
    for name, value in given.items():
        if name in _OFFSETS:
            pack(args, _OFFSETS[name], name, framework.describe(name, value, copies))
        else:
            setattr(args, name, value)
    device = framework.describe("block_mask", given["block_mask"], copies)[1]
    context, stream = context_and_stream(framework, device)
    return context, args, stream


def build(framework: Framework, given: Given, may_grow: bool = False) -> bool:
    """`given` holds fields of tw_block_mask_args. If the caller `may_grow` the buffer, this waits
    for the device, and returns whether the patterns fit."""
    copies: list[Any] = []
    context, args, stream = _call(framework, given, copies)
    args.flags = abi.CHECK_LENGTHS if may_grow else DEFAULT_FLAGS
    status = abi.library.tw_block_mask_build(context, args, stream)
    if may_grow and status == abi.WORKSPACE_TOO_SMALL:
        return False
    abi.check(status)
    return True


def counts_shape(buffer: Any, queries: int, keys: int, rows: int, columns: int) -> tuple[int, ...]:
    return *buffer.shape[:2], cells_in(queries, rows), cells_in(keys, columns)


def count(
    framework: Framework, buffer: Any, queries: int, keys: int, rows: int, columns: int
) -> Any:
    """The visible pairs in each part of rows x columns."""
    copies: list[Any] = []
    given = {"block_mask": buffer, "queries": queries, "keys": keys}
    context, args, stream = _call(framework, given, copies)
    counts = framework.empty(buffer, counts_shape(buffer, queries, keys, rows, columns), "int64")
    result = abi.Tensor()
    pack(result, 0, "counts", framework.describe("counts", counts, copies))
    abi.check(abi.library.tw_block_mask_count(context, args, rows, columns, result, stream))
    return counts
