"""PyTorch's machinery sees Tilewise as it sees its own operators."""

import io

import pytest
import torch
from caches import FP8, Pages, normal
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint
from unfused import assert_close, assert_same_function, leaves, unfused

import tilewise
import tilewise.ops
from tilewise import flash_attn

# Inductor uses it. Where there is a GPU, even torch.compiler.reset imports Inductor.


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def operands(length, device, dtype=torch.float16, d=16, dv=24):
    """K is contiguous and V transposed, which a careless fake kernel would copy."""
    shapes = (2, length, 3, d), (2, length, 3, d), (2, 3, length, dv)
    q, k, v = leaves(*shapes, device=device, dtype=dtype)
    return q, k, v.detach().transpose(1, 2).requires_grad_()


@pytest.mark.parametrize("kind", ["learned", "odd", "packed"])
def test_opcheck(any_layout_device, kind):
    device = any_layout_device
    inputs = operands(9, device, **({"d": 7, "dv": 5} if kind == "odd" else {}))
    options = {"causal": True, "deterministic": True}
    if kind == "learned":
        bias, sinks = leaves((3, 1, 9), 3, device=device, dtype=torch.float32)
        options.update(bias=bias, sinks=sinks, window_left=4, float32_results=True)
    if kind == "packed":
        starts = torch.tensor([0, 2, 8], dtype=torch.int32, device=device)
        inputs = [x[0].detach().requires_grad_() for x in inputs]
        options.update(cu_seqlens_q=starts, cu_seqlens_k=starts, max_seqlen_q=6, max_seqlen_k=6)
    torch.library.opcheck(torch.ops.tilewise.attention, inputs, options)

    inputs = [x.detach() for x in inputs]
    options = {name: x.detach() if torch.is_tensor(x) else x for name, x in options.items()}
    out, lse = torch.ops.tilewise.attention(*inputs, **options)
    arguments = torch.randn_like(out), torch.randn_like(lse), *inputs, out, lse, kind == "learned"
    torch.library.opcheck(torch.ops.tilewise.attention_backward, arguments, options)


def test_opcheck_on_a_paged_cache(device):
    q, k, v, new = normal((2, 1, 4, 16), *[(2, 32, 2, 16)] * 2, (2, 1, 2, 16), device=device)
    k, v, table, lengths = Pages(k, v, [32, 32]).arguments
    options = {"page_table": table, "kv_lengths": lengths - 5}
    torch.library.opcheck(torch.ops.tilewise.attention, (q, k, v), options)
    torch.library.opcheck(torch.ops.tilewise.append, (new, -new, k, v), options)


@pytest.mark.parametrize(
    ("device", "quantised"), [("cpu", "kv"), ("cuda", "kv"), ("cuda", "qkv")], indirect=["device"]
)
def test_opcheck_on_fp8(device, quantised, request):
    if "q" in quantised:
        request.getfixturevalue("fp8_queries")
    inputs = normal(*[(2, 9, 2, 64)] * 3, device=device)
    inputs = [x.to(FP8) if name in quantised else x for name, x in zip("qkv", inputs, strict=True)]
    scales = {f"{name}_scale": torch.rand(2, device=device) for name in quantised}
    # PyTorch's check of the schema cannot compare fp8 tensors.
    checks = "test_faketensor", "test_aot_dispatch_dynamic"
    torch.library.opcheck(torch.ops.tilewise.attention, inputs, scales, test_utils=checks)


@pytest.mark.parametrize(
    ("cache_dtype", "backend"), [(torch.float16, "inductor"), (FP8, "aot_eager")]
)
def test_a_compiled_step_appends_and_attends(device, cache_dtype, backend):
    scales = {}
    if cache_dtype == FP8:
        scales = {"k_scale": 0.5, "v_scale": torch.full((2,), 0.25, device=device)}

    def step(q, k, v, k_pages, v_pages, table, lengths):
        tilewise.append(k, v, k_pages, v_pages, lengths, page_table=table, **scales)
        return tilewise.attention_paged(q, k_pages, v_pages, table, lengths, causal=True, **scales)

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=backend)
    for tokens, stance in ((5, "default"), (7, "fail_on_recompile")):
        new = normal((3, tokens, 4, 32), *[(3, tokens, 2, 32)] * 2, device=device)
        old = (x.to(cache_dtype) for x in normal(*[(3, 96, 2, 32)] * 2, device=device))
        ours = Pages(*old, [96, 20, 9]).arguments
        eager = [x.clone() for x in ours]
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(*new, *ours), step(*new, *eager))
        for found, expected in zip(ours[:2], eager, strict=False):
            assert torch.equal(found.view(torch.uint8), expected.view(torch.uint8))


