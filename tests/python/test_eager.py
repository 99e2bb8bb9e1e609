"""An eager training call bypasses the dispatcher, unless something is watching operators."""

import functools
import itertools
import weakref

import pytest
import torch
from torch.autograd import grad
from torch.utils._python_dispatch import TorchDispatchMode
from unfused import assert_close, assert_same_function, leaves, unfused

import tilewise
import tilewise.ops
from tilewise._native import call
from tilewise._native.launch import Pass
from tilewise._native.options import OPTIONS


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.add(op.name())
        return op(*args, **(kwargs or {}))


def test_both_routes_give_the_same_bits(any_layout_device):
    shapes = *[(2, 9, 2, 12)] * 3, (2, 1, 9), 2
    q, k, v, bias, sinks = inputs = leaves(*shapes, device=any_layout_device)
    options = {
        "bias": bias,
        "sinks": sinks.float(),
        "dropout": 0.3,
        "seed": 1,
        "deterministic": True,
    }
    eager = tilewise.attention(q, k, v, return_lse=True, **options)
    assert eager[0].grad_fn.name() == "TilewiseAttentionBackward"
    dispatched = torch.ops.tilewise.attention(q, k, v, **options)
    found, expected = (
        (out, lse, *grad(out.sum() + lse.sum(), inputs, retain_graph=True))
        for out, lse in (eager, dispatched)
    )
    assert all(map(torch.equal, found, expected))
    with Recorder() as recorder:
        watched = grad(eager[0].sum() + eager[1].sum(), inputs)
    assert "tilewise::attention_backward" in recorder.names
    assert all(map(torch.equal, watched, expected[2:]))


@pytest.mark.parametrize("head_size", [16, 7])
def test_a_repeated_step_is_not_planned_again(any_layout_device, head_size, monkeypatch):
    for _ in range(2):
        inputs = leaves(*[(2, 9, 2, head_size)] * 3, device=any_layout_device)
        found = tilewise.attention(*inputs, causal=True)
        assert_same_function(found, unfused(*inputs, causal=True)[0], inputs)
        monkeypatch.setattr("tilewise._native.launch.plan", None)


def test_batched_gradients_go_through_the_operator():
    inputs = leaves(*[(1, 3, 1, 4)] * 3, dtype=torch.float64)
    out = tilewise.attention(*inputs)
    d_outs = torch.randn(2, *out.shape, dtype=out.dtype)
    one_by_one = [grad(out, inputs[0], d_out, retain_graph=True)[0] for d_out in d_outs]
    assert torch.equal(
        grad(out, inputs[0], d_outs, is_grads_batched=True)[0], torch.stack(one_by_one)
    )


def test_sdpa_trains_without_views_of_its_arguments_or_result():
    inputs = leaves(*[(2, 3, 9, 8)] * 3, dtype=torch.float64)
    found = tilewise.sdpa(*inputs, is_causal=True)
    edges = zip(found.grad_fn.next_functions, inputs, strict=True)
    assert [x.variable is leaf for (x, _), leaf in edges] == [True] * 3
    assert found.transpose(1, 2).is_contiguous()
    expected = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
    with Recorder():  # The backward pass then takes the operator, which needs the other layout.
        watched = grad(found.sum(), inputs, retain_graph=True)
    torch.testing.assert_close(watched, grad(expected.sum(), inputs, retain_graph=True))
    assert_same_function(found, expected, inputs)


def test_a_repeated_backward_pass_reads_its_own_tensors(any_layout_device, monkeypatch):
    for lengths in ([9, 4], [2, 7]):
        *operands, bias = inputs = leaves(*[(2, 9, 2, 16)] * 3, (2, 9, 9), device=any_layout_device)
        options = {"bias": bias, "kv_lengths": lengths}
        found = tilewise.attention(*operands, return_lse=True, **options)
        assert_same_function(found, unfused(*operands, **options), inputs)
        monkeypatch.setattr(call, "backward", None)


def test_backward_passes_of_one_forward_pass_are_kept_apart(any_layout_device):
    inputs = leaves(*[(2, 9, 2, 16)] * 3, device=any_layout_device)
    found, expected = tilewise.attention(*inputs, return_lse=True), unfused(*inputs)
    storage = torch.randn(1 + found[0].numel()).to(found[0])
    d_outs = [
        storage[:-1].view_as(found[0]),
        storage[1:].view_as(found[0]),  # Not aligned.
        storage[:-1].view(2, 2, 9, 16).transpose(1, 2),
        storage[0].expand_as(found[0]),
    ]
    for d_out, results in itertools.product(2 * d_outs, (1, 2)):
        incoming = [d_out, torch.randn_like(found[1])][:results]
        exact = [x.double() for x in incoming]
        assert_close(
            grad(found[:results], inputs, incoming, retain_graph=True),
            grad(expected[:results], inputs, exact, retain_graph=True),
        )


def test_a_repeated_backward_pass_follows_deterministic_algorithms(monkeypatch):
    inputs, flags, launch = leaves(*[(1, 5, 1, 8)] * 3), [], Pass.launch
    loss = tilewise.attention(*inputs).sum()
    monkeypatch.setattr(
        Pass, "launch", lambda *x: flags.append(x[0].prepared.args.flags) or launch(*x)
    )
    wanted = [False, True, False, True]
    try:
        for deterministic in wanted:
            torch.use_deterministic_algorithms(deterministic)
            grad(loss, inputs, retain_graph=True)
    finally:
        torch.use_deterministic_algorithms(False)
    assert [bool(x & OPTIONS["deterministic"].flag) for x in flags] == wanted


def test_a_repeated_backward_pass_shows_a_subclass_the_operator():
    seen = []

    class Watching(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    inputs = leaves(*[(1, 5, 1, 8)] * 3)
    for kind in (torch.Tensor, Watching):
        unpack = functools.partial(torch.Tensor.as_subclass, cls=kind)
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
            loss = tilewise.attention(*inputs).sum()
        grad(loss, inputs)
    assert torch.ops.tilewise.attention_backward.default in seen


def test_the_cached_passes_keep_no_tensor_alive(any_layout_device):
    def step():
        *operands, bias = inputs = leaves(*[(2, 9, 2, 16)] * 3, (2, 9, 9), device=any_layout_device)
        out = tilewise.attention(*operands, bias=bias)
        d_out = torch.randn_like(out)
        return [weakref.ref(x) for x in (*inputs, out, d_out, *grad(out, inputs, d_out))]

    for _ in range(2):
        references = step()
        # Autograd's thread for a GPU may hold the last gradients until it takes its next task.
        torch.ones(1, device=any_layout_device, requires_grad=True).neg().backward()
        assert [x() for x in references] == [None] * 10
