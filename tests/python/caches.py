"""Paged and quantised forms of dense keys and values."""

import math

import torch

FP8 = torch.float8_e4m3fn


def normal(*shapes, device="cpu", dtype=torch.float16):
    return [torch.randn(shape).to(device, dtype) for shape in shapes]


def quantised(x, scale):
    """What is stored, and what that stands for. `scale` broadcasts to (B, Hk)."""
    scale = torch.as_tensor(scale, device=x.device).expand(len(x), x.shape[2])[:, None, :, None]
    stored = (x / scale).to(FP8)
    return stored, stored.double() * scale


class Pages:
    """Dense keys and values, dealt out in a random order. Unused slots hold NaN, and unused entries
    of the table -1."""

    def __init__(self, k, v, lengths, page_size=16):
        batch, capacity = k.shape[:2]
        self.lengths = torch.tensor(lengths, dtype=torch.int32, device=k.device)
        unused = torch.arange(capacity, device=k.device) >= self.lengths[:, None]
        order = torch.randperm(batch * capacity // page_size).to(k.device)
        self.k, self.v = (
            x.float()
            .masked_fill(unused[..., None, None], math.nan)
            .view(-1, page_size, *x.shape[2:])[order]
            .to(x.dtype)
            for x in (k, v)
        )
        self.table = order.argsort().int().view(batch, -1).masked_fill(unused[:, ::page_size], -1)
        self.arguments = self.k, self.v, self.table, self.lengths
