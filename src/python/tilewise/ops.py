"""Registers the PyTorch operators torch.ops.tilewise.*, with fake kernels and autograd.

Tilewise imports this when it first needs it. Import it yourself to load an exported program.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._frameworks import torch_tensors
from ._native import append as native_append
from ._native import call
from ._native import merge as native_merge
from ._native.abi import Unsupported
from ._native.framework import Given

__all__: list[str] = []

# The options, as tw_attention_args has them. Saved programs pass them by position, so new ones go
# at the end. float32_results widens out; in the backward pass it widens d_q, d_k and d_v.
_OPTIONS = {
    "bias": "Tensor",
    "sinks": "Tensor",
    "causal": "bool",
    "scale": "float",
    "window_left": "SymInt",
    "window_right": "SymInt",
    "q_offset": "SymInt",
    "q_offsets": "Tensor",
    "q_lengths": "Tensor",
    "kv_starts": "Tensor",
    "kv_lengths": "Tensor",
    "cu_seqlens_q": "Tensor",
    "cu_seqlens_k": "Tensor",
    "max_seqlen_q": "SymInt",
    "max_seqlen_k": "SymInt",
    "softcap": "float",
    "alibi_slopes": "Tensor",
    "mask": "Tensor",
    "dropout": "float",
    "seed": "SymInt",
    "device_seed": "Tensor",
    "float32_results": "bool",
    "deterministic": "bool",
    "batch_invariant": "bool",
    "backend": "str",
    "page_table": "Tensor",
    "q_scale": "Tensor",
    "k_scale": "Tensor",
    "v_scale": "Tensor",
    "check_lengths": "bool",
}
_OPTIONS_SCHEMA = ", ".join(f"{kind}? {name}=None" for name, kind in _OPTIONS.items())
_GRADIENTS = "d_q", "d_k", "d_v", "d_bias", "d_sinks"
_library = torch.library.Library("tilewise", "DEF")  # type: ignore[no-untyped-call]


def _no_second_derivative(ctx: Any, *gradients: Tensor) -> None:
    raise Unsupported("Tilewise has no second derivatives")


def _define(
    schema: str, kernel: Any, fake: Any, save: Any = None, backward: Any = _no_second_derivative
) -> None:
    name = f"tilewise::{schema.partition('(')[0]}"
    _library.define(schema, tags=torch.Tag.pt2_compliant_tag)  # type: ignore[no-untyped-call]
    _library.impl(name, kernel, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(name, fake, lib=_library)
    if backward is not None:
        torch.library.register_autograd(name, backward, setup_context=save, lib=_library)


def _refuse_tangents(*tensors: Any) -> None:
    """PyTorch would drop them without a word."""
    unpack: Any = forward_ad.unpack_dual
    if forward_ad._current_level >= 0 and any(
        x is not None and unpack(x).tangent is not None for x in tensors
    ):
        raise Unsupported("Tilewise has no forward-mode derivatives")


def _refuse_meta(written: Tensor, arguments: Given) -> None:
    """One meta tensor sends a call to its fake kernel, which would leave real results unwritten."""
    for name, x in arguments.items():
        if isinstance(x, Tensor) and x.is_meta and not written.is_meta:
            torch_tensors.device_of(name, x.device)


def _given(options: Sequence[Any], names: Iterable[str] = _OPTIONS) -> Given:
    return {name: x for name, x in zip(names, options, strict=False) if x is not None}


def _result_dtype(q: Tensor, given: Given) -> torch.dtype:
    if given.get("float32_results"):
        return torch.float32
    return torch.bfloat16 if q.dtype == torch.float8_e4m3fn else q.dtype


def attention(q: Tensor, k: Tensor, v: Tensor, given: Given) -> Any:
    _refuse_tangents(q, k, v, given.get("bias"), given.get("sinks"))
    return torch.ops.tilewise.attention.default(q, k, v, **given)


def _attention(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    return call.forward(torch_tensors, q, k, v, _given(options))


def _fake_attention(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    given = _given(options)
    _refuse_meta(q, {"k": k, "v": v, **given})
    out = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=_result_dtype(q, given))
    return out, torch_tensors.empty(q, call.lse_shape(q.shape), call.lse_dtype(torch_tensors, q))


def _save_attention(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    given = _given(inputs[3:])
    given.pop("float32_results", None)
    ctx.tensor_names = [name for name in given if _OPTIONS[name] == "Tensor"]
    ctx.save_for_backward(*inputs[:3], *output, *(given.pop(name) for name in ctx.tensor_names))
    ctx.scalars = given
    ctx.set_materialize_grads(False)


def _differentiate_attention(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> Any:
    q, k, v, out, lse, *tensors = ctx.saved_tensors
    needed = ctx.needs_input_grad
    given = dict(zip(ctx.tensor_names, tensors, strict=True), **ctx.scalars)
    if torch.are_deterministic_algorithms_enabled():
        given["deterministic"] = True
    if d_out is None:
        d_out = q.new_zeros(out.shape)
    gradients = torch.ops.tilewise.attention_backward.default(
        d_out, d_lse, q, k, v, out, lse, "bias" in given and needed[3], **given
    )
    return tuple(gradients[i] if i < 5 and wanted else None for i, wanted in enumerate(needed))


def _attention_backward(*arguments: Any) -> tuple[Tensor, ...]:
    tensors = dict(zip(("d_out", "d_lse", "q", "k", "v", "out", "lse"), arguments, strict=False))
    results = call.backward(torch_tensors, tensors, _given(arguments[8:]), with_bias=arguments[7])
    return tuple(results[n] if n in results else tensors["q"].new_empty(0) for n in _GRADIENTS)


def _fake_attention_backward(*arguments: Any) -> tuple[Tensor, ...]:
    _, _, q, k, v, _, _, with_bias, *options = arguments
    given = _given(options)
    extras = given.get("bias") if with_bias else None, given.get("sinks")
    return (
        *(x.new_empty(x.shape, dtype=_result_dtype(q, given)) for x in (q, k, v)),
        *(q.new_empty(0) if x is None else x.new_empty(x.shape) for x in extras),
    )


_define(
    f"attention(Tensor q, Tensor k, Tensor v, {_OPTIONS_SCHEMA}) -> (Tensor out, Tensor lse)",
    _attention,
    _fake_attention,
    _save_attention,
    _differentiate_attention,
)
# A gradient that does not apply comes back with no elements.
_define(
    "attention_backward(Tensor d_out, Tensor? d_lse, Tensor q, Tensor k, Tensor v, Tensor out, "
    f"Tensor lse, bool with_d_bias, {_OPTIONS_SCHEMA}) -> "
    f"({', '.join(f'Tensor {name}' for name in _GRADIENTS)})",
    _attention_backward,
    _fake_attention_backward,
)


_APPEND_ARGUMENTS = {
    "k": "Tensor",
    "v": "Tensor",
    "k_cache": "Tensor(a!)",
    "v_cache": "Tensor(b!)",
    "kv_lengths": "Tensor",
    "page_table": "Tensor?",
    "cu_seqlens": "Tensor?",
    "max_seqlen": "SymInt?",
    "k_scale": "Tensor?",
    "v_scale": "Tensor?",
    "check_lengths": "bool?",
}
_APPEND_SCHEMA = ", ".join(
    f"{kind} {name}{'=None' * kind.endswith('?')}" for name, kind in _APPEND_ARGUMENTS.items()
)


def append(given: Given) -> None:
    _refuse_tangents(given["k"], given["v"])
    torch.ops.tilewise.append.default(**given)


def _fake_append(*arguments: Any) -> None:
    given = _given(arguments, _APPEND_ARGUMENTS)
    for cache in ("k_cache", "v_cache"):
        _refuse_meta(given[cache], given)


_define(
    f"append({_APPEND_SCHEMA}) -> ()",
    lambda *arguments: native_append.write(torch_tensors, _given(arguments, _APPEND_ARGUMENTS)),
    _fake_append,
    backward=None,
)


def merge(outs: list[Tensor], lses: list[Tensor], float32_result: bool) -> tuple[Tensor, Tensor]:
    _refuse_tangents(*outs, *lses)
    out, lse = torch.ops.tilewise.merge.default(outs, lses, float32_result)
    return out, lse


def _merge_parts(outs: list[Tensor], lses: list[Tensor], widen: bool) -> tuple[Tensor, Tensor]:
    return native_merge.forward(torch_tensors, outs, lses, "float32" if widen else None)


def _fake_merge(outs: list[Tensor], lses: list[Tensor], widen: bool) -> tuple[Tensor, Tensor]:
    parts = {f"outs[{i}]": x for i, x in enumerate(outs)}
    _refuse_meta(outs[0], parts | {f"lses[{i}]": x for i, x in enumerate(lses)})
    out = torch_tensors.empty(outs[0], outs[0].shape, "float32" if widen else None)
    return out, out.new_empty(lses[0].shape, dtype=lses[0].dtype)


def _save_merge(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.save_for_backward(*inputs[0], *inputs[1])


def _differentiate_merge(ctx: Any, d_out: Tensor, d_lse: Tensor) -> Any:
    parts = ctx.saved_tensors
    outs, lses = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    return *torch.ops.tilewise.merge_backward.default(d_out, d_lse, outs, lses), None


def _fake_merge_backward(d_out: Tensor, d_lse: Tensor, *parts: list[Tensor]) -> Any:
    return tuple([x.new_empty(x.shape) for x in tensors] for tensors in parts)


_define(
    "merge(Tensor[] outs, Tensor[] lses, bool float32_result) -> (Tensor out, Tensor lse)",
    _merge_parts,
    _fake_merge,
    _save_merge,
    _differentiate_merge,
)
_define(
    "merge_backward(Tensor d_out, Tensor d_lse, Tensor[] outs, Tensor[] lses) -> "
    "(Tensor[] d_outs, Tensor[] d_lses)",
    functools.partial(native_merge.backward, torch_tensors),
    _fake_merge_backward,
)
