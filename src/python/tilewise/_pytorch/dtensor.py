"""DTensors that are replicated, or sharded by batch or head: each rank attends to its own part.

Dropout is left to PyTorch, which makes replicas draw the same bits and shards different ones.
"""

import math
from typing import Any

from torch import Tensor

from . import heads_first


def is_local(query: Any, key: Any, value: Any, mask: Any, enable_gqa: bool) -> bool:
    """Whether the call needs no communication. Every rank gets the same answer, since it depends
    only on global shapes and placements."""
    operands = query, key, value
    tensors = operands if mask is None else (*operands, mask)
    if any(type(x).__name__ != "DTensor" for x in tensors):
        return False
    if any(x.device_mesh != query.device_mesh for x in tensors):
        return False
    return (
        heads_first.needs_no_broadcasting(query.shape, key.shape, value.shape, enable_gqa)
        and query.placements == key.placements == value.placements
        and all(p.is_replicate() or _sharded_axis(p) in (0, 1) for p in query.placements)
        and all(x.shape[axis] % _shards(x, axis) == 0 for x in operands for axis in (0, 1))
        and (mask is None or _mask_is_local(mask, query))
    )


def local_parts(*tensors: Any) -> list[Any]:
    return [x.to_local() if type(x).__name__ == "DTensor" else x for x in tensors]


def sharded_like(query: Any, local: Tensor) -> Tensor:
    result: Tensor = type(query).from_local(local, query.device_mesh, query.placements)
    return result


def _sharded_axis(placement: Any) -> int | None:
    """None for a strided shard too, whose heads are not consecutive."""
    return placement.dim if type(placement).__name__ == "Shard" else None


def _shards(x: Any, axis: int) -> int:
    sizes = zip(x.device_mesh.shape, x.placements, strict=True)
    return math.prod([size for size, placement in sizes if _sharded_axis(placement) == axis])


def _mask_is_local(mask: Any, query: Any) -> bool:
    """Whether each rank holds exactly the part of the mask that its queries need."""
    if mask.requires_grad:  # A replicated bias's gradient would have to be summed over the shards.
        return False
    shape = (1, 1, 1, 1, *mask.shape)[-4:]
    for own, theirs in zip(mask.placements, query.placements, strict=True):
        axis = _sharded_axis(theirs)
        if axis is None or shape[axis] == 1:
            if not own.is_replicate():
                return False
        elif own != theirs or mask.ndim != 4 or shape[axis] != query.shape[axis]:
            return False
    return True
