"""Paged caches, fp8, and appending."""

import math
import re
from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest
import torch
from caches import FP8, Pages, normal, quantised
from unfused import assert_close, unfused

import tilewise
from tilewise._frameworks import torch_tensors
from tilewise._native import call
from tilewise._native.prepared import ROWS_FIRST

H, HK, D = 4, 2, 32


@pytest.mark.parametrize("page_size", [1, 5, 16])
@pytest.mark.parametrize(
    ("queries", "options"),
    [
        (1, {}),
        (3, {"causal": True, "softcap": 2.0, "sinks": [0.0, 1, 2, 3], "kv_starts": [9, 0, 0]}),
        (70, {"window": (20, 0), "alibi_slopes": [0.1, 0.2, 0.3, 0.4]}),
    ],
)
def test_pages_are_a_dense_cache(any_layout_device, page_size, queries, options):
    shapes = (3, queries, H, D), (3, 160, HK, D), (3, 160, HK, 16)
    q, k, v = normal(*shapes, device=any_layout_device)
    lengths = [157, 0, 41]
    pages = Pages(k, v, lengths, page_size)
    found = tilewise.attention_paged(q, *pages.arguments, return_lse=True, **options)
    assert_close(found, unfused(q, k, v, kv_lengths=lengths, **options), q.dtype)


def test_prefill_and_decoding_share_a_call(device):
    starts, lengths = [0, 1, 71, 71, 75], [150, 90, 7, 4]
    q, k, v = normal((75, H, D), *[(4, 160, HK, D)] * 2, device=device)
    packing = {"cu_seqlens_q": starts, "max_seqlen_q": 70}
    out, lse = tilewise.attention_paged(
        q, *Pages(k, v, lengths).arguments, causal=True, return_lse=True, **packing
    )
    for b, (first, end) in enumerate(pairwise(starts)):
        cache = (x[None, b, : lengths[b]] for x in (k, v))
        expected = unfused(q[None, first:end], *cache, causal=True)
        assert_close([out[None, first:end], lse[None, :, first:end]], expected, q.dtype)


def test_an_unaligned_query_is_copied_but_pages_are_not(any_layout_device):
    q, k, v = normal((2, 1, H, D + 1), *[(2, 32, HK, D)] * 2, device=any_layout_device)
    q, pages = q[..., 1:], Pages(k, v, [32, 32])
    assert_close(tilewise.attention_paged(q, *pages.arguments), unfused(q, k, v)[0])

    odd = {"q": q[..., :7], "k": pages.k[..., :7], "v": pages.v[..., :7], "page_table": pages.table}
    prepared = call.prepare_forward(torch_tensors, odd, {}, False, ROWS_FIRST)
    assert {"k", "v"} <= {[*odd, "out"][x.index] for x in prepared.borrowed}


def test_under_autocast_the_pages_decide_the_type(device):
    q, k, v = normal((2, 1, H, D), *[(2, 32, HK, D)] * 2, device=device)
    pages = Pages(k, v, [32, 9])
    with torch.autocast(device, torch.bfloat16):
        out = tilewise.attention_paged(q.float(), *pages.arguments)
    assert torch.equal(out, tilewise.attention_paged(q, *pages.arguments))


