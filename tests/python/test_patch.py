"""Under tilewise.patch(), PyTorch's own attention gives what it gave before, on our kernels."""

import functools
import itertools
import threading
import warnings

import pytest
import torch
from handover import never_hands_over, warns_once
from torch import nn
from torch.autograd import grad
from torch.nn import attention as hook
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode
from unfused import assert_close, leaves

import tilewise

SHAPE = 2, 4, 16, 8


@pytest.fixture(autouse=True)
def _left_unpatched():
    with never_hands_over():
        torch.compiler.reset()
        yield
    assert hook.current_flash_attention_impl() is None


def dtype_on(device):
    return torch.float32 if device == "cpu" else torch.float16


def with_gradients(function, inputs):
    out = function(*inputs)
    cotangent = torch.arange(out.numel(), device=out.device).cos().view(out.shape).to(out.dtype)
    return out, *grad(out, [x for x in inputs if x.requires_grad], cotangent)


def assert_unchanged(run, calls):
    """`run` gives the same values under the patch, and Tilewise takes all of its `calls`."""
    expected = run()
    with tilewise.patch() as patch:
        found = run()
    assert_close(found, expected)
    assert (patch.taken.total(), patch.handed_back) == (calls, {})
    return found, expected


def test_a_function_imported_earlier_runs_on_tilewise_until_the_patch_is_removed(device):
    q, k, v = leaves(*[(1, 2, 200, 16)] * 3, device=device, dtype=dtype_on(device))
    ours, theirs = tilewise.sdpa(q, k, v), sdpa(q, k, v)
    assert not torch.equal(ours, theirs)
    patch = tilewise.patch()
    assert torch.equal(sdpa(q, k, v), ours)
    assert hook.current_flash_attention_impl() == "tilewise"
    patch.remove()
    patch.remove()
    assert torch.equal(sdpa(q, k, v), theirs)
    assert patch.taken == {"scaled_dot_product_attention": 1}


def test_patches_nest_and_count_separately_in_every_thread():
    x = torch.randn(SHAPE)
    with tilewise.patch() as outer:
        with tilewise.patch() as inner, torch.inference_mode():
            sdpa(x, x, x)
        thread = threading.Thread(target=sdpa, args=(x, x, x))
        thread.start()
        thread.join()
    assert (inner.taken.total(), outer.taken.total()) == (1, 2)


def test_pytorchs_registry_can_undo_the_patch_and_gets_its_earlier_choice_back():
    class Handle:
        def remove(self):
            pass

    hook.register_flash_attention_impl("other", register_fn=Handle)
    hook.activate_flash_attention_impl("other")
    tilewise.patch().remove()
    assert hook.current_flash_attention_impl() == "other"
    patch = tilewise.patch()
    hook.restore_flash_attention_impl()
    sdpa(*torch.randn(3, *SHAPE))
    assert not patch.taken


LAYOUTS = {
    "contiguous": lambda x: x,
    "rows first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "sequence first": lambda x: x.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3),
    "every other row": lambda x: x[:, :, ::2],
    "one row": lambda x: x[:, :, :1],
    "three axes": lambda x: x[0],
    "five axes": lambda x: x[None],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_values_gradients_and_strides_are_pytorchs(device, layout):
    for dv, masked in itertools.product((64, 32), (False, True)):
        shapes = (2, 4, 16, 64), (2, 4, 16, 64), (2, 4, 16, dv)
        inputs = [
            LAYOUTS[layout](x) for x in leaves(*shapes, device=device, dtype=dtype_on(device))
        ]
        mask = torch.rand(inputs[0].shape[-2], inputs[1].shape[-2], device=device) < 2
        function = functools.partial(sdpa, attn_mask=mask.tril() if masked else None)
        found, expected = assert_unchanged(functools.partial(with_gradients, function, inputs), 1)
        assert found[0].stride() == expected[0].stride()


def test_the_result_for_a_contiguous_query_can_be_viewed(device):
    q = torch.randn(2, 4, 16, 64, device=device, dtype=torch.float16)
    assert_unchanged(lambda: sdpa(q, q, q).view(8, 16, 64), 1)


def test_dropout_is_taken():
    q, v = torch.zeros(1, 1, 64, 8), torch.eye(64)[None, None]
    with tilewise.patch() as patch:
        weights = sdpa(q, q, v, dropout_p=0.25)
    assert patch.taken.total() == 1
    assert weights.unique().tolist() == pytest.approx([0, 1 / 48])


def with_math(x):
    with sdpa_kernel(SDPBackend.MATH):
        (d_x,) = grad(sdpa(x, x, x).square().sum(), x, create_graph=True)
    return grad(d_x.square().sum(), x)[0]


def with_a_row_at_the_lowest_value(x):
    mask = torch.zeros(16, 16)
    mask[3] = torch.finfo(mask.dtype).min
    return with_gradients(lambda x: sdpa(x, x, x, mask), [x])[1]


def with_dropout_under_a_mode(x):
    torch.manual_seed(0)
    with FlopCounterMode(display=False):
        return sdpa(x, x, x, dropout_p=0.5)


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (lambda x: sdpa(*[x.repeat(1, 1, 1, 75)] * 3), "head size 600"),
        (lambda x: sdpa(*[x[0].repeat(1, 1, 75)] * 3), "head size 600"),
        (with_math, "sdpa_kernel"),
        (with_a_row_at_the_lowest_value, "lowest finite value"),
        (with_dropout_under_a_mode, "unfused math"),
    ],
)
def test_a_call_that_is_handed_back_is_counted_once_with_its_reason(run, reason):
    (x,) = leaves(SHAPE, dtype=torch.float32)
    expected = run(x)
    with warns_once(reason), tilewise.patch() as patch:
        assert torch.equal(run(x), expected)
    assert (patch.taken.total(), patch.handed_back.total()) == (0, 1)
    assert reason in str(patch)


