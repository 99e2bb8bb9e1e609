"""The kernel behind the inference fast paths of nn.MultiheadAttention and the encoder layer.

Switching the fast paths off would also reach Tilewise, but would change results: on that path
nn.TransformerEncoder packs a padded batch into a nested tensor, and so gives zeros at the padding.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from ..._attention import attention, attention_varlen
from .. import fallback, interception, report
from . import common

_KEY_PADDING_MASK = 1  # The mask_type of a (B, S) mask. The others broadcast to (B, H, L, S).


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_head: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    if need_weights:
        return report.handed_back("nn.MultiheadAttention was not given need_weights=False")
    if not (query is key is value) or query.dim() != 3 or not query.numel():
        return None  # The modules make no such call, or there is nothing to compute.
    if query.is_nested and mask is not None:
        return None  # PyTorch raises.
    size = embed_dim // num_head
    kind = query.device, query.dtype, size, size, mask is not None, False
    if reason := interception.by_sdpa_kernel() or fallback.refusal_of_kind(*kind):
        return report.handed_back(reason)

    query = query.contiguous()
    tokens = query.values().view(-1, embed_dim) if query.is_nested else query
    q, k, v = torch.unflatten(linear(tokens, qkv_weight, qkv_bias), -1, (3, num_head, size)).unbind(
        -3
    )
    try:
        out = _packed(q, k, v, query) if query.is_nested else _dense(q, k, v, mask, mask_type)
    except common.REJECTIONS:
        return report.handed_back(common.OTHER_REASON)
    report.took("_native_multi_head_attention")
    out = linear(out.flatten(-2), proj_weight, proj_bias)
    return _nested_like(query, out) if query.is_nested else out, None


def _dense(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, mask_type: int | None) -> Tensor:
    """On this path PyTorch hides a key wherever the mask is not 0, whatever the mask's type."""
    if mask is not None and mask_type == _KEY_PADDING_MASK:
        mask = mask[:, None, None]
    return attention(q, k, v, mask=None if mask is None else mask == 0)


def _packed(q: Tensor, k: Tensor, v: Tensor, nested: Any) -> Tensor:
    lengths = nested._nested_tensor_size()[:, 0]  # On the CPU.
    starts, longest = pad(lengths.cumsum(0), (1, 0)).to(q.device, torch.int32), int(lengths.max())
    out: Tensor = attention_varlen(q, k, v, starts, starts, longest, longest)
    return out


def _nested_like(nested: Any, tokens: Tensor) -> Tensor:
    return torch._nested_view_from_buffer(
        tokens.flatten(),
        nested._nested_tensor_size(),
        nested._nested_tensor_strides(),
        nested._nested_tensor_storage_offsets(),
    )


KERNELS: list[tuple[Any, str, Any]] = [
    (torch.ops.aten._native_multi_head_attention.default, key, _multi_head_attention)
    for key in ("CPU", "CUDA", "NestedTensorCPU", "NestedTensorCUDA")
]
