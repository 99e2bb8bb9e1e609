"""Each argument reaches the library with its meaning. The C++ suite covers the kernels."""

import math
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import tilewise

B, SQ, SK, H, HK, D = 2, 9, 13, 4, 2, 16
ROW = torch.arange(SQ)[:, None]
KEY = torch.arange(SK)
AHEAD = KEY - ROW - (SK - SQ)


def operands(device="cpu", dtype=torch.float16, head_size=D, value_size=D):
    shapes = (B, SQ, H, head_size), (B, SK, HK, head_size), (B, SK, HK, value_size)
    return [torch.randn(shape).to(device, dtype) for shape in shapes]


def reference(q, k, v, visible=None, bias=0.0, scale=None):
    """PyTorch's attention in fp64."""
    bias = torch.zeros(B, H, SQ, SK, dtype=torch.float64) + bias
    if visible is not None:
        bias.masked_fill_(~visible, -math.inf)
    q, k, v = (x.cpu().double().transpose(1, 2) for x in (q, k, v))
    return scaled_dot_product_attention(q, k, v, bias, scale=scale, enable_gqa=True).transpose(1, 2)


def assert_close(found, expected, dtype=torch.float16):
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-14)
    torch.testing.assert_close(found.cpu().double(), expected, atol=tolerance, rtol=0)


def per_sequence(*values):
    return torch.tensor(values).view(B, 1, 1, 1)


SLOPES = torch.tensor([0.5, 0.25, 0.125, 0.0625])
MASK = (ROW + KEY) % 3 != 0
BIAS = (ROW * KEY % 5 / 4).float()
OPTIONS = [
    ({}, {}),
    ({"causal": True}, {"visible": AHEAD <= 0}),
    ({"causal": True, "q_offset": 0}, {"visible": KEY <= ROW}),
    ({"causal": True, "q_offset": [0, -2]}, {"visible": ROW + per_sequence(0, -2) >= KEY}),
    ({"window": (2, None)}, {"visible": AHEAD >= -2}),
    ({"window": (0, 1)}, {"visible": (AHEAD >= 0) & (AHEAD <= 1)}),
    ({"scale": 0}, {"scale": 0.0}),
    ({"scale": -0.2}, {"scale": -0.2}),
    ({"q_lengths": [9, 4]}, {"visible": per_sequence(9, 4) > ROW}),
    ({"kv_starts": (3, 0)}, {"visible": per_sequence(3, 0) <= KEY}),
    ({"kv_lengths": torch.tensor([5, 13])}, {"visible": per_sequence(5, 13) > KEY}),
    ({"alibi_slopes": SLOPES.double()}, {"bias": -SLOPES.view(H, 1, 1) * AHEAD.abs()}),
    ({"bias": BIAS, "mask": MASK}, {"bias": BIAS, "visible": MASK}),
    ({"deterministic": True, "batch_invariant": True}, {}),
]


