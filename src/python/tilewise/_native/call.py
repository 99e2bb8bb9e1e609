"""Runs the forward and backward passes.

Filling in the structs and planning take longer than a small kernel, and a model makes the same call
in every layer. So they are cached by the layouts and options, and a call only patches in addresses.
"""

from collections.abc import Callable
from typing import Any

from . import abi
from .descriptors import context_and_stream
from .framework import Framework, Given
from .prepared import (
    TENSOR_OFFSETS,
    Prepared,
    Shape,
    lse_dtype,
    lse_shape,
    plan,
    prepare,
    result_dtype,
)

Arrays = dict[str, Any]

# By the framework, the options and the shapes of q and k: prepared calls, each with a guard for
# every array and the size of its workspace.
_cache: dict[tuple[Any, ...], list[tuple[list[Callable[[Any], bool]], Prepared, int]]] = {}
_CACHE_CAPACITY = 1024
_MOST_LAYOUTS = 8

_forward = abi.library.tw_attention_forward
_backward = abi.library.tw_attention_backward


class _StaleError(RuntimeError):
    """A prepared call does not suit these arrays, and nothing was launched."""


def _launch(
    framework: Framework, prepared: Prepared, workspace_bytes: int, arrays: Arrays
) -> Arrays:
    """Returns the results that it allocated, by name."""
    template, device, borrowed, copies, allocations, _ = prepared
    address, empty, q = framework.address, framework.empty, arrays["q"]
    args = type(template).from_buffer_copy(template)
    words = memoryview(args).cast("B").cast("P")
    for name, word, alignment in borrowed:
        words[word] = first = address(arrays[name])
        if first % alignment:
            raise _StaleError(f"{name} is not aligned to {alignment} bytes")
    temporaries = []
    for name, word, shape, dtype, head_size in copies:
        temporaries.append(copy := empty(q, shape, dtype))
        if head_size is None:
            copy[...] = arrays[name]
        else:
            copy[..., :head_size], copy[..., head_size:] = arrays[name], 0
        words[word] = address(copy)
    results = {}
    for name, word, shape, dtype, _ in allocations:
        results[name] = result = empty(q, shape, dtype)
        words[word] = address(result)
    workspace = None
    if workspace_bytes:
        temporaries.append(empty(q, (workspace_bytes,), "uint8"))
        workspace = address(temporaries[-1])

    context, stream = context_and_stream(framework, device)
    if type(args) is abi.Args:
        status = _forward(context, args, workspace, workspace_bytes, stream)
    else:
        status = _backward(context, args, args.gradients, workspace, workspace_bytes, stream)
    if status:
        if status == abi.WORKSPACE_TOO_SMALL:  # The thread count has changed.
            raise _StaleError("the workspace is smaller than planned")
        abi.check(status)

    for name, _, _, dtype, head_size in allocations:
        if head_size is not None or name in arrays:
            unpadded = results[name][..., :head_size]
            results[name] = arrays[name] if name in arrays else empty(q, unpadded.shape, dtype)
            results[name][...] = unpadded
    return results


def _run(
    framework: Framework,
    arrays: Arrays,
    given: Given,
    prepare_pass: Callable[..., Prepared],
    *variant: Any,
) -> Arrays:
    scalars: tuple[Any, ...] = variant
    for name, value in given.items():
        if name in TENSOR_OFFSETS:
            arrays[name] = value
        else:
            scalars += name, value
    shapes = framework.shape(arrays["q"]), framework.shape(arrays["k"])
    key = (framework.kind, *scalars, *arrays, *shapes)
    for guards, prepared, workspace_bytes in _cache.get(key, ()):
        for guard, array in zip(guards, arrays.values()):  # noqa: B905  The key has their names.
            if not guard(array):
                break
        else:
            try:
                return _launch(framework, prepared, workspace_bytes, arrays)
            except _StaleError:
                break
    prepared = prepare_pass(framework, arrays, given, *variant)
    workspace_bytes = plan(framework, prepared).workspace_bytes
    if prepared.is_reusable:
        if len(_cache) >= _CACHE_CAPACITY:
            _cache.clear()
        entry = [framework.guard(x) for x in arrays.values()], prepared, workspace_bytes
        _cache[key] = [entry, *_cache.get(key, ())][:_MOST_LAYOUTS]
    return _launch(framework, prepared, workspace_bytes, arrays)


def _rows_first(shape: Shape, heads_first: bool) -> Shape:
    return (shape[0], shape[2], shape[1], shape[3]) if heads_first else shape


def prepare_forward(
    framework: Framework, arrays: Arrays, given: Given, with_lse: bool, heads_first: bool
) -> Prepared:
    q = arrays["q"]
    shape = (*_rows_first(q.shape, heads_first)[:-1], arrays["v"].shape[-1])
    results = {"out": (shape, result_dtype(framework, q, given))}
    if with_lse:
        results["lse"] = lse_shape(shape), lse_dtype(framework, q)
    return prepare(framework, arrays, given, results, heads_first)


def forward(
    framework: Framework,
    q: Any,
    k: Any,
    v: Any,
    given: Given,
    with_lse: bool = True,
    heads_first: bool = False,
    out: Any = None,
) -> tuple[Any, Any]:
    """Returns (out, lse), or (out, None).

    With `heads_first`, q, k and v are (B, H, S, D), which spares the caller three views. `out` is
    (B, S, H, Dv) either way, and may have any strides.
    """
    arrays = {"q": q, "k": k, "v": v}
    if out is not None:
        framework.will_write("out", out)
        arrays["out"] = out
    results = _run(framework, arrays, given, prepare_forward, with_lse, heads_first)
    return results.get("out", out), results.get("lse")


def _prepare_backward(
    framework: Framework, arrays: Arrays, given: Given, with_bias: bool, heads_first: bool
) -> Prepared:
    if "page_table" in given:
        raise abi.Unsupported("A paged cache has no gradients; attention_paged is forward only")
    if "indices" in given:
        raise abi.Unsupported("indices is given, and top-k attention has no gradients")
    if framework.dtype_name(arrays["k"].dtype) == abi.FLOAT8:
        raise abi.Unsupported("k is float8_e4m3fn, for which attention has no gradients")
    dtype = result_dtype(framework, arrays["q"], given)
    results = {f"d_{x}": (_rows_first(arrays[x].shape, heads_first), dtype) for x in "qkv"}
    for name in ("bias", "sinks") if with_bias else ("sinks",):
        if name in arrays:
            results[f"d_{name}"] = arrays[name].shape, framework.dtype_name(arrays[name].dtype)
    return prepare(framework, arrays, given, results, heads_first)


def backward(
    framework: Framework, arrays: Arrays, given: Given, with_bias: bool, heads_first: bool = False
) -> Arrays:
    """From q, k, v, out, lse, d_out and d_lse (or None), the gradients by their names in C.

    `heads_first` is as for `forward`: it is true of q, k and v alone.
    """
    if arrays["d_lse"] is None:
        del arrays["d_lse"]
    if arrays["d_out"].dtype is not arrays["q"].dtype:
        arrays["d_out"] = arrays["d_out"].to(arrays["q"].dtype)
    return _run(framework, arrays, given, _prepare_backward, with_bias, heads_first)
