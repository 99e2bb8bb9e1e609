"""Streams, graphs, devices and memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from caches import FP8, Pages, normal, quantised
from handover import never_hands_over
from unfused import assert_close, unfused

import tilewise


def operands(queries, keys, heads=8, head_size=64):
    return [
        torch.randn(1, n, heads, head_size, device="cuda", dtype=torch.float16)
        for n in (queries, keys, keys)
    ]


def test_work_is_ordered_on_the_current_stream(gpu_backend):
    q, k, v = operands(4096, 4096)
    with torch.cuda.stream(torch.cuda.Stream()):
        # Loading a kernel, or a stream's first allocation, may wait for the device.
        v.fill_(0)
        tilewise.attention(q, k, v, causal=True, backend=gpu_backend)
        torch.cuda.synchronize()
        torch.cuda._sleep(200_000_000)
        v.fill_(1)
        out = tilewise.attention(q, k, v, causal=True, backend=gpu_backend)
        assert not torch.cuda.current_stream().query()
        assert (out - 1).abs().max() <= 2**-10


@pytest.mark.parametrize("queries", [1, 4096])
def test_a_graph_sees_new_lengths_and_queries(gpu_backend, queries):
    q, k, v = operands(queries, 1024)
    lengths = torch.ones(1, dtype=torch.int32, device="cuda")

    def call():
        return tilewise.attention(q, k, v, kv_lengths=lengths, backend=gpu_backend)

    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call()
    for length in (1000, 3):
        lengths.fill_(length)
        q.normal_()
        graph.replay()
        assert torch.equal(out, call())


@pytest.mark.parametrize("cache_dtype", [torch.float16, FP8])
@pytest.mark.parametrize("invariant", [False, True])
def test_a_graph_of_a_decoding_step_follows_the_lengths(gpu_backend, cache_dtype, invariant):
    shapes = (2, 1, 8, 64), *[(2, 1, 2, 64)] * 2, *[(2, 4096, 2, 64)] * 2
    q, k, v, *dense = normal(*shapes, device="cuda")
    stored, scales = dense, {}
    if cache_dtype == FP8:
        if gpu_backend == "sm75":
            pytest.skip("sm75 takes no fp8")
        stored, dense = zip(*(quantised(x, 0.25) for x in dense), strict=True)
        scales = {"k_scale": 0.25, "v_scale": 0.25}
    pages = Pages(*stored, [4096, 4096])
    options = {"batch_invariant": invariant, "backend": gpu_backend, **scales}

    def step():
        tilewise.append(k, v, pages.k, pages.v, pages.lengths, page_table=pages.table, **scales)
        return tilewise.attention_paged(q, *pages.arguments, **options)

    graph = torch.cuda.CUDAGraph()
    for lengths in ([1, 1], [4000, 17], [2, 4096]):
        pages.lengths.copy_(torch.tensor(lengths))
        q.normal_()
        for new, cache in zip((k, v), dense, strict=True):
            new.normal_()
            written = quantised(new, 0.25)[1] if scales else new
            cache[[0, 1], pages.lengths - 1] = written[:, 0]
        if lengths == [1, 1]:
            step()
            with torch.cuda.graph(graph):
                out = step()
        graph.replay()
        assert_close(out, unfused(q, *dense, kv_lengths=lengths)[0])


def test_each_replay_draws_a_new_dropout_mask(gpu_backend):
    q, k, v = operands(1, 1024)
    tilewise.attention(q, k, v, dropout=0.5, backend=gpu_backend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = tilewise.attention(q, k, v, dropout=0.5, backend=gpu_backend)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(out, first)


def test_a_thread_that_has_never_used_the_gpu_may_call(gpu_backend):
    q, k, v = operands(100, 100)
    with ThreadPoolExecutor(1) as pool:
        out = pool.submit(tilewise.attention, q, k, v, backend=gpu_backend).result()
    assert torch.equal(out, tilewise.attention(q, k, v, backend=gpu_backend))


def test_mixed_devices_are_refused(gpu_backend):
    q, k, v = operands(4, 4)
    with pytest.raises(ValueError, match=r"^v is on cpu; expected (cuda|hip):0"):
        tilewise.attention(q, k, v.cpu(), backend=gpu_backend)


def test_the_current_device_is_left_alone(gpu_backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    tensors = operands(256, 256, head_size=256)
    first = tilewise.attention(*tensors, backend=gpu_backend)
    second = tilewise.attention(*(x.to("cuda:1") for x in tensors), backend=gpu_backend)
    assert torch.cuda.current_device() == 0
    torch.testing.assert_close(second.cpu(), first.cpu())


def test_a_million_tokens_need_no_extra_memory(gpu_backend):
    length = 1 << 20
    # The window keeps this quick on every backend. bench/long_context.py runs without one.
    q, k, v = operands(length, length, heads=1, head_size=128)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = tilewise.attention(q, k, v, window=(255, 0), backend=gpu_backend)
    assert torch.cuda.max_memory_allocated() - before - out.nbytes < 0.01 * 4 * out.nbytes
    weights = (k[0, -256:, 0].double() @ q[0, -1, 0].double() / 128**0.5).softmax(0)
    assert (out[0, -1, 0] - weights @ v[0, -256:, 0].double()).abs().max() < 1e-3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("head_size", [7, 64, 320, 576])
def test_sdpa_hands_nothing_over_for_its_type_or_head_size(gpu_backend, dtype, head_size):
    inputs = [x.to(dtype).requires_grad_() for x in operands(150, 200, 2, head_size)]
    with never_hands_over():
        out = tilewise.sdpa(*(x.transpose(1, 2) for x in inputs)).transpose(1, 2)
        out.square().sum().backward()
    assert_close(out, unfused(*inputs)[0])
    assert all(x.grad.isfinite().all() and x.grad.any() for x in inputs)