def each_form(q, k, v, **options):
    """attention, attention_varlen and attention_paged, on whole sequences."""
    (batch, queries), keys = q.shape[:2], k.shape[1]
    yield tilewise.attention(q, k, v, **options)
    starts = ([n * b for b in range(batch + 1)] for n in (queries, keys))
    rows = (x.flatten(0, 1) for x in (q, k, v))
    yield tilewise.attention_varlen(*rows, *starts, queries, keys, **options).view_as(q)
    yield tilewise.attention_paged(q, *Pages(k, v, [keys] * batch).arguments, **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("queries", [1, 40])
def test_an_fp8_cache(any_layout_device, dtype, queries):
    device = any_layout_device
    q, k, v = normal((2, queries, H, D), *[(2, 80, HK, D)] * 2, device=device, dtype=dtype)
    k_scale = torch.rand(2, HK, device=device) / 50 + 0.02
    (k8, k), (v8, v) = quantised(k, k_scale), quantised(v, 0.03)
    for out in each_form(q, k8, v8, k_scale=k_scale, v_scale=0.03, causal=True):
        assert out.dtype == dtype
        assert_close(out, unfused(q, k, v, causal=True)[0])


@pytest.mark.parametrize("head_size", [64, 24])
@pytest.mark.usefixtures("fp8_queries")
def test_fp8_queries_give_bf16(head_size):
    scales = {"q_scale": 0.02, "k_scale": 0.03, "v_scale": torch.full((1,), 0.04, device="cuda")}
    inputs = normal(*[(2, 80, HK, head_size)] * 3, device="cuda")
    stored, exact = zip(*map(quantised, inputs, scales.values()), strict=True)
    out = tilewise.attention(*stored, **scales, out_dtype=torch.bfloat16)
    wide = tilewise.attention(*stored, **scales, out_dtype=torch.float32)
    assert (out.dtype, wide.dtype) == (torch.bfloat16, torch.float32)
    assert_close(out, wide)
    # At worst, every weight is rounded to fp8 in the direction of its value's sign.
    bound = torch.finfo(FP8).eps / 2 * unfused(*exact[:2], exact[2].abs())[0]
    assert ((wide - unfused(*exact)[0]).abs() <= bound).all()


@pytest.mark.parametrize("kind", ["paged", "fp8"])
def test_there_are_no_gradients(kind):
    q, k, v = normal((1, 1, H, D), *[(1, 16, HK, D)] * 2)
    q.requires_grad_()
    if kind == "paged":
        out = tilewise.attention_paged(q, k, v, [[0]], [16])
    else:
        out = tilewise.attention(q, k.to(FP8), v.to(FP8))
    with pytest.raises(tilewise.Unsupported, match=r"has no gradients"):
        out.sum().backward()


@pytest.mark.parametrize("head_size", [D, 7])
def test_append_changes_only_its_slots(device, head_size):
    k, v, both = normal(*[(2, 3, HK, head_size)] * 2, (2, 2, 9, HK, head_size), device=device)
    expected = both.clone()
    expected[0, :, 6:], expected[1, :, :3] = torch.stack([k, v], 1)
    tilewise.append(k, v, *both.unbind(1), [9, 3])
    assert torch.equal(both, expected)


def test_append_packs_pages_and_quantises(device):
    k, v = normal(*[(7, HK, D)] * 2, device=device)
    k[0, 0, :2] = torch.tensor([1e4, -1e4])
    caches = torch.zeros(2, 5, 4, HK, D, device=device).to(FP8)
    k_scale = torch.tensor([0.25, 0.5], device=device)
    places = {"page_table": [[3, 0], [-1, -1], [1, 4]], "cu_seqlens": [0, 6, 6, 7], "max_seqlen": 6}
    tilewise.append(k, v, *caches, [7, 0, 5], k_scale=k_scale, v_scale=2, **places)

    expected = torch.zeros(2, 20, HK, D, device=device)
    scaled = torch.stack([k.float() / k_scale[:, None], v.float() / 2])
    expected[:, [13, 14, 15, 0, 1, 2, 16]] = scaled.clamp(-448, 448).to(FP8).float()
    assert torch.equal(caches.float().flatten(1, 2), expected)


def test_autograd_notices_an_append():
    q, k, v = normal((1, 1, H, D), *[(1, 16, HK, D)] * 2)
    out = tilewise.attention(q.requires_grad_(), k, v)
    tilewise.append(*normal(*[(1, 1, HK, D)] * 2), k, v, [16])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("cache_dtype", [np.float16, ml_dtypes.float8_e4m3fn])
def test_numpy(cache_dtype):
    q, k, v = normal((1, 6, H, D), *[(1, 6, HK, D)] * 2)
    k, v = (x.to(FP8).half() for x in (k, v))
    caches, table = np.full((2, 3, 4, HK, D), math.nan, cache_dtype), np.array([[2, 0]])
    scales = {} if cache_dtype is np.float16 else {"k_scale": 0.5, "v_scale": np.full(HK, 0.25)}
    tilewise.append(k.numpy(), v.numpy(), *caches, [6], page_table=table, **scales)
    out = tilewise.attention_paged(q.numpy(), *caches, table, [6], causal=True, **scales)
    assert_close(torch.from_numpy(out), unfused(q, k, v, causal=True)[0])


@pytest.mark.parametrize("out_dtype", [None, "bfloat16", "float32"])
def test_fp8_queries_are_valid_but_refused_on_the_cpu(out_dtype):
    x = torch.ones(1, 2, 1, 8).to(FP8)
    meta = x.to("meta")
    out = tilewise.attention(meta, meta, meta, out_dtype=out_dtype)
    assert out.dtype == getattr(torch, out_dtype or "bfloat16")
    for fp8 in (x, np.ones(x.shape, ml_dtypes.float8_e4m3fn)):
        with pytest.raises(tilewise.Unsupported, match="kokkos: q is float8_e4m3"):
            tilewise.attention(fp8, fp8, fp8, q_scale=3, out_dtype=out_dtype)


def test_a_numpy_cache_must_be_usable_in_place():
    x = np.zeros((1, 4, 1, 8), np.float32)
    frozen, swapped = x.copy(), x.astype(x.dtype.newbyteorder())
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match=r"^v_cache is read-only"):
        tilewise.append(x, x, x.copy(), frozen, [4])
    with pytest.raises(ValueError, match=r"^k_cache is a negated, byte-swapped"):
        tilewise.append(x, x, swapped, x.copy(), [4])
    with pytest.raises(ValueError, match=r"^v is a negated, byte-swapped"):
        tilewise.attention_paged(x, x, swapped, [[0]], [4])