@pytest.mark.parametrize("key", [torch.ones(2, 3, 16, 8), torch.ones(8), torch.ones(SHAPE).half()])
def test_malformed_arguments_raise_pytorchs_error(key):
    with pytest.raises(RuntimeError) as expected:
        sdpa(torch.ones(SHAPE), key, key)
    warnings.simplefilter("ignore")  # The call may be reported as handed back before it fails.
    with tilewise.patch(), pytest.raises(RuntimeError) as found:
        sdpa(torch.ones(SHAPE), key, key)
    assert str(found.value).splitlines()[0] == str(expected.value).splitlines()[0]


def counting_flops(*inputs):
    with FlopCounterMode(display=False) as counter:
        results = with_gradients(sdpa, inputs)
    return *results, torch.tensor(float(counter.get_total_flops()))


def saving_attention(*inputs):
    def policy(context, operator, *arguments, **keywords):
        return "scaled_dot_product" in str(operator)

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    return with_gradients(
        functools.partial(checkpoint, tilewise.sdpa, use_reentrant=False, context_fn=contexts)
        if hook.current_flash_attention_impl()
        else sdpa,
        inputs,
    )


def func_grad(*inputs):
    return torch.func.grad(lambda *qkv: sdpa(*qkv).square().sum(), (0, 1, 2))(*inputs)


@pytest.mark.parametrize("run", [counting_flops, saving_attention, func_grad])
def test_modes_and_transforms_see_pytorchs_operators_and_run_tilewises_kernels(device, run):
    inputs = leaves(*[SHAPE] * 3, device=device, dtype=dtype_on(device))
    assert_unchanged(lambda: run(*inputs), 1)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_compiled_graph_follows_the_patch_in_and_out(device, backend):
    function = torch.compile(functools.partial(sdpa, is_causal=True), backend=backend)
    inputs = leaves(*[(2, 4, 200, 16)] * 3, device=device, dtype=dtype_on(device))
    theirs = with_gradients(functools.partial(sdpa, is_causal=True), inputs)
    with tilewise.patch() as patch:
        ours = with_gradients(function, inputs)
    assert (patch.taken.total(), patch.handed_back) == (1, {})
    assert_close(ours, theirs)
    assert not any(map(torch.equal, ours, theirs))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(function(*inputs), theirs[0])
        assert_unchanged(lambda: with_gradients(function, inputs), 1)


def test_compiled_inference_with_dynamic_shapes(device):
    function = torch.compile(sdpa, backend="aot_eager", dynamic=True, fullgraph=True)
    with torch.inference_mode(), tilewise.patch() as patch:
        for rows, stance in ((17, "default"), (33, "fail_on_recompile")):
            q, k, v = (x.to(device, dtype_on(device)) for x in torch.randn(3, 2, 4, rows, 8))
            with torch.compiler.set_stance(stance):
                assert torch.equal(function(q.clone(), k.clone(), v.clone()), sdpa(q, k, v))
    assert patch.taken.total() == 4


def test_a_program_exported_under_the_patch_has_only_pytorchs_operators():
    class Layer(nn.Module):
        def forward(self, x):
            return sdpa(x, x, x)

    with tilewise.patch():
        program = torch.export.export(Layer(), (torch.randn(SHAPE),))
    assert "aten.scaled_dot_product_attention" in program.graph_module.code


FUSED = {
    "cpu": (SDPBackend.FLASH_ATTENTION, "_scaled_dot_product_flash_attention_for_cpu"),
    "flash": (SDPBackend.FLASH_ATTENTION, "_scaled_dot_product_flash_attention"),
    "efficient": (SDPBackend.EFFICIENT_ATTENTION, "_scaled_dot_product_efficient_attention"),
    "cudnn": (SDPBackend.CUDNN_ATTENTION, "_scaled_dot_product_cudnn_attention"),
}


