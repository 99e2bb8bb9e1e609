"""Whatever intercepts, transforms or counts PyTorch's attention treats tilewise.sdpa the same.

test_distributed.py has DTensor and context_parallel.
"""

import functools

import pytest
import torch
from handover import never_hands_over, warns_once
from torch.autograd import forward_ad, grad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode
from unfused import assert_close, assert_same_function, leaves

import tilewise

SHAPE = 2, 4, 16, 8


@pytest.fixture(autouse=True)
def _nothing_compiled():
    with never_hands_over():
        torch.compiler.reset()
        yield


def operands(device="cpu"):
    return leaves(
        *[SHAPE] * 3, device=device, dtype=torch.float32 if device == "cpu" else torch.half
    )


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="eager")


def call_doubling(function, arguments, keywords):
    result = function(*arguments, **keywords or {})
    return 2 * result if function is scaled_dot_product_attention else result


class DoublingMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return call_doubling(function, args, kwargs)


class DoublingTensor(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return call_doubling(function, args, kwargs)


class Tagged(torch.Tensor):
    pass


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.operators.append(str(function))
        return function(*args, **kwargs or {})


def under_a_function_mode(sdpa, *inputs):
    with DoublingMode():
        return sdpa(*inputs)


def with_a_subclass_as_key(sdpa, q, k, v):
    return sdpa(q, k.as_subclass(DoublingTensor), v)


def with_a_subclass_as_mask(sdpa, q, k, v):
    return sdpa(q, k, v, q.new_zeros(16, 16).as_subclass(DoublingTensor))


def type_of_a_subclass_result(sdpa, q, k, v):
    return type(sdpa(q.as_subclass(Tagged), k, v)) is Tagged


def operators_that_a_dispatch_mode_sees(sdpa, *inputs):
    with Recorder() as recorder:
        grad(sdpa(*inputs).sum(), inputs)
    return [name.encode() for name in recorder.operators]


def flops(sdpa, *inputs):
    with FlopCounterMode(display=False) as counter:
        grad(sdpa(*inputs, dropout_p=0.5).sum(), inputs)
    assert counter.get_total_flops() > 0
    return counter.get_total_flops()


def operators_that_selective_checkpointing_saves(sdpa, *inputs):
    saved = []

    def policy(context, operator, *arguments, **keywords):
        if "scaled_dot_product" in str(operator) and not context.is_recompute:
            saved.append(str(operator).encode())
        return "scaled_dot_product" in str(operator)

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    grad(checkpoint(sdpa, *inputs, use_reentrant=False, context_fn=contexts).sum(), inputs)
    assert saved
    return saved


def gradient_penalty(sdpa, *inputs, kernels=(SDPBackend.MATH,)):
    with sdpa_kernel(list(kernels), set_priority=True):
        out = sdpa(*inputs, is_causal=True)
    (d_q,) = grad(out.square().sum(), inputs[0], create_graph=True)
    return grad(d_q.square().sum(), inputs)


def with_math_before_flash(sdpa, *inputs):
    with sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], set_priority=True):
        return sdpa(*inputs)


def vmap(sdpa, q, k, v):
    return torch.vmap(sdpa, (0, None, None))(torch.stack([q, -q]), k, v)


def gradient_for_each_sample(sdpa, *inputs):
    return torch.vmap(torch.func.grad(lambda *qkv: sdpa(*qkv).square().sum()))(*inputs)


def jvp(sdpa, *inputs):
    """PyTorch has forward derivatives where it chooses its math backend, as for two axes."""
    inputs = tuple(x[0, 0] for x in inputs)
    return torch.func.jvp(sdpa, inputs, inputs[::-1])


def dual_numbers(sdpa, q, k, v):
    with forward_ad.dual_level():
        q, k, v = (x[0, 0] for x in (q, k, v))
        return tuple(forward_ad.unpack_dual(sdpa(forward_ad.make_dual(q, v), k, v)))


