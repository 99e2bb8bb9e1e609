"""Autograd reaches every input, from both results, whatever the layouts."""

import math

import pytest
import torch
from torch.autograd import forward_ad, grad, gradcheck
from unfused import assert_close, assert_same_function, leaves, unfused

import tilewise

B, SQ, SK, H, HK, D = 2, 5, 7, 4, 2, 16
SHAPES = (B, SQ, H, D), (B, SK, HK, D), (B, SK, HK, D)
MASK = (torch.arange(SQ)[:, None] + torch.arange(SK)) % 3 != 0
OPTIONS = [
    {},
    {"causal": True, "scale": -0.3},
    {"window": (1, 2), "q_offset": 0},
    {"kv_starts": [2, 0], "kv_lengths": [7, 3]},
    {"softcap": 1.5, "alibi_slopes": [0.5, 0.25, 0.125, 0.0625], "mask": MASK},
]


@pytest.mark.parametrize("options", OPTIONS, ids=",".join)
def test_gradients_from_out_and_lse(device, options):
    options = {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
    inputs = leaves(*SHAPES, device=device)
    found = tilewise.attention(*inputs, return_lse=True, **options)
    assert_same_function(found, unfused(*inputs, **options), inputs)


@pytest.mark.parametrize("options", [*OPTIONS, {"dropout": 0.3, "seed": 7}], ids=",".join)
def test_gradcheck(options):
    def attend(q, k, v, bias):
        return tilewise.attention(q, k, v, bias=bias, return_lse=True, **options)

    shapes = (B, SQ, H, 3), (B, SK, HK, 3), (B, SK, HK, 2), (H, 1, SK)
    assert gradcheck(attend, leaves(*shapes, dtype=torch.float64))


@pytest.mark.parametrize("shape", [(B, H, SQ, SK), (1, H, 1, SK), (B, 1, SQ, SK), (SK,), ()])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_bias_and_sinks_get_gradients_of_their_own_shape_and_type(device, shape, dtype):
    *operands, bias, sinks = inputs = [
        *leaves(*SHAPES, device=device),
        *leaves(shape, H, device=device, dtype=dtype),
    ]
    options = {"causal": True, "q_offset": -1, "softcap": 3.0, "bias": bias, "sinks": sinks}
    found = tilewise.attention(*operands, return_lse=True, **options)
    assert_same_function(found, unfused(*operands, **options), inputs)


@pytest.mark.parametrize("learned", ["q", "k", "v", "bias", "sinks"])
def test_any_one_input_may_be_the_only_one_learned(learned):
    tensors = leaves(*SHAPES, (SQ, SK), H, dtype=torch.float32)
    names = "q", "k", "v", "bias", "sinks"
    inputs = {
        name: x.requires_grad_(name == learned) for name, x in zip(names, tensors, strict=True)
    }
    assert_same_function(tilewise.attention(**inputs), unfused(**inputs)[0], [inputs[learned]])


def test_a_loss_on_the_lse_alone(device):
    q, k, v = inputs = leaves(*SHAPES, device=device)
    *found, d_v = grad(tilewise.attention(q, k, v, return_lse=True)[1].sum(), inputs)
    assert_close(found, grad(unfused(q, k, v)[1].sum(), (q, k)))
    assert not d_v.any()


def test_a_float32_output(device):
    inputs = leaves(*SHAPES, device=device)
    out = tilewise.attention(*inputs, out_dtype=torch.float32)
    assert out.dtype == torch.float32
    assert_same_function(out, unfused(*inputs)[0], inputs)


@pytest.mark.parametrize(("d", "dv"), [(1, 1), (7, 100), (129, 40), (192, 128), (32, 64)])
def test_head_sizes_cut_from_buffers_full_of_nan(any_layout_device, d, dv):
    inputs = leaves((B, 3, H, d), (B, 3, HK, d), (B, 3, HK, dv), device=any_layout_device)
    cut = [torch.nn.functional.pad(x, (0, 3), value=math.nan)[..., :-3] for x in inputs]
    assert_same_function(tilewise.attention(*cut, return_lse=True), unfused(*inputs), inputs)


LAYOUTS = {
    "head-major": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "every second column": lambda x: x.repeat_interleave(2, 3)[..., ::2],
    "one of three packed": lambda x: torch.stack([x] * 3, 2)[:, :, 1],
    "a prefix": lambda x: torch.cat([x, x], 1)[:, : x.shape[1]],
    "one element in": lambda x: torch.cat([x.new_ones(1), x.flatten()])[1:].view(x.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("which", range(4), ids=["q", "k", "v", "d_out"])
def test_one_tensor_in_another_layout(any_layout_device, layout, which):
    tensors = leaves(*SHAPES, SHAPES[0], device=any_layout_device)

    def run(q, k, v, d_out):
        out = tilewise.attention(q, k, v, causal=True, deterministic=True)
        return out, *grad(out, tensors[:3], d_out)

    moved = [LAYOUTS[layout](x) if i == which else x for i, x in enumerate(tensors)]
    assert_close(run(*moved), run(*tensors))


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (1,), (0, 2)])
def test_an_expanded_grad_output(any_layout_device, axes):
    inputs = leaves((B, 5, 4, D), (B, 5, 1, D), (B, 5, 1, D), device=any_layout_device)
    out, expected = tilewise.attention(*inputs), unfused(*inputs)[0]
    weights = torch.randn_like(out.sum(axes, keepdim=True)).expand_as(out)
    assert_close(grad(out, inputs, weights), grad(expected, inputs, weights.double()))


@pytest.mark.parametrize("hidden", [False, -math.inf, torch.finfo(torch.float32).min])
def test_a_row_that_sees_nothing_gives_and_takes_no_gradient(device, hidden):
    q, k, v = inputs = leaves(*[(1, 2, 1, D)] * 3, device=device)
    mask = torch.tensor([[False], [True]], device=device)
    options = {"mask": mask} if hidden is False else {"bias": torch.where(mask, 0, hidden)}
    out, lse = tilewise.attention(q, k, v, return_lse=True, **options)
    gradients = grad(out.sum(), inputs)
    assert (lse[..., 0] == -math.inf).all()
    assert not out[:, 0].any()
    assert not gradients[0][:, 0].any()
    assert_close(gradients, grad(unfused(q[:, 1:], k, v)[0].sum(), inputs))


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_tensors_have_zero_gradients(device, batch, queries, keys):
    shapes = (batch, queries, H, D), (batch, keys, HK, D), (batch, keys, HK, D), (H, 1, 1), H
    *operands, bias, sinks = inputs = leaves(*shapes, device=device)
    out = tilewise.attention(*operands, bias=bias, sinks=sinks)
    for x, gradient in zip(inputs, grad(out.sum(), inputs), strict=True):
        assert torch.equal(gradient, torch.zeros_like(x))


def test_both_passes_drop_the_same_weights(device):
    q, k = leaves((1, D, 1, D), (1, D, 1, D), device=device)
    identity = torch.eye(D, device=device, dtype=q.dtype).view(1, D, 1, D).requires_grad_()
    weights = tilewise.attention(q, k, identity, dropout=0.5)
    tilewise.attention(q, k, identity, dropout=0.5)  # The generator moves on meanwhile.
    (transposed,) = grad(weights, identity, identity)
    assert 0.3 < (weights == 0).float().mean() < 0.7
    assert torch.equal(transposed == 0, weights.transpose(1, 3) == 0)
    assert_close(transposed, weights.transpose(1, 3))


def test_deterministic_gradients_repeat_bit_for_bit(device):
    length = 2048 if device == "cuda" else 200
    inputs = leaves((2, length, 8, 64), (2, length, 2, 64), (2, length, 2, 64), device=device)
    out = tilewise.attention(*inputs, causal=True, deterministic=True)
    d_out = torch.randn_like(out)
    first, *others = (grad(out, inputs, d_out, retain_graph=True) for _ in range(20))
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


def test_derivatives_that_do_not_exist_are_refused_not_zero():
    q, k, v = leaves(*SHAPES, dtype=torch.float32)
    (d_q,) = grad(tilewise.attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(tilewise.Unsupported, match="second derivatives"):
        d_q.sum().backward()
    with torch.no_grad(), forward_ad.dual_level():
        dual = torch._make_dual(q.detach(), torch.ones_like(q), level=0)
        with pytest.raises(tilewise.Unsupported, match="forward-mode"):
            tilewise.attention(dual, k, v)
