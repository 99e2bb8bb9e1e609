"""Bad arguments raise the right kind of error, with their name first."""

import re

import numpy as np
import pytest
import torch

import tilewise

X = torch.ones(2, 3, 4, 8)
WIDE = torch.ones(1, 1, 1, 600)


@pytest.mark.parametrize("function", [tilewise.attention, tilewise.explain])
@pytest.mark.parametrize(
    ("arguments", "error", "start"),
    [
        ({"q": [1.0]}, TypeError, "q is a list"),
        ({"k": X.numpy()}, TypeError, "k is a ndarray; expected a PyTorch tensor"),
        ({"v": None}, TypeError, "v is a NoneType"),
        ({"q": X.to(torch.complex64)}, TypeError, "q has type complex64"),
        ({"q": X.int()}, ValueError, "q is int32"),
        ({"k": X.to_sparse()}, TypeError, "k is sparse"),
        ({"k": X.half()}, ValueError, "k is float16; expected float32"),
        ({"q": X[0]}, ValueError, "q has shape (3, 4, 8)"),
        ({"v": X[None]}, ValueError, "v has shape (1, 2, 3, 4, 8)"),
        ({"k": X[:, :, :3]}, ValueError, "k has 3 heads"),
        ({"causal": "no"}, TypeError, "causal is 'no'"),
        ({"deterministic": None}, TypeError, "deterministic is None"),
        ({"return_lse": "no"}, TypeError, "return_lse is 'no'"),
        ({"window": 4}, TypeError, "window is 4"),
        ({"window": (1.5, 0)}, TypeError, "window[0] is 1.5"),
        ({"window": (1, -3)}, ValueError, "window_right is -3"),
        ({"window": (0, 2**64)}, ValueError, "window[1] is"),
        ({"scale": "1"}, TypeError, "scale is '1'"),
        ({"scale": float("nan")}, ValueError, "scale is"),
        ({"scale": 10**400}, ValueError, "scale is"),
        ({"softcap": -1}, ValueError, "softcap is -1"),
        ({"q_offset": 0.5}, TypeError, "q_offset is 0.5"),
        ({"q_offset": 2**40}, ValueError, "q_offset is"),
        ({"q_lengths": 2}, TypeError, "q_lengths is a int"),
        ({"q_lengths": [1, 2.5]}, TypeError, "q_lengths[1] is 2.5"),
        ({"kv_starts": torch.ones(2)}, TypeError, "kv_starts has type float32"),
        ({"kv_lengths": [1]}, ValueError, "kv_lengths has shape (1)"),
        ({"out_dtype": torch.float16}, TypeError, "out_dtype is float16"),
        ({"alibi_slopes": [1.0]}, ValueError, "alibi_slopes has shape (1)"),
        ({"sinks": ["a"] * 4}, TypeError, "sinks[0] is 'a'"),
        ({"sinks": list(torch.ones(4, requires_grad=True))}, TypeError, "sinks[0] is tensor"),
        ({"sinks": torch.ones(4) * 1j}, TypeError, "sinks has type complex64"),
        ({"k_scale": 1e60}, ValueError, "k_scale is 1e+60; expected a value that fits in float32"),
        ({"seed": 2**64}, ValueError, f"seed is {2**64}; expected a value that fits in 64 bits"),
        ({"bias": torch.ones(2, 3)}, ValueError, "bias has shape (2, 3)"),
        ({"mask": torch.ones(3)}, ValueError, "mask is float32; expected bool"),
        ({"dropout": 1}, ValueError, "dropout is 1"),
        ({"dropout": 0.1, "seed": 1.5}, TypeError, "seed is 1.5"),
        ({"backend": "fast"}, ValueError, 'backend is "fast"'),
        ({"backend": None}, TypeError, "backend is None"),
    ],
)
def test_malformed_arguments(function, arguments, error, start):
    with pytest.raises(error, match=f"^{re.escape(start)}"):
        function(**{"q": X, "k": X, "v": X, **arguments})


@pytest.mark.parametrize("slopes", [[None] * 4, ["1"] * 4, np.array(["1"] * 4)])
def test_what_numpy_would_turn_into_numbers_is_refused(slopes):
    x = X.numpy()
    with pytest.raises(TypeError, match=r"^alibi_slopes"):
        tilewise.attention(x, x, x, alibi_slopes=slopes)


@pytest.mark.parametrize(
    "lengths", [[3, 4], np.array([3, 2**32 + 1]), np.array([3, 2**63], np.uint64)]
)
def test_bad_lengths_are_reported_on_the_cpu(lengths):
    x = X.numpy()
    with pytest.raises(ValueError, match=r"^kv_lengths\[1\] is -?\d+; expected 0 to 3"):
        tilewise.attention(x, x, x, kv_lengths=lengths)


@pytest.mark.parametrize(
    ("x", "options", "reason"),
    [
        (WIDE, {}, "kokkos: q has head size 600"),
        (X, {"backend": "sm90"}, "^sm90: "),
        (X, {"mask": X[0, 0, 0, :3].bool().to("meta")}, "^mask is on meta"),
        (X, {"alibi_slopes": torch.ones(4, requires_grad=True)}, "^alibi_slopes requires grad"),
    ],
)
def test_valid_problems_that_nothing_takes(x, options, reason):
    with pytest.raises(tilewise.Unsupported, match=reason):
        tilewise.attention(x, x, x, **options)
