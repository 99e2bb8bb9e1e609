"""A packed batch is its sequences, one at a time."""

import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.autograd import grad, gradcheck
from unfused import assert_close, assert_same_function, leaves, unfused

import tilewise


def longest(starts):
    return max(end - start for start, end in pairwise(starts))


def packed(q, k, v, cu_q, cu_k, **options):
    return tilewise.attention_varlen(
        q, k, v, cu_q, cu_k, longest(cu_q), longest(cu_k), return_lse=True, **options
    )


def one_at_a_time(q, k, v, cu_q, cu_k, **options):
    results = [
        unfused(q[None, a:b], k[None, c:d], v[None, c:d], **options)
        for (a, b), (c, d) in zip(pairwise(cu_q), pairwise(cu_k), strict=True)
    ]
    return torch.cat([r[0][0] for r in results]), torch.cat([r[1][0] for r in results], 1)


def soil_free_memory(device):
    """The allocator will hand these out again, as results and workspaces."""
    [torch.full((1 << n,), math.nan, device=device) for n in range(4, 20) for _ in range(4)]


@pytest.mark.parametrize(
    ("cu_q", "cu_k"),
    [([0, 1, 66], [0, 1, 66]), ([0, 0, 2, 3], [0, 2, 2, 5]), ([0, 70, 73], [0, 9, 150])],
)
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (3, 1), "softcap": 2.0}])
@pytest.mark.parametrize("d", [16, 7])
def test_forward_and_backward(any_layout_device, cu_q, cu_k, options, d):
    shapes = (cu_q[-1], 4, d), (cu_k[-1], 2, d), (cu_k[-1], 2, 24)
    inputs = leaves(*shapes, device=any_layout_device)
    expected = one_at_a_time(*inputs, cu_q, cu_k, **options)
    soil_free_memory(any_layout_device)
    assert_same_function(packed(*inputs, cu_q, cu_k, **options), expected, inputs)


def test_rows_that_belong_to_no_sequence_are_zero(any_layout_device):
    inputs = leaves(*[(7, 2, 8)] * 3, device=any_layout_device)
    for _ in range(2):
        soil_free_memory(any_layout_device)
        out, lse = packed(*inputs, [1, 5], [1, 5])
        soil_free_memory(any_layout_device)
        for x in (out, *grad(out, inputs, torch.randn_like(out))):
            assert x[1:5].flatten(1).any(1).all()
            assert not x[[0, 5, 6]].any()
        assert (lse[:, [0, 5, 6]] == -math.inf).all()


def test_gradcheck():
    def attend(q, k, v):
        return packed(q, k, v, [0, 2, 5], [0, 4, 7], causal=True, dropout=0.2, seed=1)

    assert gradcheck(attend, leaves((5, 2, 3), (8, 1, 3), (8, 1, 2), dtype=torch.float64))


def test_sinks(device):
    *operands, sinks = inputs = leaves(*[(9, 2, 8)] * 3, 2, device=device)
    arguments = *operands, [0, 2, 9], [0, 0, 9]
    expected = one_at_a_time(*arguments, sinks=sinks)
    assert_same_function(packed(*arguments, sinks=sinks), expected, inputs)


def test_numpy():
    x = torch.randn(9, 2, 8, dtype=torch.float64)
    starts = np.array([0, 2, 8])
    out, lse = packed(*[x.numpy()] * 3, starts, starts, causal=True)
    expected = one_at_a_time(x, x, x, starts, starts, causal=True)
    assert_close([torch.from_numpy(out[:8]), torch.from_numpy(lse[:, :8])], expected)
    assert not out[8].any()


@pytest.mark.parametrize(
    ("change", "error", "start"),
    [
        ({"q": torch.ones(1, 6, 2, 8)}, ValueError, r"q has shape \(1, 6, 2, 8\); expected \(T,"),
        ({"cu_seqlens_q": torch.ones(3)}, TypeError, "cu_seqlens_q has type float32"),
        ({"cu_seqlens_k": [0, 6]}, ValueError, "cu_seqlens_k has shape"),
        ({"cu_seqlens_k": [0, 2, 7]}, ValueError, r"cu_seqlens_k\[2\] is 7"),
        ({"max_seqlen_q": 3}, ValueError, "cu_seqlens_q gives sequence 1 4 rows"),
        ({"max_seqlen_k": 4.0}, TypeError, "max_seqlen_k is 4.0"),
        ({"mask": torch.ones(4, 4).bool()}, ValueError, "mask is given"),
        ({"casual": True}, TypeError, "casual is not an option"),
    ],
)
def test_malformed_arguments(change, error, start):
    arguments = {
        **dict.fromkeys("qkv", torch.ones(6, 2, 8)),
        **dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], (0, 2, 6)),
        **dict.fromkeys(["max_seqlen_q", "max_seqlen_k"], 4),
    }
    with pytest.raises(error, match=f"^{start}"):
        tilewise.attention_varlen(**{**arguments, **change})
