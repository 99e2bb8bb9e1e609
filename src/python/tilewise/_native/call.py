"""Runs the forward and backward passes.

Filling in the structs and planning take longer than a small kernel, and a model makes the same call
in every layer. So they are cached by the layouts and options, and a call only patches in addresses.
"""

import array
from collections.abc import Callable, Sequence
from typing import Any

from . import abi
from .descriptors import context_and_stream
from .framework import Framework, Given
from .prepared import (
    ROWS_FIRST,
    TENSOR_OFFSETS,
    Axes,
    BackwardArgs,
    Prepared,
    Result,
    lse_dtype,
    lse_shape,
    plan,
    prepare,
    result_dtype,
)

Arrays = dict[str, Any]

_forward = abi.by_addresses(abi.library.tw_attention_forward)
_backward = abi.by_addresses(abi.library.tw_attention_backward)


class _StaleError(RuntimeError):
    """A prepared call does not suit these arrays, and nothing was launched."""


class _Pass:
    """A prepared call, with all that launching it needs in the form that is quickest to use."""

    def __init__(self, framework: Framework, prepared: Prepared, arrays: Sequence[Any]) -> None:
        self.framework, self.prepared = framework, prepared
        self.locate = framework.locator(arrays)
        self.template = array.array("Q", bytes(prepared.args))
        self.is_backward = isinstance(prepared.args, BackwardArgs)
        self.allocators = [framework.allocator(arrays[0], *x) for x in prepared.results]
        self.workspace_bytes = size = plan(framework, prepared).workspace_bytes
        self.workspace = framework.allocator(arrays[0], (size,), "uint8", (1,)) if size else None


# By the framework, the options and the shapes of q and k. A key's passes differ in their layouts.
_cache: dict[tuple[Any, ...], list[_Pass]] = {}
_CACHE_CAPACITY = 1024
_MOST_LAYOUTS = 8
_GRADIENTS_OFFSET = BackwardArgs.gradients.offset


def _launch(this: _Pass, arrays: list[Any], addresses: list[int]) -> list[Any]:
    """Returns the results that it allocated."""
    framework, address, prepared = this.framework, this.framework.address, this.prepared
    results = []
    for allocate in this.allocators:
        results.append(result := allocate())
        addresses.append(address(result))
    words = this.template[:]
    for index, word, alignment in prepared.borrowed:
        words[word] = first = addresses[index]
        if first % alignment:
            raise _StaleError(f"an array is not aligned to {alignment} bytes")
    stand_ins = _stand_in(this, arrays, words) if prepared.staged else ()
    workspace = this.workspace and this.workspace()
    scratch = None if workspace is None else address(workspace)

    context, stream = context_and_stream(framework, prepared.device)
    args, size = words.buffer_info()[0], this.workspace_bytes
    if this.is_backward:
        status = _backward(context, args, args + _GRADIENTS_OFFSET, scratch, size, stream)
    else:
        status = _forward(context, args, scratch, size, stream)
    if status:
        if status == abi.WORKSPACE_TOO_SMALL:  # The thread count has changed.
            raise _StaleError("the workspace is smaller than planned")
        abi.check(status)

    if stand_ins:
        for staged, stand_in in zip(prepared.staged, stand_ins, strict=True):
            if staged.is_written:
                (arrays + results)[staged.index][...] = stand_in[..., : staged.head_size]
    return results


def _stand_in(this: _Pass, arrays: list[Any], words: Any) -> list[Any]:
    """Allocates the contiguous arrays that the kernel uses in place of others, and fills those
    that it reads."""
    stand_ins = []
    for index, word, shape, dtype, head_size, is_written in this.prepared.staged:
        stand_ins.append(copy := this.framework.empty(arrays[0], shape, dtype))
        words[word] = this.framework.address(copy)
        if is_written:
            continue
        if head_size is None:
            copy[...] = arrays[index]
        else:
            copy[..., :head_size], copy[..., head_size:] = arrays[index], 0
    return stand_ins