def dense(q, k, v):
    length = q.shape[1]
    return tilewise.attention(q, k, v, window=(length // 2, 0), q_offset=length - 130, scale=0.2)


def packed(q, k, v):
    length = q.shape[1]
    starts = torch.arange(3, device=q.device) * length
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return flash_attn.flash_attn_varlen_func(q, k, v, starts, starts, length, length, causal=True)


def with_lists(q, k, v):
    return tilewise.attention(2 * q, k, v, kv_lengths=[9, 99], sinks=[0, 1, 2], return_lse=True)


def through_sdpa(q, k, v):
    return tilewise.sdpa(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True)


# Inductor trusts the fake kernels' strides. It is given nothing else to compile, which is slow.
@pytest.mark.parametrize(
    ("function", "backend"),
    [
        (dense, "inductor"),
        (packed, "aot_eager"),
        (with_lists, "aot_eager"),
        (through_sdpa, "aot_eager"),
    ],
)
def test_one_graph_serves_every_length(device, function, backend):
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    for length, stance in ((128, "default"), (129, "fail_on_recompile")):
        inputs = operands(length, device)
        with torch.compiler.set_stance(stance):
            assert_same_function(compiled(*inputs), function(*inputs), inputs)


def test_compiled_dropout_follows_manual_seed(device):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def twice(q, k, v):
        return [tilewise.attention(q, k, v, dropout=0.5) for _ in range(2)]

    inputs = operands(9, device)
    torch.manual_seed(1)
    first, second = twice(*inputs)
    assert not torch.equal(first, second)
    assert not torch.equal(first, twice(*inputs)[0])
    torch.manual_seed(1)
    assert torch.equal(first, twice(*inputs)[0])


def test_an_exported_program_can_be_saved_and_loaded():
    class Layer(torch.nn.Module):
        def forward(self, x):
            return tilewise.attention(x, x, x, window=(x.shape[1] - 3, 0))

    shapes = {"x": {1: torch.export.Dim("length", min=4)}}
    program = torch.export.export(Layer(), (torch.randn(2, 5, 3, 8),), dynamic_shapes=shapes)
    file = io.BytesIO()
    torch.export.save(program, file)
    x = torch.randn(2, 11, 3, 8)
    assert torch.equal(torch.export.load(file).module()(x), Layer()(x))


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast(device, compiled):
    def attend(q, k, v, bias):
        with torch.autocast(device, torch.float16):
            return tilewise.attention(q, k, v, bias=bias)

    q, k, v = operands(9, device, torch.float32)
    (bias,) = leaves((9, 9), device=device, dtype=torch.float32)
    run = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
    out = run(q, k, v.detach().half(), bias)
    assert torch.equal(out, tilewise.attention(q.half(), k.half(), v.half(), bias=bias))
    assert [x.dtype for x in grad(out.sum(), (q, bias))] == [torch.float32] * 2


@pytest.mark.parametrize(
    ("own", "lower"), [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)]
)
def test_under_autocast_the_lowest_bias_still_hides(own, lower):
    bias = torch.full((3,), torch.finfo(own).min, dtype=own)
    with torch.autocast("cpu", lower):
        assert not tilewise.attention(*operands(3, "cpu", own), bias=bias).any()


def test_autocast_leaves_float64_alone():
    with torch.autocast("cpu"):
        assert tilewise.attention(*operands(3, "cpu", torch.float64)).dtype == torch.float64


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_dropout(device, reentrant):
    def layer(q, k, v):
        return tilewise.attention(q, k, v, dropout=0.5, deterministic=True).square()

    gradients = []
    for run in (layer, lambda *inputs: checkpoint(layer, *inputs, use_reentrant=reentrant)):
        torch.manual_seed(1)
        inputs = operands(9, device)
        run(*inputs).sum().backward()
        gradients.append([x.grad for x in inputs])
    assert all(map(torch.equal, *gradients))


def test_meta_and_fake_tensors_give_shapes():
    out, lse = tilewise.attention(*(x.detach() for x in operands(9, "meta")), return_lse=True)
    assert (out.shape, lse.shape, lse.dtype) == ((2, 9, 3, 24), (2, 3, 9), torch.float32)
    with torch._subclasses.FakeTensorMode():
        x = torch.empty(2, 9, 3, 16)
        assert tilewise.attention(x, x, x).shape == x.shape


def test_one_meta_tensor_among_real_ones_is_refused():
    q, k, v = operands(9, "cpu")
    lse, new = torch.zeros(2, 3, 9), k.detach()
    with pytest.raises(tilewise.Unsupported, match=r"^alibi_slopes is on meta"):
        tilewise.attention(q, k, v, alibi_slopes=torch.ones(3, device="meta"))
    with pytest.raises(tilewise.Unsupported, match=r"^lses\[1\] is on meta"):
        tilewise.merge([q, k], [lse, lse.to("meta")])
    with pytest.raises(tilewise.Unsupported, match=r"^k is on meta"):
        tilewise.append(new.to("meta"), new, new.clone(), new.clone(), [9, 9])


def test_a_trace_records_the_call():
    def attend(x):
        return tilewise.attention(x, x, x)

    graph = torch.fx.experimental.proxy_tensor.make_fx(attend)(torch.randn(1, 4, 2, 8))
    x = torch.randn(1, 4, 2, 8, dtype=torch.float64)
    assert_close(graph(x), unfused(x, x, x)[0])


def test_a_trace_takes_a_scale_that_comes_from_a_symbolic_size():
    def attend(x):
        return tilewise.attention(x, x, x, scale=1 / x.shape[3])

    x = torch.randn(1, 4, 2, 8)
    graph = torch.fx.experimental.proxy_tensor.make_fx(attend, tracing_mode="symbolic")(x)
    assert_close(graph(x), unfused(x, x, x, scale=0.125)[0])


def test_a_cuda_graph_holds_both_passes(gpu_backend):
    inputs = operands(300, "cuda", d=64, dv=64)

    def step():
        out = tilewise.attention(*inputs, causal=True, deterministic=True, backend=gpu_backend)
        return out.detach(), *grad(out.square().sum(), inputs)

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            captured = step()
        inputs[0].detach().normal_()
        graph.replay()
        assert all(map(torch.equal, captured, step()))
