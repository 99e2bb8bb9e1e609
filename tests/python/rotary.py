"""Rotary position embedding as a complex product, to check the real-valued one against."""

import torch


def rotated(x, positions, angles, interleaved):
    """x is (..., H, D), `positions` broadcasts to its leading axes, and `angles` is a table."""
    pairs = angles.shape[1]
    order = torch.arange(2 * pairs)
    order = order.view(pairs, 2) if interleaved else order.view(2, pairs).T
    result = x.to(torch.float64, copy=True)
    points = torch.view_as_complex(result[..., order].contiguous())
    result[..., order] = torch.view_as_real(
        points * torch.exp(1j * angles[positions])[..., None, :]
    )
    return result.to(x.dtype)
