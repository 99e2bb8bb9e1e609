"""S_dmask, by which flash-attn's tests learn which weights dropout removed."""

from typing import Any

import torch
from torch import Tensor

from .._attention import attention
from . import _common


@torch.no_grad()
def compute(
    q: Tensor, k: Tensor, packing: tuple[Any, ...], table: Tensor | None, options: Any
) -> Tensor:
    """The softmax weights, (B, H, Sq, Sk), negative where dropped. No kernel returns weights, but
    attention to one-hot values gives D columns of them at a time."""
    if packing:  # Dropout counts rows from each sequence's start, so unpacking keeps its pattern.
        cu_q, cu_k, max_q, max_k = packing
        max_k = max([max_k, *cu_k.diff().tolist()])  # max_seqlen_k is only a hint.
        q = _unpacked(q, cu_q, max_q)
        if table is None:
            k = _unpacked(k, cu_k, max_k)
        else:
            k = k[table.clamp(0, len(k) - 1)].flatten(1, 2)[:, :max_k]
        options = {"q_lengths": cu_q.diff(), "kv_lengths": cu_k.diff(), **options}
    batch, keys, kv_heads, size = k.shape
    weights = q.new_empty(batch, q.shape[2], q.shape[1], keys)
    key = torch.arange(keys, device=k.device)
    uniform: Any = {**options, "alibi_slopes": None}  # With q = 0, no kept weight can underflow.
    undropped: Any = {**options, "dropout": 0.0}
    for first in range(0, keys, size):
        one_hot = (key[:, None] == key[first : first + size]).to(k.dtype)
        v = one_hot[:, None].repeat(batch, 1, kv_heads, 1)
        with _common.without_autocast(q):
            kept = attention(torch.zeros_like(q), k, v, **uniform) > 0
            part = attention(q, k, v, **undropped)
        # A dropped weight that underflowed to 0 must still read as negative.
        least = torch.finfo(part.dtype).tiny * torch.finfo(part.dtype).eps
        part = torch.where(kept, part, -part.clamp(min=least))
        weights[..., first : first + size] = part.transpose(1, 2)
    return weights


def _unpacked(x: Tensor, starts: Tensor, longest: int) -> Tensor:
    """(B, longest, H, D). Rows past a sequence's end hold other sequences' tokens."""
    if len(x) == 0:
        return x.new_zeros(len(starts) - 1, longest, *x.shape[1:])
    return x[(starts[:-1, None] + torch.arange(longest, device=x.device)).clamp(max=len(x) - 1)]
