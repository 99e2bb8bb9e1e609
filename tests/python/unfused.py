"""Attention as docs/semantics.md states it, in PyTorch operations that autograd can follow."""

import math

import torch


def unfused(q, k, v, *, causal=False, window=(None, None), scale=None, q_offset=None, **options):
    """(out, lse) in fp64."""
    q, k, v = (x.double().repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (q, k, v))
    given = {name: torch.as_tensor(x, device=q.device) for name, x in options.items()}
    row = torch.arange(q.shape[1], device=q.device)[:, None]
    key = torch.arange(k.shape[1], device=q.device)

    def per_sequence(name, default):
        return given.pop(name).view(-1, 1, 1, 1) if name in given else default

    end = per_sequence("kv_lengths", len(key))
    ahead = key - row - (end - len(row) if q_offset is None else q_offset)
    left, right = (math.inf if side is None else side for side in window)
    visible = (ahead >= -left) & (ahead <= (0 if causal else right)) & given.pop("mask", True)
    visible = visible & (key >= per_sequence("kv_starts", 0)) & (key < end)

    scores = torch.einsum("bihd,bjhd->bhij", q, k) * (scale or q.shape[3] ** -0.5)
    if "softcap" in given:
        scores = given["softcap"] * torch.tanh(scores / given.pop("softcap"))
    if "alibi_slopes" in given:
        scores = scores - given.pop("alibi_slopes")[..., None, None] * ahead.abs()
    terms = torch.where(visible, scores + given.pop("bias", 0), -math.inf).exp()
    total = terms.sum(-1) + (given.pop("sinks").double().exp()[:, None] if "sinks" in given else 0)
    assert not given
    safe = torch.where(total > 0, total, 1)
    out = torch.einsum("bhij,bjhd->bihd", terms / safe[..., None], v)
    return out, torch.where(total > 0, safe.log(), -math.inf)


def leaves(*shapes, device="cpu", dtype=torch.float16):
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def assert_close(found, expected, dtype=None):
    """Within four roundings of the largest value in `dtype`, and 16 in the accumulator: that is
    the accuracy rule's 1 + T + |lse|, for unit normal inputs."""
    if isinstance(found, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_close(*pair, dtype)
        return
    largest = float(expected.detach().nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    dtype = dtype or found.dtype
    accumulator = torch.promote_types(dtype, torch.float32)
    relative = 4 * torch.finfo(dtype).eps + 16 * torch.finfo(accumulator).eps
    tolerance = max(relative, 1e-13) * max(largest, 1)  # The fp64 reference rounds too.
    torch.testing.assert_close(found.double(), expected.double(), atol=tolerance, rtol=0)


def assert_same_function(found, expected, inputs, retain_graph=False):
    """The results agree, and so do their gradients under a random loss."""
    if isinstance(found, torch.Tensor):
        found, expected = [found], [expected]
    dtype = inputs[0].dtype
    assert_close(found, expected, dtype)
    cotangents = [torch.randn_like(x).to(dtype) for x in found]
    ours, theirs = (
        torch.autograd.grad(
            results,
            inputs,
            [c.to(x.dtype) for c, x in zip(cotangents, results, strict=True)],
            retain_graph=retain_graph,
        )
        for results in (found, expected)
    )
    assert_close(ours, theirs, dtype)
