"""FlashAttention-3's attention_chunk: a query sees only the keys of the chunk that it lies in.

Each chunk that holds queries becomes a sequence of its own, in a larger packed batch over the same
tokens. So kernels need no mask, and nothing is read back from the device.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

_FOR_EACH_SEQUENCE = "q_scale", "k_scale", "v_scale"


class Chunks(NamedTuple):
    cu_seqlens_q: Tensor
    keys: Tensor
    """(B, n + 1): the bounds of each sequence's n chunks, from its first key in use."""
    options: dict[str, Any]


def cut(
    size: int, cu_seqlens_q: Tensor, max_seqlen_q: int, kv_lengths: Tensor, options: dict[str, Any]
) -> Chunks:
    """A chunk's last query lines up with its last key, so causality and windows stay as they are.

    Queries that lie before the first key see nothing. Causality sees to that, and without it they
    get an extra chunk, which has no keys.
    """
    used = options.get("q_lengths")
    queries = (cu_seqlens_q.diff() if used is None else used).long()[:, None]
    keys = kv_lengths.long()[:, None]
    extra = 0 if options["causal"] else 1
    count = (max(max_seqlen_q, 1) + size - 2) // size + 1 + extra

    offset = keys - queries
    steps = torch.arange(-extra, count + 1 - extra, device=keys.device)
    bounds = (offset.clamp(min=0) // size + steps) * size
    rows = (bounds - offset).clamp(min=0).minimum(queries)
    rows[:, 0] = 0

    options = {**options, "q_lengths": rows.diff().flatten().int()}
    for name in _FOR_EACH_SEQUENCE:
        if name in options and options[name].ndim == 2 and len(options[name]) > 1:
            options[name] = options[name].repeat_interleave(count, 0)
    return Chunks(refined(cu_seqlens_q, rows), bounds.clamp(min=0).minimum(keys).int(), options)


def refined(cu_seqlens: Tensor, bounds: Tensor) -> Tensor:
    """The offsets of the chunks. Each runs up to the next, so it may end in tokens not in use."""
    return torch.cat([(cu_seqlens[:-1, None] + bounds[:, :-1]).flatten(), cu_seqlens[-1:]]).int()