@pytest.mark.parametrize("kind", ["plain", "causal", "biased"])
@pytest.mark.parametrize(
    ("device", "fused"),
    [("cpu", "cpu"), *(("cuda", x) for x in list(FUSED)[1:])],
    indirect=["device"],
)
def test_a_fused_operator_keeps_its_results_and_pairs_with_either_backward(device, fused, kind):
    backend, name = FUSED[fused]
    inputs = leaves((2, 4, 40, 64), *[(2, 4, 72, 64)] * 2, device=device)
    (bias,) = leaves((2, 4, 40, 72), device=device) if kind == "biased" else (None,)
    if bias is not None and fused != "efficient":
        bias = bias.detach()
    with sdpa_kernel(backend):
        try:
            torch._fused_sdp_choice(*inputs, bias)
        except RuntimeError:
            pytest.skip(f"PyTorch's {fused} kernel does not take this here")
    extra = {
        "cpu": {"attn_mask": bias},
        "flash": {},
        "efficient": {"attn_bias": bias, "compute_log_sumexp": True},
        "cudnn": {"attn_bias": bias, "compute_log_sumexp": True},
    }[fused]
    learned = [x for x in (*inputs, bias) if x is not None and x.requires_grad]
    d_out = torch.randn_like(inputs[0])

    def forward():
        return getattr(torch.ops.aten, name)(*inputs, is_causal=kind == "causal", **extra)[:2]

    def backward(results):
        return grad(results[0], learned, d_out, retain_graph=True)

    theirs = forward()
    expected = backward(theirs)
    with tilewise.patch() as patch:
        ours = forward()
        found = [backward(ours), backward(theirs)]
    assert patch.taken == {name: 1}
    assert [(x.shape, x.stride(), x.dtype) for x in ours] == [
        (x.shape, x.stride(), x.dtype) for x in theirs
    ]
    assert_close([x[:, :, :40] for x in ours], [x[:, :, :40] for x in theirs], torch.float16)
    assert not all(map(torch.equal, found[1], expected))
    for gradients in (*found, backward(ours)):
        assert_close(gradients, expected)


def test_pytorchs_backward_takes_our_rows_that_see_no_key():
    inputs = leaves(*[SHAPE] * 3, dtype=torch.float64)
    mask = torch.ones(16, 16).tril(-1).log().double()
    operator = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    theirs = operator(*inputs, attn_mask=mask)
    with tilewise.patch():
        ours = operator(*inputs, attn_mask=mask)
    assert_close(ours, theirs)
    assert_close(grad(ours[0].sum(), inputs), grad(theirs[0].sum(), inputs))


def padding(device):
    return torch.arange(9, device=device) >= torch.tensor([[9], [4], [6]], device=device)


@pytest.mark.parametrize("training", [False, True])
def test_nn_transformer_is_unchanged(device, training):
    """In inference its encoder takes the fast path, with a nested tensor."""
    # At the kink of a ReLU, one rounding would change a whole gradient.
    model = nn.Transformer(32, 4, 2, 2, 64, dropout=0.0, activation="gelu", batch_first=True)
    model.to(device, dtype_on(device)).train(training)
    source, target = leaves((3, 9, 32), (3, 7, 32), device=device, dtype=dtype_on(device))
    masks = {
        "src_key_padding_mask": padding(device),
        "tgt_mask": model.generate_square_subsequent_mask(7, device, dtype_on(device)),
    }
    with torch.set_grad_enabled(training):
        function = functools.partial(model, **masks)
        run = with_gradients if training else lambda f, inputs: f(*inputs)
        assert_unchanged(lambda: run(function, (source, target)), 6)


@pytest.mark.parametrize("masks", ["none", "padding", "causal", "both"])
@torch.no_grad()
def test_the_fast_paths_of_multihead_attention_and_the_encoder_layer(device, masks):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, device=device)
    layer.to(dtype_on(device)).eval()
    nn.init.normal_(layer.self_attn.in_proj_bias)
    x = torch.randn(3, 9, 32, device=device, dtype=dtype_on(device))
    padded = padding(device) if masks in ("padding", "both") else None
    causal = torch.ones(9, 9, device=device).triu(1).bool() if masks in ("causal", "both") else None

    def run():
        return layer(x, causal, padded), layer.self_attn(x, x, x, padded, False, causal)[0]

    assert_unchanged(run, 2)
    with tilewise.patch() as patch:
        run()
    assert list(patch.taken) == ["_native_multi_head_attention"]


@torch.no_grad()
def test_multihead_attention_that_returns_its_weights_is_handed_back():
    module, x = nn.MultiheadAttention(32, 4, batch_first=True).eval(), torch.randn(3, 9, 32)
    expected = module(x, x, x)
    with warns_once("need_weights=False"), tilewise.patch():
        assert all(map(torch.equal, module(x, x, x), expected))
