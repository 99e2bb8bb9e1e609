"""Turns the layouts and options of an attention call into filled-in structs, with no allocation.

This is the slow half of a call. Its result serves every later call that differs only in addresses.
"""

import ctypes
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import abi
from .descriptors import DEFAULT_FLAGS, context_and_stream, describe_cache, pack
from .framework import Description, Framework, Given
from .options import OPTIONS


class BackwardArgs(abi.Args):
    """Both structs of a backward call, so that they are copied as one."""

    _fields_ = (("gradients", abi.Gradients),)  # type: ignore[assignment]


TENSOR_OFFSETS = abi.tensor_offsets(abi.Args) | {
    name: BackwardArgs.gradients.offset + offset
    for name, offset in abi.tensor_offsets(abi.Gradients).items()
}
# The tensors whose last axis is a head. Only these are subject to a kernel's alignment.
_HEAD_TENSORS = frozenset(("q", "k", "v", "out", "d_out", "d_q", "d_k", "d_v"))

Shape = tuple[int, ...]


class Borrowed(NamedTuple):
    """One of the caller's arrays, which the kernel uses in place."""

    name: str
    word: int
    """Where its address goes, in pointers from the start of the structs."""
    alignment: int
    """In bytes. A later call whose address is no multiple of this must be prepared again."""


class Allocated(NamedTuple):
    """A contiguous array that each call allocates: a result, or a copy of an input."""

    name: str
    word: int
    shape: Shape
    dtype: str
    head_size: int | None
    """The size of the last axis without its padding. None if it has none."""


class Prepared(NamedTuple):
    args: abi.Args
    """Complete but for the addresses. It also keeps the backend's name alive."""
    device: abi.Device
    borrowed: list[Borrowed]
    copies: list[Allocated]
    results: list[Allocated]
    is_reusable: bool
    """False if an array is copied only because of its address."""


def lse_shape(shape: Sequence[int]) -> Shape:
    """The shape of lse for a q or an out of this shape."""
    *batch, rows, heads, _ = shape
    return *batch, heads, rows


def lse_dtype(framework: Framework, q: Any) -> str:
    return "float64" if framework.dtype_name(q.dtype) == "float64" else "float32"


def result_dtype(framework: Framework, q: Any, given: Given) -> str:
    """The type of out, or in the backward pass of d_q, d_k and d_v."""
    if given.get("float32_results"):
        return "float32"
    own = framework.dtype_name(q.dtype)
    return "bfloat16" if own == abi.FLOAT8 else own


def unallocated(device: abi.Device, dtype: int, shape: Sequence[int]) -> Description:
    """A contiguous tensor with a null address, which is enough for planning."""
    return 0, device, dtype, shape, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _heads_second(description: Description) -> Description:
    """From (B, H, S, D) to (B, S, H, D)."""
    *rest, (b, h, s, d), (by_b, by_h, by_s, by_d) = description
    return *rest, (b, s, h, d), (by_b, by_s, by_h, by_d)  # type: ignore[return-value]


def _has_aligned_strides(description: Description, element_bytes: int, alignment: int) -> bool:
    *outer, last = description[4]
    return last == 1 and all(x >= 0 and x * element_bytes % alignment == 0 for x in outer)


def _set_scalars(args: abi.Args, given: Given) -> None:
    args.flags = DEFAULT_FLAGS
    for name, value in given.items():
        if name in TENSOR_OFFSETS or name == "float32_results":
            continue
        option = OPTIONS[name]
        if option.type == "bool":
            args.flags |= option.flag * value
        else:
            args.flags |= option.flag
            setattr(args, name, value.encode() if isinstance(value, str) else value)


def prepare(
    framework: Framework,
    arrays: dict[str, Any],
    given: Given,
    results: dict[str, tuple[Shape, str]],
    heads_first: bool = False,
) -> Prepared:
    """Fills in the structs, and decides which arrays must be copied or padded for the kernel.

    Args:
        arrays: The caller's arrays by their names in C, optional ones included.
        given: The options.
        results: The shape and type of each result. One that is also in `arrays` goes there.
        heads_first: Whether q, k and v are (B, H, S, D).
    """
    args = (BackwardArgs if "d_out" in arrays else abi.Args)(ctypes.sizeof(abi.Args))
    if isinstance(args, BackwardArgs):
        args.gradients.size = ctypes.sizeof(abi.Gradients)
    _set_scalars(args, given)

    def describe_to_library(name: str, description: Description) -> None:
        transposed = heads_first and name in ("q", "k", "v")
        pack(
            args,
            TENSOR_OFFSETS[name],
            name,
            _heads_second(description) if transposed else description,
        )

    caches = ("k", "v") if "page_table" in arrays else ()
    tensors: dict[str, Description] = {}
    unreadable: dict[str, list[Any]] = {name: [] for name in arrays}
    for name, array in arrays.items():
        if name in caches:
            tensors[name] = describe_cache(framework, name, array)
        else:
            tensors[name] = framework.describe(name, array, unreadable[name])
    device = tensors["q"][1]
    for name, (shape, dtype) in results.items():
        if name not in arrays:
            tensors[name] = unallocated(device, abi.DTYPES[dtype], shape)
    for name, description in tensors.items():
        describe_to_library(name, description)

    layout = abi.layout(context_and_stream(framework, device)[0], *structs(args))
    row_alignment, head_size_multiple = layout.row_alignment, layout.head_size_multiple
    head_size = tensors["q"][3][-1]
    if head_size % head_size_multiple and "scale" not in given:
        args.scale = 1 / math.sqrt(head_size)  # The default would count the padding.
        args.flags |= OPTIONS["scale"].flag

    borrowed: list[Borrowed] = []
    allocated: list[Allocated] = []
    is_reusable = True
    for name, description in tensors.items():
        address, home, code, extents, strides = description
        word = TENSOR_OFFSETS[name] // ctypes.sizeof(ctypes.c_void_p)
        alignment = row_alignment if name in _HEAD_TENSORS and name not in caches else 0
        padding = -extents[-1] % head_size_multiple if alignment else 0
        in_place = name in arrays and not unreadable[name] and not padding
        if in_place and alignment:
            in_place = _has_aligned_strides(description, arrays[name].itemsize, alignment)
            # The gradient of a sum is broadcast, which the fastest kernels' TMA loads cannot read.
            in_place &= name != "d_out" or 0 not in strides
            if in_place and address % alignment:
                in_place = is_reusable = False
        if in_place:
            borrowed.append(Borrowed(name, word, alignment or 1))
            continue
        padded = (*extents[:-1], extents[-1] + padding) if padding else tuple(extents)
        describe_to_library(name, unallocated(home, code, padded))
        allocated.append(
            Allocated(name, word, padded, abi.DTYPE_NAMES[code], extents[-1] if padding else None)
        )
    copies = [x for x in allocated if x.name not in results]
    return Prepared(
        args, device, borrowed, copies, [x for x in allocated if x.name in results], is_reusable
    )


def structs(args: abi.Args) -> tuple[Any, ...]:
    """The struct arguments of a pass and of its plan."""
    return (args, args.gradients) if isinstance(args, BackwardArgs) else (args,)


def plan(framework: Framework, prepared: Prepared) -> abi.Plan:
    context, _ = context_and_stream(framework, prepared.device)
    return abi.plan(context, *structs(prepared.args))


def launches(framework: Framework, prepared: Prepared) -> list[abi.Launch]:
    context, _ = context_and_stream(framework, prepared.device)
    return abi.launches(context, *structs(prepared.args))