def jit_trace(sdpa, q, k, v):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no torch.jit.trace")
    traced = torch.jit.trace(lambda *qkv: sdpa(*qkv), (q, k, v), check_trace=False)
    return traced(q[:1, :, :5], k[:1], v[:1])


def fx_trace(sdpa, *inputs):
    return torch.fx.symbolic_trace(lambda q, k, v: sdpa(q, k, v, is_causal=True))(*inputs)


def with_the_function_replaced(sdpa, *inputs):
    def doubling(*arguments, **keywords):
        return call_doubling(scaled_dot_product_attention, arguments, keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(functional, "scaled_dot_product_attention", doubling)
        return sdpa(*inputs)


def pytorch(*arguments, **keywords):
    return functional.scaled_dot_product_attention(*arguments, **keywords)


@pytest.mark.parametrize(
    ("scenario", "reason"),
    [
        (under_a_function_mode, "function mode DoublingMode"),
        (with_a_subclass_as_key, "is a DoublingTensor"),
        (with_a_subclass_as_mask, "is a DoublingTensor"),
        (type_of_a_subclass_result, "is a Tagged"),
        (operators_that_a_dispatch_mode_sees, "dispatch mode Recorder"),
        (flops, "dispatch mode _FlopCounterMode"),
        (gradient_penalty, "sdpa_kernel"),
        (with_math_before_flash, "sdpa_kernel"),
        (vmap, "torch.func"),
        (gradient_for_each_sample, "torch.func"),
        (jvp, "torch.func"),
        (dual_numbers, "forward-mode"),
        (jit_trace, "jit.trace"),
        (fx_trace, "is a Proxy"),
        (with_the_function_replaced, "has been replaced"),
        (operators_that_selective_checkpointing_saves, "selective checkpointing"),
    ],
)
def test_an_intercepted_call_gives_what_pytorch_gives(device, scenario, reason):
    inputs = operands(device)
    # On Hopper, PyTorch's first call in a process overwrites the order that sdpa_kernel has set.
    pytorch(*inputs)
    expected = scenario(pytorch, *inputs)
    with warns_once(reason):
        found = [scenario(tilewise.sdpa, *inputs) for _ in range(2)][1]
    if isinstance(expected, list):
        assert found == expected
    else:
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("scenario", "reason"),
    [
        (under_a_function_mode, "function mode DoublingMode"),
        (with_math_before_flash, "sdpa_kernel"),
        (gradient_for_each_sample, "torch.func"),
    ],
)
def test_an_intercepted_call_inside_compiled_code(scenario, reason):
    inputs = [x.detach() for x in operands()]
    with warns_once(reason):
        found = compiled(lambda *qkv: scenario(tilewise.sdpa, *qkv))(*inputs)
    assert torch.equal(found, scenario(pytorch, *inputs))


def test_compiled_code_notices_a_later_replacement():
    inputs, sdpa = operands(), compiled(tilewise.sdpa)
    plain = sdpa(*inputs)
    with warns_once("has been replaced"):
        assert_close(with_the_function_replaced(sdpa, *inputs), 2 * plain)


def test_compiled_code_hands_over_a_subclass():
    q, k, v = (x.detach() for x in operands())
    k = k.as_subclass(DoublingTensor)
    with warns_once("is a DoublingTensor"):
        assert torch.equal(compiled(tilewise.sdpa)(q, k, v), compiled(pytorch)(q, k, v))


def negating_wrapper(query, *arguments, **keywords):
    return tilewise.sdpa(-query, *arguments, **keywords)


@pytest.mark.parametrize("run", [pytorch, compiled(pytorch)], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("replacement", "sign"),
    [(tilewise.sdpa, 1), (functools.partial(tilewise.sdpa), 1), (negating_wrapper, -1)],
    ids=["itself", "partial", "wrapper"],
)
def test_sdpa_can_be_installed_in_torch_nn_functional(monkeypatch, run, replacement, sign):
    q, k, v = operands()
    expected = tilewise.sdpa(sign * q, k, v)
    monkeypatch.setattr(functional, "scaled_dot_product_attention", replacement)
    assert torch.equal(run(q, k, v), expected)
    with sdpa_kernel(SDPBackend.MATH), warns_once("sdpa_kernel"):
        assert_close(pytorch(q, k, v), expected)