@pytest.mark.parametrize(("options", "meaning"), OPTIONS, ids=[",".join(o) for o, _ in OPTIONS])
def test_options_mean_what_they_say(device, options, meaning):
    q, k, v = operands(device)
    options = {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
    out = tilewise.attention(q, k, v, **options)
    assert (out.device, out.dtype) == (q.device, q.dtype)
    assert_close(out, reference(q, k, v, **meaning))


def test_softcap_sinks_and_lse(device):
    q, k, v = operands(device)
    sinks = [0.0, 1.0, 2.0, 3.0]
    out, lse = tilewise.attention(
        q, k, v, softcap=2, sinks=sinks, return_lse=True, out_dtype=torch.float32
    )
    q, k, v = (x.cpu().double().repeat_interleave(H // x.shape[2], 2) for x in (q, k, v))
    logits = 2 * torch.tanh(torch.einsum("bihd,bjhd->bhij", q, k) / math.sqrt(D) / 2)
    expected = torch.logaddexp(logits.logsumexp(-1), torch.tensor(sinks).view(H, 1))
    assert (out.dtype, lse.dtype) == (torch.float32, torch.float32)
    assert_close(lse, expected)
    assert_close(out, torch.einsum("bhij,bjhd->bihd", (logits - expected[..., None]).exp(), v))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_numpy_gives_the_bits_that_torch_does(dtype):
    tensors = operands(dtype=dtype)
    name = str(dtype).removeprefix("torch.")
    numpy_dtype = np.dtype(getattr(ml_dtypes, name, name))
    arrays = [x.double().numpy().astype(numpy_dtype) for x in tensors]
    out, lse = tilewise.attention(
        *arrays, kv_lengths=np.array([5, 13]), mask=MASK.numpy(), return_lse=True
    )
    expected = tilewise.attention(*tensors, kv_lengths=[5, 13], mask=MASK)
    assert (type(out), out.dtype, lse.shape) == (np.ndarray, numpy_dtype, (B, H, SQ))
    assert np.array_equal(out.astype(np.float64), expected.double().numpy())
    assert_close(expected, reference(*tensors, visible=MASK & (per_sequence(5, 13) > KEY)), dtype)


def test_numpy_arrays_may_be_reversed_read_only_byte_swapped_or_unaligned():
    q, k, v = (x.numpy() for x in operands(dtype=torch.float32))
    expected = tilewise.attention(q, k, v)
    reversed_q = q[:, ::-1].copy()[:, ::-1]
    reversed_q.flags.writeable = False
    unaligned_v = np.frombuffer(b"\0" + v.tobytes(), v.dtype, offset=1).reshape(v.shape)
    assert np.array_equal(tilewise.attention(reversed_q, k.astype(">f4"), unaligned_v), expected)


@pytest.mark.parametrize(("head_size", "value_size"), [(1, 1), (7, 100), (129, 8), (72, 40)])
def test_odd_head_sizes_are_padded(any_layout_device, head_size, value_size):
    q, k, v = operands(any_layout_device, head_size=head_size, value_size=value_size)
    out = tilewise.attention(q, k, v)
    assert out.is_contiguous()
    assert_close(out, reference(q, k, v))


def test_views_that_a_tuned_kernel_cannot_read_are_copied(any_layout_device):
    q, k, v = operands(any_layout_device, head_size=2 * D, value_size=D + 1)
    q, k, v = q[..., ::2], k[..., 1 : D + 1], v[..., :D]
    assert_close(tilewise.attention(q, k, v), reference(q, k, v))


def test_a_repeated_call_reads_its_own_arrays(any_layout_device):
    """Calls of one layout share their arguments, but for the addresses."""
    for shift, lengths in enumerate([[5, 13], [13, 2], [1, 7]]):
        q, k, v = operands(any_layout_device)
        if shift == 2:  # The same layout, but unaligned.
            k = torch.cat([k.new_zeros(1), k.flatten()])[1:].view(k.shape)
        bias = torch.randn(SQ, SK)
        options = {"bias": bias.to(q.device), "kv_lengths": lengths, "return_lse": True}
        out, lse = tilewise.attention(q, k, v, **options)
        assert_close(out, reference(q, k, v, visible=per_sequence(*lengths) > KEY, bias=bias))
        assert torch.equal(lse, tilewise.attention(q, k, v, scale=D**-0.5, **options)[1])
    negated = torch._neg_view(v)
    assert torch.equal(tilewise.attention(q, k, v), -tilewise.attention(q, k, negated))


def test_a_repeated_call_keeps_its_backends_name():
    q, k, v = operands()
    first = tilewise.attention(q, k, v, backend="kokkos")
    litter = [f"{i:6}".encode() for i in range(10_000)]  # Takes over any string that was freed.
    assert torch.equal(tilewise.attention(q, k, v, backend="kokkos"), first), litter[0]


@pytest.mark.parametrize("axis", ["batch", "queries", "keys"])
def test_empty_tensors(device, axis):
    q, k, v = operands(device)
    q = {"batch": q[:0], "queries": q[:, :0], "keys": q}[axis]
    k, v = ({"batch": x[:0], "queries": x, "keys": x[:, :0]}[axis] for x in (k, v))
    out, lse = tilewise.attention(q, k, v, return_lse=True)
    assert out.shape == q.shape
    assert (out == 0).all()
    assert (lse == -math.inf).all()


def test_dropout_follows_its_seed_or_pytorchs_generator(device):
    q, k, v = operands(device)

    def run(**options):
        return tilewise.attention(q, k, v, dropout=0.5, **options)

    assert torch.equal(run(seed=5), run(seed=torch.tensor(5, device=device)))
    assert torch.equal(run(seed=-1), run(seed=2**64 - 1))
    assert not torch.equal(run(seed=5), run(seed=6))
    torch.manual_seed(1)
    first, second = run(), run()
    torch.manual_seed(1)
    tilewise.explain(q, k, v, dropout=0.5)
    assert torch.equal(run(), first)
    assert not torch.equal(first, second)


def test_explain_names_the_kernel_and_every_other_backends_reason():
    built = {backend.name: backend for backend in tilewise.backends()}
    assert built["kokkos"].available
    assert "cpu" in built["kokkos"].devices
    explanation = tilewise.explain(*operands(), causal=True)
    assert str(explanation).startswith("kokkos: runs kokkos_forward_")
    assert explanation.reasons.keys() == built.keys() - {"kokkos"}

    named = tilewise.explain(*operands(), backend="sm90")
    assert named.backend is None
    assert named.reasons["sm90"].startswith(("needs a CUDA device", "not in this build ("))
    assert named.reasons["kokkos"] == "would accept, but sm90 was asked for"
    assert named.launches == ()


def test_explain_lists_every_launch_of_a_split_decode():
    q, k = torch.zeros(1, 2, 8, 16), torch.zeros(1, 4096, 2, 16)
    explanation = tilewise.explain(q, k, k)
    decode, combine = explanation.launches
    assert (decode.name, combine.name) == (explanation.kernel, "split_kv_combine")
    assert (decode.packed_rows, decode.kv_splits) == (8, 16)
    assert decode.workspace_bytes == explanation.workspace_bytes > 0
    assert "GQA-packed tiles of 8 rows, up to 16 KV splits" in str(explanation)


def test_numpy_users_never_import_torch_and_nothing_is_printed():
    code = (
        "import sys, numpy, tilewise; x = numpy.ones((1, 600, 2, 8)); "
        "assert abs(tilewise.attention(x, x, x) - 1).max() < 1e-14 and 'torch' not in sys.modules"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, check=False)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")
