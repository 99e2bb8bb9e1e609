"""Attention over shards of the keys, merged, is attention over all of them."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.autograd import grad, gradcheck
from unfused import assert_close, assert_same_function, leaves, unfused

import tilewise
import tilewise.ops


def parts(count, device="cpu", dtype=torch.float64):
    wide = torch.promote_types(dtype, torch.float32)
    outs = leaves(*[(2, 3, 2, 5)] * count, device=device, dtype=dtype)
    return outs, leaves(*[(2, 2, 3)] * count, device=device, dtype=wide)


def by_definition(outs, lses):
    lses = torch.stack(lses).double()
    out = torch.einsum("nbhi,nbihd->bihd", lses.softmax(0), torch.stack(outs).double())
    return out, lses.logsumexp(0)


@pytest.mark.parametrize("out_dtype", [None, torch.float32])
def test_causal_shards_of_which_one_has_the_sinks_and_one_no_keys(device, out_dtype):
    q, k, v, sinks = inputs = leaves(
        (2, 20, 4, 16), (2, 20, 2, 16), (2, 20, 2, 8), 4, device=device
    )
    options = {"causal": True, "return_lse": True, "out_dtype": out_dtype}
    results = [
        tilewise.attention(
            q, k[:, a:b], v[:, a:b], q_offset=-a, sinks=None if a else sinks, **options
        )
        for a, b in ((0, 7), (7, 7), (7, 20))
    ]
    found = tilewise.merge(*zip(*results, strict=True))
    assert_same_function(found, unfused(q, k, v, causal=True, sinks=sinks), inputs)


@pytest.mark.parametrize("count", [1, 16, 17, 40])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_any_number_of_parts(device, count, dtype):
    outs, lses = parts(count, device, dtype)
    found = tilewise.merge(outs, lses)
    assert (found[0].dtype, found[1].dtype) == (dtype, lses[0].dtype)
    assert_same_function(found, by_definition(outs, lses), outs + lses)


def test_gradcheck_with_the_parts_stacked_and_packed():
    assert gradcheck(tilewise.merge, leaves((3, 4, 2, 5), (3, 2, 4), dtype=torch.float64))


def test_empty_parts_count_for_nothing(device):
    (out,), (lse,) = parts(1, device, torch.float32)
    nan, empty = (
        torch.full_like(x, y).requires_grad_() for x, y in ((out, math.nan), (lse, -math.inf))
    )
    merged = tilewise.merge([nan, out], [empty, lse])
    assert_close(merged, (out, lse))
    nothing = tilewise.merge([nan, nan], [empty, empty])
    assert not nothing[0].any()
    assert (nothing[1] == -math.inf).all()
    for result in (merged, nothing):
        assert not any(x.any() for x in grad(result[0].sum() + result[1].sum(), (nan, empty)))


@pytest.mark.parametrize("count", [2, 17])
@torch.no_grad()
def test_numpy_gives_the_bits_that_torch_does(count):
    outs, lses = parts(count, dtype=torch.bfloat16)
    out, lse = tilewise.merge(
        [x.float().numpy().astype(ml_dtypes.bfloat16) for x in outs], [x.numpy() for x in lses]
    )
    expected = tilewise.merge(outs, lses)
    assert out.dtype == ml_dtypes.bfloat16
    assert np.array_equal(out.astype(np.float32), expected[0].float().numpy())
    assert np.array_equal(lse, expected[1].numpy())


def test_opcheck_and_compile(device):
    outs, lses = parts(2, device, torch.float16)
    torch.library.opcheck(torch.ops.tilewise.merge, (outs, lses, True))
    compiled = torch.compile(tilewise.merge, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_function(compiled(outs, lses), by_definition(outs, lses), outs + lses)


OUT, LSE = torch.ones(1, 3, 2, 8), torch.ones(1, 2, 3)


@pytest.mark.parametrize(
    ("outs", "lses", "error", "start"),
    [
        ([], [], ValueError, "outs and lses have 0 and 0 parts"),
        ([OUT, OUT], [LSE], ValueError, "outs and lses have 2 and 1 parts"),
        ([1.0], [LSE], TypeError, r"outs\[0\] is a float"),
        ([OUT], [LSE.numpy()], TypeError, r"lses\[0\] is a ndarray"),
        ([OUT, OUT[:, :2]], [LSE, LSE], ValueError, r"outs\[1\] has shape"),
        ([OUT], [LSE.mT], ValueError, r"lses\[0\] has shape"),
    ],
)
def test_malformed_arguments(outs, lses, error, start):
    with pytest.raises(error, match=f"^{start}"):
        tilewise.merge(outs, lses)