def test_a_default_device_or_a_flash_kernel_keeps_the_call(device):
    inputs = operands(device)
    expected = tilewise.sdpa(*inputs)
    with torch.device(device), sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        assert torch.equal(tilewise.sdpa(*inputs), expected)
        assert torch.equal(compiled(tilewise.sdpa)(*inputs), expected)


class Layer(torch.nn.Module):
    def forward(self, q, k, v):
        return tilewise.sdpa(q, k, v, is_causal=True)


@pytest.mark.parametrize(
    "trace",
    [
        lambda inputs: torch.export.export(Layer(), inputs, strict=False).module(),
        lambda inputs: torch.export.export(Layer(), inputs, strict=True).module(),
        lambda inputs: make_fx(Layer(), tracing_mode="symbolic")(*inputs),
    ],
    ids=["export", "strict export", "make_fx"],
)
def test_pytorchs_tracers_record_tilewises_operator(trace):
    graph = trace(tuple(x.detach() for x in operands()))
    assert "tilewise.attention" in graph.code
    inputs = operands()
    assert_same_function(graph(*inputs), pytorch(*inputs, is_causal=True), inputs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_ordinary_checkpointing_keeps_the_call(reentrant):
    inputs = operands()
    checkpoint(tilewise.sdpa, *inputs, use_reentrant=reentrant).square().sum().backward()
    assert_close([x.grad for x in inputs], grad(pytorch(*inputs).square().sum(), inputs))


def test_batched_gradients():
    inputs, cotangents = operands(), torch.randn(3, *SHAPE)
    found, expected = (
        grad(sdpa(*inputs), inputs, cotangents, is_grads_batched=True)
        for sdpa in (tilewise.sdpa, pytorch)
    )
    assert_close(found, expected)


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.float32, torch.float16])
def test_autocast_gives_pytorchs_type(device, mask_dtype):
    q, k, v = leaves(*[SHAPE] * 3, device=device, dtype=torch.float32)
    mask = torch.randn(16, 16, device=device).relu().to(mask_dtype)
    with torch.autocast(device, torch.float16):
        found, expected = (sdpa(q, k.half(), v, mask) for sdpa in (tilewise.sdpa, pytorch))
    assert found.dtype == expected.dtype == torch.float16
    assert_close(found, expected)


def test_a_compiled_causal_bias_keeps_the_call():
    q, k, v = operands()
    bias = causal_lower_right(5, 16)
    found = compiled(tilewise.sdpa)(q[:, :, :5], k, v, bias)
    assert_close(found, pytorch(q[:, :, :5], k, v, bias))


def test_a_seed_drawn_outside_compiled_code_survives_a_memory_budget():
    """Under a budget, PyTorch may draw a compiled graph's random numbers again for the backward
    pass. The manual advises this instead."""

    def attend(q, v, seed):
        return tilewise.attention(q, q, v, dropout=0.5, seed=seed)

    q, identity = torch.zeros(1, 32, 1, 32), torch.eye(32)[None, :, None].requires_grad_()
    with torch._functorch.config.patch(activation_memory_budget=0):
        weights = torch.compile(attend, backend="aot_eager")(q, identity, torch.randint(2**62, ()))
    assert_close(grad(weights, identity, identity)[0][0, :, 0], weights[0, :, 0].T)


def test_a_second_derivative_raises_and_names_the_cure():
    with pytest.raises(tilewise.Unsupported, match=r"second derivatives.*sdpa_kernel"):
        gradient_penalty(tilewise.sdpa, *operands(), kernels=[SDPBackend.FLASH_ATTENTION])
