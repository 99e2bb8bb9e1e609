"""For the adapters that stand in for PyTorch's attention, and so must take whatever it takes."""

import functools
import math
import operator
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .. import _inspect
from .._frameworks import torch_tensors
from .._native import abi


@functools.cache
def _warn_once(reason: str) -> None:
    message = f"Tilewise passes this attention call to PyTorch, and others like it: {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


@functools.cache
def _refusal(
    device: torch.device, dtype: torch.dtype, d: int, dv: int, modified: bool, backward: bool
) -> str | None:
    name = torch_tensors.dtype_name(dtype)
    if device.type == "meta" or name not in abi.DTYPES:
        return None
    try:
        own = torch_tensors.device_of("q", device)
        return _inspect.refusal(own, name, d, dv, modified=modified, backward=backward)
    except abi.Unsupported as error:
        return str(error)


def _is_refused(nested: bool, *kind: Any) -> bool:
    reason = "no backend takes nested tensors" if nested else _refusal(*kind)
    if reason is not None:
        _warn_once(reason)
    return reason is not None


# As torch.compiler.assume_constant_result does, without seconds spent importing the compiler.
_is_refused._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_needed(q: Tensor, k: Tensor, v: Tensor, modified: bool, *learned: Tensor | None) -> bool:
    """Decided before the call: a compiled graph cannot catch a refusal, nor can a backward pass."""
    dtype = q.dtype
    if dtype != torch.float64 and q.device.type in ("cpu", "cuda"):  # noqa: SIM102
        if torch.is_autocast_enabled(q.device.type):
            dtype = torch.get_autocast_dtype(q.device.type)
    backward = any(x is not None and torch_tensors.needs_gradient(x) for x in (q, k, v, *learned))
    # These turn the compiler's symbols into values.
    d, dv = operator.index(q.size(-1)), operator.index(v.size(-1))
    modified = True if modified else False  # noqa: SIM210
    return _is_refused(q.is_nested, q.device, dtype, d, dv, modified, backward)


def _visible(q: Tensor, k: Tensor, options: dict[str, Any]) -> Tensor:
    def per_sequence(name: str, default: int) -> Tensor:
        return torch.as_tensor(options.get(name, default), device=q.device).view(-1, 1, 1, 1)

    key = torch.arange(k.shape[1], device=q.device)
    row = torch.arange(q.shape[1], device=q.device)[:, None]
    ahead = key - row - per_sequence("q_offset", k.shape[1] - q.shape[1])
    left, right = options.get("window") or (None, None)
    right = 0 if options.get("causal") else right
    visible: Tensor = (
        (key >= per_sequence("kv_starts", 0))
        & (key < per_sequence("kv_lengths", k.shape[1]))
        & (ahead >= (-math.inf if left is None else -left))
        & (ahead <= (math.inf if right is None else right))
        & options.get("mask", True)
    )
    return visible


def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """tilewise.attention in quadratic memory, with the options that Transformers needs."""
    bias = options.get("bias", q.new_zeros(())).masked_fill(~_visible(q, k, options), -math.inf)
    q, k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2).transpose(1, 2) for x in (q, k, v))
    scale, dropout = options.get("scale", q.shape[3] ** -0.5), options.get("dropout", 0.0)
    if "softcap" not in options and "sinks" not in options:
        out = scaled_dot_product_attention(q, k, v, bias.to(q.dtype), dropout, scale=scale)
        return out.transpose(1, 2).contiguous()

    scores = (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32)) * scale
    if "softcap" in options:
        scores = options["softcap"] * torch.tanh(scores / options["softcap"])
    # A sink too low to matter gives a row that sees nothing its zeros.
    sinks = options.get("sinks", scores.new_tensor(torch.finfo(scores.dtype).min))
    sinks = (sinks if sinks.ndim == 4 else sinks.view(-1, 1, 1)).expand(*scores.shape[:3], 1)
    weights = torch.cat([scores + bias, sinks], -1).softmax(-1)[..., :-1]
    return (torch.dropout(weights, dropout, True).to(v.dtype) @ v).transpose(1, 2).contiguous()
