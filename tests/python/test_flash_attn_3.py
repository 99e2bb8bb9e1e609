"""FlashAttention-3's argument order and conventions."""

import math

import pytest
import torch
from caches import FP8, Pages, normal, quantised
from rotary import rotated
from unfused import assert_close, assert_same_function, leaves, unfused

import tilewise
from tilewise import flash_attn_3 as fa3

B, S, H, D = 2, 11, 4, 16


def integers(device, *rows):
    return [torch.tensor(row, dtype=torch.int32, device=device) for row in rows]


def test_the_dense_functions_take_every_argument_by_position(device):
    q, k, v = inputs = leaves((B, S, H, D), *[(B, S, 2, D)] * 2, device=device)
    expected = unfused(*inputs, window=(3, 0), scale=0.2, softcap=3.0)
    ignored = [torch.full((B, 2), 7.0, device=device)] * 3  # Descales count only for fp8.
    middle = *ignored, (3, 2), 0, 3.0
    found = fa3.flash_attn_func(q, k, v, 0.2, True, None, *middle, 3, True, True, 8, True)
    assert_same_function(found, expected, inputs, retain_graph=True)
    found = fa3.flash_attn_qkvpacked_func(
        torch.cat(inputs, 2), 0.2, True, *middle, True, H, 8, True
    )
    assert_same_function(found, expected, inputs)
    assert_close(fa3.flash_attn_qkvpacked_func(torch.stack([q, q, -q], 2)), unfused(q, q, -q)[0])


def test_a_row_that_sees_no_key_has_an_lse_of_minus_infinity(device):
    q, k = normal((B, 5, H, D), (B, 3, H, D), device=device)
    out, lse = fa3.flash_attn_func(q, k, k, causal=True, return_attn_probs=True)
    assert not out[:, :2].any()
    assert (lse[..., :2] == -math.inf).all()


def test_qv_adds_its_product_with_v_to_the_scores(device):
    q, k, v, qv = inputs = leaves(*[(B, S, H, D)] * 2, *[(B, S, H, 32)] * 2, device=device)
    scale = (D + 32) ** -0.5
    bias = scale * torch.einsum("bihd,bjhd->bhij", qv.double(), v.double())
    expected = unfused(q, k, v, scale=scale, bias=bias)[0]
    assert_same_function(fa3.flash_attn_func(q, k, v, qv=qv), expected, inputs)


@pytest.mark.parametrize("packed", ["qk", "q", "k", ""])
def test_seqused_shortens_packed_and_dense_sequences(device, packed):
    q, k, v = inputs = leaves((B, S, H, D), *[(B, 20, 2, D)] * 2, device=device)
    used_q, used_k, cu_q, cu_k = integers(device, [7, S], [20, 13], [0, S, 2 * S], [0, 20, 40])
    q_side = (q.flatten(0, 1), cu_q) if "q" in packed else (q, None)
    k_side = (k.flatten(0, 1), v.flatten(0, 1), cu_k) if "k" in packed else (k, v, None)
    arguments = q_side[0], *k_side[:2], q_side[1], k_side[2], S, 20, used_q, used_k, 0.2, True
    out, lse = fa3.flash_attn_varlen_func(*arguments, return_attn_probs=True)
    if "q" in packed:
        out, lse = out.view(B, S, H, D), lse.view(H, B, S).transpose(0, 1)
    found, expected = [], []
    for b, (rows, keys) in enumerate(zip(used_q, used_k, strict=True)):
        found += out[b, None, :rows], lse[b, None, :, :rows]
        operands = q[b, None, :rows], k[b, None, :keys], v[b, None, :keys]
        expected += unfused(*operands, causal=True, scale=0.2)
    assert_same_function(found, expected, inputs)


