"""Evaluates FlexAttention's masks eagerly, in strips of rows, as sources of a block mask."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from .._frameworks import torch_tensors
from .._native.block_mask import CELL, cells_in
from .._native.framework import Given

MaskMod = Callable[..., Tensor]

# A mask_mod's intermediates take up to eight bytes for each.
_PAIRS_IN_A_STRIP = 1 << 24


class Strips(NamedTuple):
    like: Tensor
    shape: tuple[int, ...]
    strips: Callable[[], Iterator[Given]]


def _evaluate(mask_mod: MaskMod, shape: Sequence[int], device: Any) -> Tensor:
    batch, heads, rows, keys = shape
    pairs = flex.create_mask(
        lambda b, h, i, j: mask_mod(b, h, i, j), batch, heads, rows, keys, device
    )
    if pairs.dtype != torch.bool:
        raise TypeError(f"mask_mod returns {pairs.dtype}; expected torch.bool")
    return pairs


def _distinct_masks(
    mask_mod: MaskMod, shape: Sequence[int], device: Any
) -> tuple[Tensor, int, int]:
    """vmap broadcasts its result along an index that the function never used."""
    sample = _evaluate(mask_mod, [*shape[:2], min(shape[2], 1), min(shape[3], 1)], device)
    batch, heads = (n if sample.stride(axis) else min(n, 1) for axis, n in enumerate(shape[:2]))
    return sample, batch, heads


def rows_in_a_strip(masks: int, columns: int, multiple: int = CELL) -> int:
    return max(_PAIRS_IN_A_STRIP // max(masks * columns, 1) // multiple, 1) * multiple


def strips_of_function(mask_mod: MaskMod, shape: Sequence[int], device: Any) -> Strips:
    like, batch, heads = _distinct_masks(mask_mod, shape, device)
    queries, keys = shape[2:]

    def strip(first: int, rows: int) -> Given:
        pairs = _evaluate(
            lambda b, h, i, j: mask_mod(b, h, i + first, j), (batch, heads, rows, keys), like.device
        )
        return {"mask": pairs, "first_row": first, "row_count": rows}

    def strips() -> Iterator[Given]:
        height = rows_in_a_strip(batch * heads, keys)
        for first in range(0, max(queries, 1), height):
            yield strip(first, min(height, queries - first))

    return Strips(like, (batch, heads, queries, keys), strips)


def _padded_list(counts: Tensor, indices: Tensor, length: int) -> Tensor:
    """The first `length` entries of each list, with -1 past its count."""
    places = torch.arange(min(length, indices.shape[-1]), device=indices.device)
    return indices[..., : len(places)].int().where(places < counts[..., None], -1)


def strips_of_blocks(blocks: Any, batch: int | None = None, heads: int | None = None) -> Strips:
    """`batch` and `heads` are those of a call. As in PyTorch, the mask_mod gets their indices even
    where the lists of blocks are broadcast."""
    if not isinstance(blocks, flex.BlockMask):
        raise TypeError(
            f"block_mask is a {type(blocks).__name__}; expected FlexAttention's BlockMask"
        )
    queries, keys = blocks.seq_lengths
    block_rows, block_keys = (
        min(size, max(cells_in(length), 1) * CELL)
        for size, length in zip(blocks.BLOCK_SIZE, blocks.seq_lengths, strict=True)
    )
    lists = [(blocks.kv_num_blocks, blocks.kv_indices)]
    if blocks.full_kv_num_blocks is not None and blocks.full_kv_indices is not None:
        lists.append((blocks.full_kv_num_blocks, blocks.full_kv_indices))
    lists = [(n[(None,) * (3 - n.ndim)], x[(None,) * (4 - x.ndim)]) for n, x in lists]
    own_batch, own_heads, list_rows, _ = lists[0][1].shape
    device = blocks.kv_indices.device
    shape = batch or own_batch, heads or own_heads, queries, keys
    like, batch, heads = _distinct_masks(blocks.mask_mod, shape, device)
    batch, heads = max(batch, own_batch), max(heads, own_heads)
    if torch_tensors.may_synchronise(like):
        longest = torch.stack([counts.amax((0, 1)) for counts, _ in lists]).tolist()
    else:
        longest = [[indices.shape[-1]] * list_rows for _, indices in lists]

    def strip(first: int, rows: int) -> Given:
        part = slice(first // block_rows, cells_in(first + rows, block_rows))
        padded = [
            _padded_list(counts[:, :, part], indices[:, :, part], max(lengths[part], default=0))
            for (counts, indices), lengths in zip(lists, longest, strict=True)
        ]
        source = {
            "blocks": torch.cat(padded, -1),
            "block_rows": block_rows,
            "block_keys": block_keys,
        }
        if (width := padded[0].shape[-1] * block_keys) != 0:
            within = torch.arange(block_keys, dtype=torch.int32, device=device)
            listed = (padded[0][..., None] * block_keys + within).flatten(-2).clamp(0, keys - 1)

            def in_listed_blocks(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
                key = listed[b % own_batch, h % own_heads, i // block_rows, j]
                return blocks.mask_mod(b, h, i + first, key)

            source["mask"] = _evaluate(in_listed_blocks, (batch, heads, rows, width), device)
        return source | {"first_row": first, "row_count": rows}

    def strips() -> Iterator[Given]:
        step, first = math.lcm(CELL, block_rows), 0
        while first < max(queries, 1):
            # A strip ends before a row with many partial blocks would widen all of it.
            end, widest = first, 1
            while end < max(queries, 1):
                part = slice(end // block_rows, (end + step) // block_rows)
                widest = max([widest, *longest[0][part]])
                if end - first >= rows_in_a_strip(batch * heads, widest * block_keys, step):
                    break
                end += step
            yield strip(first, min(end, queries) - first)
            first = end

    return Strips(like, (batch, heads, queries, keys), strips)