@pytest.mark.parametrize(
    ("table", "lengths", "start"),
    [([[0, 2]], [5], "page_table[0]"), ([[0, 1]], [9], "kv_lengths[0] is 9")],
)
def test_the_checking_mode_names_a_bad_value(device, table, lengths, start):
    q, k, v = normal((1, 1, HK, D), *[(2, 4, HK, D)] * 2, device=device)
    before = k.clone()
    with pytest.raises(ValueError, match=f"^{re.escape(start)}"):
        tilewise.attention_paged(q, k, v, table, lengths, check_lengths=True)
    with pytest.raises(ValueError, match=f"^{re.escape(start)}"):
        tilewise.append(q, q, k, v, lengths, page_table=table, check_lengths=True)
    assert torch.equal(k, before)


def test_explain_takes_every_form(device):
    q, k = normal((1, 4, H, D), (1, 4, HK, D), device=device)
    queries = {"cu_seqlens_q": [0, 4], "max_seqlen_q": 4}
    keys = {"cu_seqlens_k": [0, 4], "max_seqlen_k": 4}
    pages = {"page_table": [[0]], "kv_lengths": [4]}
    assert tilewise.explain(q[0], k[0], k[0], **queries, **keys).kernel
    assert tilewise.explain(q, k, k, **pages).kernel
    assert tilewise.explain(q[0], k, k, **queries, **pages).kernel
    assert tilewise.explain(q, k.to(FP8), k.to(FP8), k_scale=2).kernel


X = torch.ones(2, 4, 2, 8)


@pytest.mark.parametrize(
    ("change", "error", "start"),
    [
        ({"q": X[0]}, ValueError, "q has shape (4, 2, 8); expected (B, S,"),
        ({"v_pages": X[0]}, ValueError, "v has shape (4, 2, 8); expected (N, page_size,"),
        ({"page_table": X[0, 0]}, TypeError, "page_table has type float32"),
        ({"page_table": [[0], [0, 1]]}, ValueError, "page_table has rows of different lengths"),
        ({"page_table": [[0], [0.5]]}, TypeError, "page_table[1][0] is 0.5"),
        ({"page_table": [0, 1]}, ValueError, "page_table has"),
        ({"kv_lengths": None}, TypeError, "kv_lengths is a NoneType"),
        ({"q": X[0], "cu_seqlens_q": [0, 1, 4]}, TypeError, "max_seqlen_q is None"),
        ({"k_scale": 2.0}, ValueError, "k_scale is given but k is float32"),
        ({"v_scale": "2"}, TypeError, "v_scale is a str"),
        ({"k_scale": torch.ones(1, requires_grad=True)}, tilewise.Unsupported, "k_scale requires"),
        ({"check_lengths": 1}, TypeError, "check_lengths is 1"),
    ],
)
def test_malformed_paged_calls(change, error, start):
    arguments = {"q": X, "k_pages": X, "v_pages": X, "page_table": [[0], [1]], "kv_lengths": [4, 4]}
    with pytest.raises(error, match=f"^{re.escape(start)}"):
        tilewise.attention_paged(**arguments | change)


@pytest.mark.parametrize(
    ("change", "error", "start"),
    [
        ({"v": X.numpy()}, TypeError, "v is a ndarray; expected a PyTorch tensor, as k is"),
        ({"max_seqlen": 4}, ValueError, "k has shape (2, 4, 2, 8); expected (T,"),
        ({"k": X.half(), "v": X.half()}, ValueError, "k_cache is float32"),
        ({"kv_lengths": [4, 3]}, ValueError, "kv_lengths[1] is 3"),
        ({"v": X.clone().requires_grad_()}, tilewise.Unsupported, "v requires grad"),
    ],
)
def test_a_refused_append_writes_nothing(change, error, start):
    caches = torch.zeros(2, 2, 9, 2, 8)
    arguments = {"k": X, "v": X, "k_cache": caches[0], "v_cache": caches[1], "kv_lengths": [4, 9]}
    with pytest.raises(error, match=f"^{re.escape(start)}"):
        tilewise.append(**arguments | change)
    assert not caches.any()


@pytest.mark.parametrize("compiled", [False, True])
def test_append_by_slot_skips_padding(device, compiled):
    k, v = torch.randn(2, 5, 2, 16, device=device, dtype=torch.float16)
    caches = torch.zeros(2, 3, 4, 2, 16, device=device, dtype=torch.float16)
    slots = torch.tensor([11, -1, 0, 6, -7], device=device)
    append = tilewise.append
    append = torch.compile(append, fullgraph=True, backend="aot_eager") if compiled else append
    k_cache, v_cache = (x.clone() for x in caches)
    append(k, v, k_cache, v_cache, slot_mapping=slots)
    caches.flatten(1, 2)[:, [11, 0, 6]] = torch.stack([k, v])[:, [0, 2, 3]]
    assert torch.equal(torch.stack([k_cache, v_cache]), caches)


def test_append_takes_slots_or_lengths_but_not_both():
    k, cache = torch.ones(1, 2, 8), torch.zeros(3, 4, 2, 8)
    with pytest.raises(ValueError, match="kv_lengths is given with slot_mapping"):
        tilewise.append(k, k, cache, cache.clone(), [1], slot_mapping=[0])
    with pytest.raises(TypeError, match="kv_lengths"):
        tilewise.append(k[None], k[None], cache[:1], cache[1:2])
