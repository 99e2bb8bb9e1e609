"""A signal ends a long call on the CPU."""

import signal

import pytest
import torch

import tilewise


@pytest.fixture
def ctrl_c_soon():
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    yield lambda: signal.setitimer(signal.ITIMER_REAL, 0.3)
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, previous)


@pytest.mark.parametrize("queries", [1, 4096])
def test_ctrl_c_ends_a_call_that_would_take_hours(ctrl_c_soon, queries):
    q = torch.ones(64, queries, 1, 64)
    keys = q[:, :1].expand(-1, 1 << 28, -1, -1)  # One row, so it costs no memory.
    ctrl_c_soon()
    with pytest.raises(KeyboardInterrupt):
        tilewise.attention(q, keys, keys)
    assert tilewise.attention(q[:1], keys[:1, :9], keys[:1, :9]).allclose(q[:1])
