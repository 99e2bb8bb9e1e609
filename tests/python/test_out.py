"""`out=` writes the result that the call would have returned into the caller's array."""

import re

import numpy as np
import pytest
import torch
from caches import Pages, normal
from unfused import assert_close

import tilewise

X = torch.ones(2, 3, 4, 8)


def each_function(q, k, v):
    """Each takes `out`, shaped (B, S, H, Dv), and returns (out, lse)."""
    batch, rows = q.shape[:2]
    starts = [rows * b for b in range(batch + 1)]
    packed = [x.flatten(0, 1) for x in (q, k, v)]
    parts = [tilewise.attention(q, k[:, i::2], v[:, i::2], return_lse=True) for i in range(2)]
    pages = Pages(k, v, [rows] * batch).arguments

    def varlen(out=None):
        out = None if out is None else out.view(-1, *out.shape[2:])
        return tilewise.attention_varlen(
            *packed, starts, starts, rows, rows, return_lse=True, out=out
        )

    yield lambda out=None: tilewise.attention(q, k, v, return_lse=True, out=out)
    yield varlen
    yield lambda out=None: tilewise.attention_paged(q, *pages, return_lse=True, out=out)
    yield lambda out=None: tilewise.merge(*zip(*parts, strict=True), out=out)


@pytest.mark.parametrize("columns", [slice(8, 24), slice(1, 17), slice(0, 32, 2)])
def test_only_the_given_view_is_written(any_layout_device, columns):
    for function in each_function(*normal(*[(2, 16, 2, 16)] * 3, device=any_layout_device)):
        for _ in range(2):  # The second call finds the first one's preparation.
            buffer = torch.full((2, 16, 2, 32), 7.0, dtype=torch.float16, device=any_layout_device)
            expected, (result, lse) = buffer.clone(), function()
            expected[..., columns] = result.view(2, 16, 2, 16)
            found = function(buffer[..., columns])
            assert found[0].data_ptr() == buffer[..., columns].data_ptr()
            assert torch.equal(buffer, expected)
            assert torch.equal(found[1], lse)


def test_a_padded_head_size_and_float32(any_layout_device):
    q, k, v = normal(*[(2, 5, 2, 7)] * 3, device=any_layout_device)
    out = torch.empty_like(q, dtype=torch.float32)
    assert tilewise.attention(q, k, v, out=out) is out
    assert torch.equal(out, tilewise.attention(q, k, v, out_dtype=torch.float32))


@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
def test_numpy_in_either_byte_order(dtype):
    x = np.random.default_rng(0).normal(size=(1, 5, 2, 8)).astype(np.float32)
    expected, lse = tilewise.attention(x, x, x, return_lse=True)
    outs = np.zeros((2, *x.shape), dtype)
    tilewise.attention(x, x, x, out=outs[0])
    tilewise.merge([expected], [lse], out=outs[1])
    assert (outs == expected).all()
    outs.flags.writeable = False
    with pytest.raises(ValueError, match=r"^out is read-only"):
        tilewise.attention(x, x, x, out=outs[0])


@pytest.mark.parametrize("count", [2, 17])
def test_float32_parts_merge_into_bfloat16(count):
    outs, lses = torch.randn(count, 1, 3, 2, 8), torch.randn(count, 1, 2, 3)
    out = torch.empty(1, 3, 2, 8, dtype=torch.bfloat16)
    assert tilewise.merge(outs, lses, out=out)[0] is out
    assert torch.equal(out, tilewise.merge(outs, lses)[0].bfloat16())


def test_under_compile_and_autocast():
    def attend(x, out):
        with torch.autocast("cpu", torch.bfloat16):
            return tilewise.attention(x, x, x, causal=True, out=out)

    x = torch.randn(1, 5, 2, 8)
    for run in (attend, torch.compile(attend, fullgraph=True, backend="aot_eager")):
        out = torch.zeros_like(x, dtype=torch.bfloat16)
        run(x, out)
        assert_close(out, tilewise.attention(*[x.bfloat16()] * 3, causal=True).double())


def test_autograd_notices_that_a_saved_tensor_was_overwritten():
    weight, out = torch.ones(8, requires_grad=True), X.clone()
    product = weight * out
    tilewise.attention(X, X, X, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@pytest.mark.parametrize(
    ("change", "error", "start"),
    [
        ({"out": X.numpy()}, TypeError, "out is a ndarray"),
        ({"out": X[:1].clone()}, ValueError, "out has shape (1, 3, 4, 8); expected (2, 3, 4, 8)"),
        ({"out": X.half()}, TypeError, "out is float16; expected float32"),
        ({"out": X.to("meta")}, ValueError, "out is on meta; expected cpu"),
        ({"out": X}, ValueError, "out overlaps q"),
        ({"out": X[:1].clone().expand_as(X)}, ValueError, "out has strides"),
        ({"out": X.clone().requires_grad_()}, tilewise.Unsupported, "out is given, but a tensor"),
        ({"sinks": torch.ones(4, requires_grad=True)}, tilewise.Unsupported, "out is given, but"),
        (
            dict.fromkeys("qkv", X.half()) | {"out_dtype": torch.float16},
            TypeError,
            "out is float32; expected out_dtype's float16",
        ),
    ],
)
def test_a_bad_out_is_named(change, error, start):
    with pytest.raises(error, match=f"^{re.escape(start)}"):
        tilewise.attention(**{"q": X, "k": X, "v": X, "out": X.clone()} | change)