def test_descales_multiply_an_fp8_cache_and_divide_its_new_tokens(device):
    q, k, v = normal((B, 1, H, 64), *[(B, 32, 2, 64)] * 2, device=device)
    descales = torch.tensor([0.5, 2.0], device=device)[:, None, None] * torch.ones_like(
        q[..., 0, :2, 0]
    )
    (k_cache, k_meant), (v_cache, v_meant) = map(quantised, (k, v), descales.float())
    k_cache[:, 31], v_cache[:, 31] = 0, 0
    found = fa3.flash_attn_with_kvcache(
        *(q, k_cache, v_cache, k[:, 31:], v[:, 31:]),
        cache_seqlens=31,
        k_descale=descales[0],
        v_descale=descales[1],
    )
    assert_close(found, unfused(q, k_meant, v_meant)[0])


def test_fp8_queries_are_descaled_and_give_bf16(fp8_queries):
    inputs = [x.to(FP8) for x in normal(*[(B, 128, 2, 64)] * 3, device="cuda")]
    descales = torch.rand(3, B, 2, device="cuda") + 0.5
    found = fa3.flash_attn_func(*inputs, None, False, None, *descales)
    scales = {f"{name}_scale": x for name, x in zip("qkv", descales, strict=True)}
    assert found.dtype == torch.bfloat16
    assert torch.equal(found, tilewise.attention(*inputs, **scales))


@pytest.mark.parametrize("own_positions", [False, True])
@pytest.mark.parametrize("cache", ["dense", "chosen rows", "pages"])
def test_a_packed_step_rotates_appends_and_attends(device, cache, own_positions):
    """A chunk of prefill, a sequence with nothing to do, and one decoding token."""
    q, k, v, keys, values = normal((6, H, D), *[(6, 2, D)] * 2, *[(3, 32, 2, D)] * 2, device=device)
    starts, before, shifted, rows = integers(
        device, [0, 5, 5, 6], [14, 3, 20], [2, 0, 9], [2, 1, 0]
    )
    angles = 6 * torch.rand(32, 4, device=device, dtype=torch.float64)
    where = {"cu_seqlens_q": starts, "cu_seqlens_k_new": starts, "max_seqlen_q": 5}
    caches = keys.clone(), values.clone()
    if cache == "chosen rows":
        caches, where["cache_batch_idx"] = (keys.flip(0), values.flip(0)), rows
    if cache == "pages":
        pages = Pages(keys, values, [19, 3, 21])
        caches, where["page_table"] = (pages.k, pages.v), pages.table
    out, lse, *rest = fa3.flash_attn_with_kvcache(
        *(q, *caches, k, v, None, angles.cos().float(), angles.sin().float(), before),
        **where,
        rotary_seqlens=shifted if own_positions else None,
        causal=True,
        scheduler_metadata=fa3.get_scheduler_metadata(3, 5, 32, H, 2, D, before, page_size=16),
        return_softmax_lse=True,
    )
    assert [x.numel() for x in rest] == [0, 0]
    for b, tokens in ((0, slice(0, 5)), (2, slice(5, 6))):
        steps = torch.arange(tokens.stop - tokens.start, device=device)
        positions = (shifted if own_positions else before)[b] + steps
        all_k = torch.cat([keys[b, : before[b]], rotated(k[tokens], positions, angles, True)])
        all_v = torch.cat([values[b, : before[b]], v[tokens]])
        queries = rotated(q[tokens], positions, angles, True)
        expected = unfused(queries[None], all_k[None], all_v[None], causal=True)
        assert_close((out[None, tokens], lse[None, :, tokens]), expected, torch.float16)


def test_fp8_keys_are_rotated_on_their_way_into_the_cache(device):
    q, k, v = normal((B, 1, H, 64), *[(B, 1, 2, 64)] * 2, device=device)
    caches = torch.zeros(2, B, 16, 2, 64, device=device).to(FP8)
    cos, sin = torch.zeros(16, 32, device=device), torch.ones(16, 32, device=device)
    tables = {"rotary_cos": cos.to(FP8), "rotary_sin": sin.to(FP8), "rotary_interleaved": False}
    fa3.flash_attn_with_kvcache(q, *caches, k.to(FP8), v.to(FP8), cache_seqlens=3, **tables)
    first, second = k.to(FP8).float().chunk(2, -1)
    assert torch.equal(caches[0, :, 3:4].float(), torch.cat([-second, first], -1))


