"""Kernels for scaled_dot_product_attention, and for the math operator that it may decompose into.

Taking an eager call before PyTorch decomposes it keeps a boolean mask boolean, and covers what
PyTorch has no fused kernel for, such as dropout on the CPU or tensors without four axes.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend

from ..._native.prepared import Shape
from .. import heads_first, interception, report
from . import common

# Under this key the operators stay composite, so tracers and subclasses still decompose them.
KEY = "CompositeImplicitAutograd"

_MATH, _FLASH = SDPBackend.MATH.value, SDPBackend.FLASH_ATTENTION.value
_EFFICIENT = SDPBackend.EFFICIENT_ATTENTION.value
_PLAIN = Tensor, torch.nn.Parameter, type(None)


def _is_eager(*tensors: Tensor | None) -> bool:
    """Whether nothing in the dispatcher would see the operators that run for these tensors."""
    return not (
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or any(type(x) not in _PLAIN for x in tensors)
    )


def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """A call that this declines is counted further down, by the operator that PyTorch chooses."""
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    is_plain = attn_mask is None and dropout_p == 0 and not interception.by_sdpa_kernel()

    def strides_of(shape: Shape) -> Shape:
        backend = torch._fused_sdp_choice(*arguments, scale=scale, enable_gqa=enable_gqa)
        return _strides_of_result(backend, query.shape, query.stride(), query.is_cuda, shape)

    try:
        if is_plain and (shape := heads_first.direct_result(query, key, value, enable_gqa)):
            out = heads_first.attend_directly(*arguments[:3], is_causal, scale, strides_of(shape))
        elif (
            not _is_eager(query, key, value, attn_mask)
            or query.is_meta
            or min(query.ndim, key.ndim, value.ndim) < 2
            or heads_first.is_trivial(query, value, dropout_p)
            or common.refusal(query, key, value, attn_mask, dropout_p)
        ):
            return None
        else:
            out = heads_first.attend(*arguments, scale, enable_gqa)
            out = common.with_strides(out, strides_of(out.shape))
    except common.REJECTIONS:
        return None
    report.took("scaled_dot_product_attention")
    return out


@functools.lru_cache(maxsize=256)
def _strides_of_result(
    backend: int, q_shape: Shape, q_strides: Shape, on_gpu: bool, shape: Shape
) -> Shape:
    """What the backend that PyTorch would have chosen gives. Callers rely on it, with view()."""
    pads_head_size = backend == _FLASH and on_gpu and shape[-1] % 8
    if backend == _MATH or pads_head_size:
        return torch.empty(shape, device="meta").stride()
    if backend != _EFFICIENT and shape == q_shape:
        return torch.empty_like(torch.empty_strided(q_shape, q_strides, device="meta")).stride()
    order = [0, 2, 1, 3] if backend == _EFFICIENT else sorted(range(4), key=lambda i: -q_strides[i])
    return torch.empty_permuted(shape, order, device="meta").stride()


def _count_math(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    *others: Any,
    **keywords: Any,
) -> None:
    if query.is_meta:
        return
    if _is_eager(query, key, value, attn_mask):
        reason = common.refusal(query, key, value, attn_mask, dropout_p)
        report.handed_back(reason or common.OTHER_REASON)
    else:
        report.handed_back(
            "under a compiler, mode, transform or subclass, PyTorch chose its unfused math backend"
        )


KERNELS: list[tuple[Any, str, Any]] = [
    (torch.ops.aten.scaled_dot_product_attention.default, KEY, _sdpa),
    (torch.ops.aten._scaled_dot_product_attention_math.default, KEY, _count_math),
]