def _run(
    framework: Framework,
    names: tuple[str, ...],
    arrays: list[Any],
    given: Given,
    prepare_pass: Callable[[Framework, Arrays, Given, bool, Axes], Prepared],
    with_extra: bool,
    axes: Axes,
) -> list[Any]:
    """`arrays` begin with q and k. The pass allocates lse, or d_bias, only `with_extra`."""
    scalars: tuple[Any, ...] = ()
    for name, value in given.items():
        if name in TENSOR_OFFSETS:
            names += (name,)
            arrays.append(value)
        else:
            scalars += name, value
    try:
        key = framework, names, scalars, with_extra, axes, arrays[0].shape, arrays[1].shape
    except RuntimeError:  # A nested tensor has no shape. Preparing refuses it.
        key = ()  # type: ignore[assignment]
    for known in _cache.get(key, ()):
        if addresses := known.locate(*arrays):
            try:
                return _launch(known, arrays, addresses)
            except _StaleError:
                break
    prepared = prepare_pass(
        framework, dict(zip(names, arrays, strict=True)), given, with_extra, axes
    )
    new = _Pass(framework, prepared, arrays)
    if prepared.is_reusable:
        if len(_cache) >= _CACHE_CAPACITY:
            _cache.clear()
        _cache[key] = [new, *_cache.get(key, ())][:_MOST_LAYOUTS]
    return _launch(new, arrays, [framework.address(x) for x in arrays])


def prepare_forward(
    framework: Framework, arrays: Arrays, given: Given, with_lse: bool, axes: Axes
) -> Prepared:
    q = arrays["q"]
    shape = (*axes.rows_first("q", q.shape)[:-1], arrays["v"].shape[-1])
    results = {"out": axes.result("out", shape, result_dtype(framework, q, given))}
    if with_lse:
        results["lse"] = axes.result("lse", lse_shape(shape), lse_dtype(framework, q))
    return prepare(framework, arrays, given, results, axes)


def forward(
    framework: Framework,
    q: Any,
    k: Any,
    v: Any,
    given: Given,
    with_lse: bool = True,
    axes: Axes = ROWS_FIRST,
    out: Any = None,
) -> tuple[Any, Any]:
    """Returns (out, lse), or (out, None). A given `out` may have any strides."""
    if out is None:
        names, arrays = ("q", "k", "v"), [q, k, v]
    else:
        framework.will_write("out", out)
        names, arrays = ("q", "k", "v", "out"), [q, k, v, out]  # type: ignore[assignment]
    results = _run(framework, names, arrays, given, prepare_forward, with_lse, axes)
    return results[0] if out is None else out, results[-1] if with_lse else None


def _prepare_backward(
    framework: Framework, arrays: Arrays, given: Given, with_bias: bool, axes: Axes
) -> Prepared:
    if "page_table" in given:
        raise abi.Unsupported("A paged cache has no gradients; attention_paged is forward only")
    if "indices" in given:
        raise abi.Unsupported("indices is given, and top-k attention has no gradients")
    if framework.dtype_name(arrays["k"].dtype) == abi.FLOAT8:
        raise abi.Unsupported("k is float8_e4m3fn, for which attention has no gradients")
    results: dict[str, Result] = {}
    for name in ("q", "k", "v", "bias", "sinks") if with_bias else ("q", "k", "v", "sinks"):
        if name in arrays:
            x = arrays[name]
            is_operand = name in ("q", "k", "v")
            dtype = result_dtype(framework, x, given if is_operand else {})
            results[f"d_{name}"] = axes.result(f"d_{name}", axes.rows_first(name, x.shape), dtype)
    return prepare(framework, arrays, given, results, axes)


def backward(
    framework: Framework,
    saved: Sequence[Any],
    d_out: Any,
    d_lse: Any,
    given: Given,
    with_bias: bool,
    axes: Axes = ROWS_FIRST,
) -> list[Any]:
    """From q, k, v, out and lse, returns d_q, d_k, d_v, d_bias and d_sinks. The last two may be
    None, and so may d_lse."""
    if d_out.dtype is not saved[0].dtype:
        d_out = d_out.to(saved[0].dtype)
    names: tuple[str, ...] = "q", "k", "v", "out", "lse", "d_out"
    arrays = [*saved, d_out]
    if d_lse is not None:
        names += ("d_lse",)
        arrays.append(d_lse)
    with_bias = with_bias and "bias" in given
    results = _run(framework, names, arrays, given, _prepare_backward, with_bias, axes)
    if not with_bias:
        results.insert(3, None)
    if "sinks" not in given:
        results.append(None)
    return results
