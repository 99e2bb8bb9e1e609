"""Rotary position embedding, in PyTorch operations."""

from typing import Any

import torch
from torch import Tensor


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotates pairs of x's first 2n channels, where cos and sin broadcast to (*x.shape[:-1], n).
    A pair is two neighbours if `interleaved`, and otherwise channels i and n + i."""
    pairs = cos.shape[-1]
    wide = torch.float64 if x.dtype == torch.float64 else torch.float32
    cos, sin = cos.to(wide), sin.to(wide)
    first = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    a, b = x[..., first].to(wide), x[..., second].to(wide)
    result = x.clone()
    result[..., first] = a * cos - b * sin
    result[..., second] = a * sin + b * cos
    return result


def rotate_at(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """`rotate` for x of (..., H, D), by the tables' rows at each token's position. Positions come
    from lengths that nothing has checked on a GPU, so they are clamped to the tables."""
    positions = positions.clamp(0, len(cos) - 1)
    return rotate(x, cos[positions].unsqueeze(-2), sin[positions].unsqueeze(-2), interleaved)


def positions(x: Tensor, offsets: Any, cu_seqlens: Tensor | None, advance: bool = True) -> Tensor:
    """The position of each token of a dense or packed x. A sequence's first token is at `offsets`,
    an integer or (B,). Unless positions `advance`, its other tokens are there too."""
    per_sequence = isinstance(offsets, Tensor)
    rows = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        first = offsets[:, None] if per_sequence else offsets
    else:
        sequence = torch.bucketize(rows, cu_seqlens[1:-1].long(), right=True)
        rows, first = rows - cu_seqlens[sequence], offsets[sequence] if per_sequence else offsets
    result: Tensor = first + rows * advance
    return result