def in_chunks(size, q, k, v, **options):
    positions = torch.arange(k.shape[1] - q.shape[1], k.shape[1], device=q.device)[:, None]
    same = positions // size == torch.arange(k.shape[1], device=q.device) // size
    return unfused(q, k, v, mask=same, **options)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("keys", "size"), [(20, 1), (20, 4), (20, 99), (6, 4)])
def test_a_query_sees_only_its_own_chunk(device, keys, size, causal):
    q, k, v = inputs = leaves((B, S, H, D), *[(B, keys, 2, D)] * 2, device=device)
    options = {"causal": causal, "window_size": (2, -1), "attention_chunk": size}
    found = fa3.flash_attn_func(q, k, v, **options, return_attn_probs=True)
    expected = in_chunks(size, *inputs, causal=causal, window=(2, None))
    assert_close(found[1], expected[1], torch.float16)
    assert_same_function(found[0], expected[0], inputs)


@pytest.mark.parametrize("causal", [False, True])
def test_chunks_count_from_each_packed_sequences_first_key(device, causal):
    q, k, v = inputs = leaves((20, H, D), *[(30, 2, D)] * 2, device=device)
    cu_q, cu_k, used_q, used_k = integers(device, [0, 8, 20], [0, 21, 30], [6, 12], [19, 7])
    arguments = *inputs, cu_q, cu_k, 12, 21, used_q, used_k
    out = fa3.flash_attn_varlen_func(*arguments, causal=causal, attention_chunk=5)
    assert not out[6:8].any()
    found, expected = [], []
    for rows, keys in ((slice(0, 6), slice(0, 19)), (slice(8, 20), slice(21, 28))):
        found.append(out[None, rows])
        expected.append(in_chunks(5, q[None, rows], k[None, keys], v[None, keys], causal=causal)[0])
    assert_same_function(found, expected, inputs)


@pytest.mark.parametrize("queries", [1, S])
def test_chunks_of_a_cache_count_from_its_left_padding_and_keep_their_descales(device, queries):
    q, k, v = normal((B, queries, H, 64), *[(B, 32, 2, 64)] * 2, device=device)
    descales = torch.tensor([[0.5, 2.0], [1.0, 4.0]], device=device)
    (k_cache, k_meant), (v_cache, v_meant) = quantised(k, descales), quantised(v, descales)
    ends, firsts = integers(device, [32, 20], [3, 0])
    out, lse, *_ = fa3.flash_attn_with_kvcache(
        *(q, k_cache, v_cache),
        cache_seqlens=ends,
        cache_leftpad=firsts,
        k_descale=descales,
        v_descale=descales,
        causal=True,
        attention_chunk=6,
        return_softmax_lse=True,
    )
    for b, keys in enumerate(map(slice, firsts, ends)):
        operands = q[b, None], k_meant[b, None, keys], v_meant[b, None, keys]
        expected = in_chunks(6, *operands, causal=True)
        assert_close((out[b, None], lse[b, None]), expected, torch.float16)


def test_combine_merges_partial_results(device):
    q, k, v = normal((B, S, H, D), *[(B, 20, H, D)] * 2, device=device)
    parts = [unfused(q, *pair) for pair in zip(k.split(1, 1), v.split(1, 1), strict=True)]
    outs, lses = (torch.stack(x).float() for x in zip(*parts, strict=True))
    out, lse = fa3.flash_attn_combine(outs, lses.mT, out_dtype=torch.float16)
    assert out.dtype == torch.float16
    assert_close((out, lse.mT), unfused(q, k, v))


def test_what_no_backend_takes_is_refused_by_name():
    x, cache = torch.ones(B, 1, H, D), torch.zeros(B, 9, H, D)
    with pytest.raises(tilewise.Unsupported, match=r"^qv is given"):
        fa3.flash_attn_with_kvcache(x, cache, cache, x, x, x, cache_seqlens=0)
    assert not cache.any()
