"""The backend's classes, driven as vLLM's model runner drives them, with vLLM's own metadata."""

import itertools
import types

import pytest
import torch
from vllm.v1.attention.backend import AttentionType, CommonAttentionMetadata

import tilewise
from tilewise.vllm import TilewiseBackend

HEADS, KV_HEADS, SIZE = 8, 2, 128
BLOCK, CAPACITY = 16, 4096
REQUESTS, TOKENS = 4, 96  # What every step is padded to.
# The new tokens of each request, step by step: prefill, mixed batches, decoding and draft tokens.
STEPS = [(96, 0, 0, 0), (1, 70, 9, 0), (1, 1, 1, 1), (5, 5, 5, 5), (0, 33, 1, 60)]
PREFIXES = 3000, 0, 700, 0

LAYERS = {
    "plain": {},
    "window and sinks": {"sliding_window": 40, "sinks": torch.linspace(-1, 3, HEADS)},
    "softcap and ALiBi": {"logits_soft_cap": 2.0, "alibi_slopes": [0.01] * HEADS},
    "fp8 cache": {"kv_cache_dtype": "fp8"},
}
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def exact(q, k, v, sliding_window=None, sinks=None, logits_soft_cap=None, alibi_slopes=None, **_):
    k, v = (x.double().repeat_interleave(HEADS // KV_HEADS, 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q.double(), k) * SIZE**-0.5
    keys = torch.arange(len(k), device=q.device)
    behind = keys[len(k) - len(q) :, None] - keys
    if logits_soft_cap:
        scores = logits_soft_cap * torch.tanh(scores / logits_soft_cap)
    if alibi_slopes:
        scores -= scores.new_tensor(alibi_slopes)[:, None, None] * behind
    scores.masked_fill_((behind < 0) | (behind >= (sliding_window or len(k))), -torch.inf)
    lse = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        lse = lse.logaddexp(sinks[:, None, None].to(lse))
    return torch.einsum("hij,jhd->ihd", (scores - lse).exp(), v)


def metadata_of(common):
    builder = TilewiseBackend.get_builder_cls()(None, ["layer"], None, common.seq_lens.device)
    return builder.build_for_cudagraph_capture(common)


def padded_metadata(device, causal=True):
    """Buffers that keep their addresses from step to step."""
    pages = torch.randperm(REQUESTS * CAPACITY // BLOCK, device=device)
    return CommonAttentionMetadata(
        query_start_loc=torch.zeros(REQUESTS + 1, dtype=torch.int32, device=device),
        query_start_loc_cpu=torch.zeros(REQUESTS + 1, dtype=torch.int32),
        seq_lens=torch.zeros(REQUESTS, dtype=torch.int32, device=device),
        num_reqs=REQUESTS,
        num_actual_tokens=TOKENS,
        max_query_len=TOKENS,
        max_seq_len=CAPACITY,
        block_table_tensor=pages.int().view(REQUESTS, -1),
        slot_mapping=torch.full((TOKENS,), -1, device=device),
        causal=causal,
    )


def captured(call):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        call()
    return graph.replay


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("settings", LAYERS.values(), ids=LAYERS)
def test_padded_steps_are_right_and_one_graph_replays_them_all(settings, layout, device):
    torch.manual_seed(0)
    settings = {n: x.to(device) if torch.is_tensor(x) else x for n, x in settings.items()}
    impl = TilewiseBackend.get_impl_cls()(HEADS, SIZE, SIZE**-0.5, KV_HEADS, **settings)
    scale = torch.tensor(1 / 32, device=device)
    layer = types.SimpleNamespace(_k_scale=scale, _v_scale=scale)
    is_fp8 = "kv_cache_dtype" in settings
    shape = (BLOCK, KV_HEADS) if layout == "NHD" else (KV_HEADS, BLOCK)
    stored = torch.uint8 if is_fp8 else torch.bfloat16
    cache = torch.zeros(REQUESTS * CAPACITY // BLOCK, *shape, 2 * SIZE, dtype=stored, device=device)
    cache = cache.transpose(1, 2) if layout == "NHD" else cache

    common = padded_metadata(device)
    slots = common.block_table_tensor[..., None] * BLOCK + torch.arange(BLOCK, device=device)
    slots = slots.flatten(1).long()
    history = torch.randn(2, REQUESTS, CAPACITY, KV_HEADS, SIZE, device=device).bfloat16()
    for request, length in enumerate(PREFIXES):
        impl.do_kv_cache_update(layer, *history[:, request], cache, slots[request, :length])
    seen = (history / scale).to(torch.float8_e4m3fn).float() * scale if is_fp8 else history

    q, out = history.new_zeros(2, TOKENS, HEADS, SIZE)
    new = history.new_zeros(2, TOKENS, KV_HEADS, SIZE)
    metadata = metadata_of(common)

    def step():
        impl.do_kv_cache_update(layer, *new, cache, metadata.slot_mapping)
        impl.forward(layer, q, *new, cache, metadata, out)

    run = captured(step) if device == "cuda" else step
    lengths = list(PREFIXES)
    for counts in STEPS:
        starts = [0, *itertools.accumulate(counts)]
        rows = list(itertools.starmap(slice, itertools.pairwise(starts)))
        common.slot_mapping.fill_(-1)
        q.normal_()
        new.fill_(torch.nan)
        for request, count in enumerate(counts):
            keys = slice(lengths[request], lengths[request] + count)
            lengths[request] += count
            common.slot_mapping[rows[request]] = slots[request, keys]
            new[:, rows[request]] = history[:, request, keys]
        common.query_start_loc.copy_(torch.tensor(starts))
        common.seq_lens.copy_(torch.tensor(lengths))
        run()
        expected = torch.cat(
            [exact(q[rows[i]], *seen[:, i, : lengths[i]], **settings) for i in range(REQUESTS)]
        )
        assert (out[: starts[-1]] - expected).norm() < 2**-8 * expected.norm()
        assert not out[starts[-1] :].any()


@pytest.mark.parametrize("device", DEVICES)
def test_an_encoder_sees_each_whole_request_and_writes_no_cache(device):
    impl = TilewiseBackend.get_impl_cls()(HEADS, SIZE, 0.1, attn_type=AttentionType.ENCODER_ONLY)
    common = padded_metadata(device, causal=False)
    common.query_start_loc.copy_(torch.arange(REQUESTS + 1) * (TOKENS // REQUESTS))
    q, k, v, out = torch.randn(4, TOKENS, HEADS, SIZE, device=device).half()
    impl.do_kv_cache_update(None, k, v, None, common.slot_mapping)
    impl.forward(None, q, k, v, None, metadata_of(common), out)
    *operands, found = (
        x.unflatten(0, (REQUESTS, -1)).transpose(1, 2).double() for x in (q, k, v, out)
    )
    expected = torch.nn.functional.scaled_dot_product_attention(*operands, scale=0.1)
    assert (found - expected).norm() < 2**-11 * expected.norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("window", "clamps"), [(None, False), (20, False), (20, True)])
def test_the_tokens_of_a_span_see_each_other(device, window, clamps):
    impl = TilewiseBackend.get_impl_cls()(HEADS, SIZE, SIZE**-0.5, KV_HEADS, sliding_window=window)
    layer = types.SimpleNamespace(use_mm_prefix=True, mm_prefix_clamp_sliding_window=clamps)
    # One span began in an earlier chunk, one is unfinished, and one lies wholly in the past.
    spans = {0: [(90, 150), (170, 230)], 1: [(3, 9)], 2: [], 3: [(2, 12)]}
    starts, lengths = [0, 75, 76, 81, 96], [200, 50, 5, 15]
    common = padded_metadata(device)
    common.mm_req_doc_ranges = spans
    common.query_start_loc_cpu, common.seq_lens_cpu_upper_bound = map(
        torch.tensor, (starts, lengths)
    )
    common.query_start_loc.copy_(common.query_start_loc_cpu)
    common.seq_lens.copy_(common.seq_lens_cpu_upper_bound)
    cache = torch.randn(
        REQUESTS * CAPACITY // BLOCK, KV_HEADS, BLOCK, 2 * SIZE, device=device
    ).half()
    q, out = torch.randn(2, TOKENS, HEADS, SIZE, device=device).half()
    impl.forward(layer, q, None, None, cache, metadata_of(common), out)

    for request, length in enumerate(lengths):
        rows = slice(*starts[request : request + 2])
        j = torch.arange(length, device=device)
        i = j[rows.start - rows.stop :, None]
        near = i - j < (window or length)
        visible = (j <= i) & near
        for first, last in spans[request]:
            visible |= (
                (first <= i) & (i <= last) & (first <= j) & (j <= last) & (near | (not clamps))
            )
        stored = cache[common.block_table_tensor[request]].transpose(0, 1).flatten(1, 2)
        operands = (x.double() for x in (q[rows].transpose(0, 1), *stored[:, :length].chunk(2, -1)))
        expected = torch.nn.functional.scaled_dot_product_attention(
            *operands, visible, enable_gqa=True
        )
        assert (out[rows].transpose(0, 1) - expected).norm() < 2**-10 * expected.norm()


def test_a_rule_of_causality_for_each_request_is_refused():
    with pytest.raises(tilewise.Unsupported, match="causal differs between requests"):
        metadata_of(padded_metadata("cpu", causal=torch.tensor([True, False, True, True])))
