"""Each way of computing a pass."""

import functools
import importlib
import importlib.util
import warnings
from collections.abc import Callable
from typing import Any

import torch
from contenders import FA3, PYTORCH_BACKENDS
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewise

from ..common import Contender, Contenders
from .operands import Operands
from .problems import DROPOUT, SOFTCAP, Pass

Attention = Callable[[Tensor, Tensor, Tensor, float], Tensor]
"""Of q, k, v and the rate of dropout."""


def absent_peers() -> list[str]:
    return [] if importlib.util.find_spec(FA3) else [f"FlashAttention-3: there is no module {FA3}"]


def contenders(problem: Pass, device: torch.device, backend: str) -> Contenders:
    x = Operands(problem, device)
    found: Contenders = {"tilewise": lambda: ours(x, backend)}
    for name, choice in PYTORCH_BACKENDS.items():
        found[name] = functools.partial(pytorch, x, choice)
    if importlib.util.find_spec(FA3):
        found["fa3"] = lambda: flash_attention_3(x)
    return found


def checked(x: Operands, attention: Attention, *, packed: bool) -> Callable[[], object]:
    """The pass as a call. Its check leaves out dropout, and its time any earlier pass."""

    def laid_out(tensor: Tensor) -> Tensor:
        return tensor[x.real] if packed else tensor.detach()

    backward, rate = x.problem.backward, DROPOUT * ("dropout" in x.problem.options)
    q, k, v = leaves = [laid_out(t).requires_grad_(backward) for t in (x.q, x.k, x.v)]
    out = attention(q, k, v, 0)
    x.check(torch.autograd.grad(out, leaves, laid_out(x.sparse_d_out())) if backward else (out,))
    out, d_out = attention(q, k, v, rate), laid_out(x.d_out)
    if not backward:
        return lambda: attention(q, k, v, rate)
    call = functools.partial(torch.autograd.grad, out, leaves, d_out, retain_graph=True)
    call()
    return call


def ours(x: Operands, backend: str) -> Contender:
    problem, packed = x.problem, "packed" in x.problem.options
    options: dict[str, Any] = {
        "causal": problem.causal,
        "window": (problem.window - 1,) * 2 if problem.window else None,
        "softcap": SOFTCAP if "softcap" in problem.options else None,
        "alibi_slopes": x.slopes,
        "bias": x.bias,
        "mask": x.real[:, None, None] if "key mask" in problem.options else None,
        "seed": 1,
        "backend": backend,
    }
    if "padding" in problem.options:
        options["q_lengths"] = options["kv_lengths"] = x.starts.diff()
    function: Any = tilewise.attention_varlen if packed else tilewise.attention
    packing = (x.starts, x.starts, *problem.lengths[:1] * 2) if packed else ()
    call = checked(
        x, lambda q, k, v, rate: function(q, k, v, *packing, dropout=rate, **options), packed=packed
    )
    return Contender(call, {"contender": tilewise.explain(x.q, x.k, x.v, **options).backend})


def refuse(x: Operands, *options: str) -> None:
    if refused := x.problem.options.intersection(options):
        raise RuntimeError(f"it has no {min(refused)}")


def pytorch(x: Operands, backend: SDPBackend) -> Contender:
    """A packed batch is padded. Under a causal mask, no real token sees the padding after it."""
    refuse(x, "softcap", "window", "alibi")
    if backend == SDPBackend.EFFICIENT_ATTENTION and x.problem.backward:
        refuse(x, "dropout")  # In a graph, it would read its seed through a host pointer.
    problem, mask = x.problem, None if x.bias is None else x.bias[None]
    if len(set(problem.lengths)) > 1 and not problem.causal:
        real = x.real[:, None, None]
        mask = real if mask is None else mask.where(real, -torch.inf)
    if problem.causal and mask is not None:
        mask = mask.where(torch.ones_like(mask[0, 0], dtype=torch.bool).tril(), -torch.inf)

    def attention(q: Tensor, k: Tensor, v: Tensor, rate: float) -> Tensor:
        with sdpa_kernel(backend), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch explains each refusal at length.
            return torch.nn.functional.scaled_dot_product_attention(
                q.transpose(1, 2),
                k.transpose(1, 2),
                v.transpose(1, 2),
                attn_mask=mask,
                dropout_p=rate,
                is_causal=problem.causal and mask is None,
                enable_gqa=problem.model.heads != problem.model.kv_heads,
            ).transpose(1, 2)

    return Contender(checked(x, attention, packed=False))


def flash_attention_3(x: Operands) -> Contender:
    """A padded batch is packed for it, outside the timed call."""
    refuse(x, "alibi", "bias", "dropout", "key mask")
    problem, library = x.problem, importlib.import_module(FA3)
    packed, reach = len(set(problem.lengths)) > 1, (problem.window or 0) - 1
    function = library.flash_attn_varlen_func if packed else library.flash_attn_func
    packing = (x.starts, x.starts, *problem.lengths[:1] * 2) if packed else ()
    options = {
        "causal": problem.causal,
        "window_size": (reach, reach),
        "softcap": SOFTCAP * ("softcap" in problem.options),
    }
    return Contender(
        checked(x, lambda q, k, v, _: function(q, k, v, *packing, **options), packed=packed)
    )
