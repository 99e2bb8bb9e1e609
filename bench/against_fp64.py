"""Relative RMS errors of attention and its gradients, against unfused attention in fp64."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

RESULTS = ("out", "d_q", "d_k", "d_v")

Attention = Callable[..., Tensor]


def pytorch(backend: SDPBackend, *operands: Tensor, **options: Any) -> Tensor:
    """One of PyTorch's kernels, on q, k and v of (B, S, H, D)."""
    q, k, v = (x.transpose(1, 2) for x in operands)
    with sdpa_kernel(backend):
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, **options)
    return out.transpose(1, 2)


def relative_errors(
    contenders: Mapping[str, Attention], operands: Sequence[Tensor], d_out: Tensor, **options: Any
) -> dict[str, list[float]]:
    """For each contender, in the order of RESULTS. The options are the reference's."""
    reference = functools.partial(pytorch, SDPBackend.MATH, **options)
    exact = _results(reference, operands, d_out.double())
    errors = {}
    for name, attention in contenders.items():
        pairs = zip(_results(attention, operands, d_out), exact, strict=True)
        errors[name] = [((x - y).norm() / y.norm()).item() for x, y in pairs]
    return errors


def _results(attention: Attention, operands: Sequence[Tensor], d_out: Tensor) -> list[Tensor]:
    leaves = [x.to(d_out).detach().requires_grad_() for x in operands]
    out = attention(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, d_out)]
