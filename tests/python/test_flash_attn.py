"""FlashAttention-2's argument order and conventions."""

import math

import pytest
import torch
from caches import Pages, normal
from rotary import rotated
from unfused import assert_close, assert_same_function, leaves, unfused

import tilewise
from tilewise import flash_attn as fa
from tilewise.flash_attn import _rotary, flash_attn_interface

B, S, H, D = 2, 11, 4, 16


def every_form(q, k, v, *tail):
    """The six functions' results for one problem, in the dense layout."""
    kv, qkv = torch.stack([k, v], 2), torch.stack([q, k, v], 2)
    yield fa.flash_attn_func(q, k, v, *tail)
    yield fa.flash_attn_kvpacked_func(q, kv, *tail)
    yield fa.flash_attn_qkvpacked_func(qkv, *tail)
    q, k, v, kv, qkv = (x.flatten(0, 1) for x in (q, k, v, kv, qkv))
    cu = torch.tensor([0, S, 2 * S], dtype=torch.int32, device=q.device)
    for out, lse, weights in (
        fa.flash_attn_varlen_func(q, k, v, cu, cu, S, S, *tail),
        fa.flash_attn_varlen_kvpacked_func(q, kv, cu, cu, S, S, *tail),
        fa.flash_attn_varlen_qkvpacked_func(qkv, cu, S, *tail),
    ):
        yield out.view(B, S, H, D), lse.view(H, B, S).transpose(0, 1), weights


@pytest.mark.parametrize(
    ("causal", "window_size", "window"),
    [(False, (-1, -1), (None, None)), (True, (3, 2), (3, 0)), (False, (-1, 1), (None, 1))],
)
def test_all_six_functions_take_every_argument_by_position(device, causal, window_size, window):
    inputs = leaves(*[(B, S, H, D)] * 3, device=device)
    slopes = torch.rand(B, H, device=device)
    expected = unfused(*inputs, window=window, scale=0.2, softcap=3.0, alibi_slopes=slopes)
    tail = 0.0, 0.2, causal, window_size, 3.0, slopes, True, True
    for out, lse, weights in every_form(*inputs, *tail):
        assert_same_function((out, lse), expected, inputs, retain_graph=True)
        assert weights.numel() == 0


def test_a_row_that_sees_no_key_gives_zeros_and_an_infinite_lse(device):
    q, k, v = leaves((B, 5, H, D), (B, 3, 2, D), (B, 3, 2, D), device=device)
    assert_close(fa.flash_attn_func(q, k, v), unfused(q, k, v)[0])
    out, lse, _ = fa.flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    assert not out[:, :2].any()
    assert (lse[..., :2] == math.inf).all()
    assert lse[..., 2:].isfinite().all()


def test_s_dmask_tells_which_weights_were_dropped(device):
    q, k, v = leaves(*[(B, S, H, D)] * 3, device=device)
    for out, _, signed in every_form(q, k, v, 0.25, None, False, (-1, -1), 0.0, None, False, True):
        assert_close(
            signed.abs(), (torch.einsum("bihd,bjhd->bhij", q.double(), k.double()) / 4).softmax(3)
        )
        assert (signed < 0).float().mean().item() == pytest.approx(0.25, abs=0.05)
        kept = signed.clamp(min=0).double() / 0.75
        assert_close(out, torch.einsum("bhij,bjhd->bihd", kept, v.double()))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_the_cache_call_rotates_appends_and_attends(device, causal, interleaved):
    q, k, v, k_cache, v_cache = (
        torch.randn(batch, rows, heads, D).to(device, torch.float16)
        for batch, rows, heads in [(B, 3, H), (B, 3, 2), (B, 3, 2), (4, 20, 2), (4, 20, 2)]
    )
    lengths, rows, pads = (torch.tensor(x, device=device).int() for x in ([5, 17], [3, 1], [2, 0]))
    angles = 6 * torch.rand(20, 4, device=device, dtype=torch.float64)
    slots = lengths[:, None] + torch.arange(3, device=device)
    keys, values = k_cache.clone(), v_cache.clone()
    for b in range(B):
        keys[rows[b], slots[b]] = rotated(k, slots, angles, interleaved)[b]
        values[rows[b], slots[b]] = v[b]
    queries = rotated(q, slots if causal else slots[:, :1], angles, interleaved)

    tables = angles.cos().float(), angles.sin().float()
    tail = None, 0.2, causal, (-1, -1), 2.0, interleaved, None, 0, True
    found = fa.flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, *tables, lengths, rows, pads, *tail
    )
    options = {"kv_starts": pads, "kv_lengths": lengths + 3, "scale": 0.2, "softcap": 2.0}
    expected = unfused(queries, keys[rows], values[rows], causal=causal, **options)
    assert_close((*found, k_cache), (*expected, keys), torch.float16)
    assert torch.equal(v_cache, values)
    assert lengths.tolist() == [5, 17]


@pytest.mark.parametrize(("length", "used"), [(None, S), (4, 4)])
def test_the_cache_call_without_new_keys(device, length, used):
    q, k, v = leaves((B, 1, H, D), (B + 1, S, 1, D), (B + 1, S, 1, D), device=device)
    found = fa.flash_attn_with_kvcache(q, k, v, cache_seqlens=length)
    assert_close(found, unfused(q, k[:B, :used], v[:B, :used])[0])


def test_the_cache_call_with_pages(device):
    q, k, v, keys, values = normal(
        (B, 3, H, D), *[(B, 3, 2, D)] * 2, *[(B, 32, 2, D)] * 2, device=device
    )
    pages = Pages(keys, values, [17, 3])
    before = pages.lengths - 3
    keys[0, 14:17], keys[1, :3] = k
    values[0, 14:17], values[1, :3] = v
    caches = pages.k, pages.v
    found = fa.flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=before, block_table=pages.table, causal=True
    )
    assert_close(found, unfused(q, keys, values, causal=True, kv_lengths=[17, 3])[0])
    found = fa.flash_attn_with_kvcache(q[:1], *caches, block_table=pages.table[:1, :1])
    assert_close(found, unfused(q[:1], keys[:1, :16], values[:1, :16])[0])


def test_the_cache_call_picks_rows_of_an_odd_head_size(device):
    q, k, v = normal((B, 1, H, 7), *[(3, 9, 2, 7)] * 2, device=device)
    rows = torch.tensor([2, 0], device=device).int()
    found = fa.flash_attn_with_kvcache(q, k, v, cache_batch_idx=rows)
    assert_close(found, unfused(q, k[rows], v[rows])[0])


def test_the_cache_call_can_be_captured(gpu_backend):
    q, new, k, v = normal((B, 1, H, D), (B, 1, 2, D), *[(B, 32, 2, D)] * 2, device="cuda")
    pages, table = Pages(k, v, [32, 32]), torch.rand(32, 4, device="cuda")
    lengths = torch.zeros(B, dtype=torch.int32, device="cuda")

    def step():
        arguments = q, pages.k, pages.v, new, new, table, table, lengths
        return fa.flash_attn_with_kvcache(*arguments, block_table=pages.table)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step()
    lengths += 20
    graph.replay()
    assert torch.equal(out, step())


@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_packed_queries_with_pages(device, dropout):
    q, k, v = normal((B * S, H, D), *[(B, 32, 2, D)] * 2, device=device)
    pages = Pages(k, v, [20, 13])
    cu_q, cu_k = torch.tensor([[0, S, 2 * S], [0, 20, 33]], device=device).int()
    tail = cu_q, cu_k, S, 20, dropout, None, True, (-1, -1), 0.0, None, False, True
    torch.manual_seed(1)
    found = fa.flash_attn_varlen_func(q.requires_grad_(), pages.k, pages.v, *tail, pages.table)
    torch.manual_seed(1)
    k, v = (torch.cat([x[0, :20], x[1, :13]]) for x in (k, v))
    assert_close(found, fa.flash_attn_varlen_func(q, k, v, *tail), q.dtype)


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_leaves_a_16_bit_query_its_type(device, compiled):
    def both(x):
        return fa.flash_attn_func(x, x, x), fa.flash_attn_with_kvcache(x, x, x)

    x = torch.full((B, S, H, D), 2.0**17, dtype=torch.bfloat16, device=device)  # Overflows fp16.
    if tilewise.explain(x, x, x).backend is None:
        pytest.skip("this card has no bf16")
    run = torch.compile(both, fullgraph=True, backend="eager") if compiled else both
    with torch.autocast(device, torch.float16):
        found = run(x)
        assert fa.flash_attn_func(*[x.float()] * 3).dtype == torch.float16
    assert [out.dtype for out in found] == [x.dtype] * 2
    assert_close(found, (x, x))


def test_a_tensor_with_no_axes_is_a_number(device):
    (x,) = normal((S, H, D), device=device)
    cu = torch.tensor([0, S], device=device).int()
    longest, scale = cu.diff().max(), torch.tensor(0.5)
    found = fa.flash_attn_varlen_func(x, x, x, cu, cu, longest, longest, softmax_scale=scale)
    assert_close(found[None], unfused(*[x[None]] * 3, scale=0.5)[0])


@pytest.mark.parametrize("hint", [0, 100, 300, 5000])
def test_max_seqlen_k_is_only_a_hint(device, hint):
    q, k, v = inputs = leaves((2 * S, H, D), *[(400, 2, D)] * 2, device=device)
    cu_q, cu_k = torch.tensor([[0, S, 2 * S], [0, 100, 400]], device=device).int()
    found = fa.flash_attn_varlen_func(q, k, v, cu_q, cu_k, S, hint)
    parts = zip(q.split(S), k.split([100, 300]), v.split([100, 300]), strict=True)
    expected = torch.cat([unfused(*(x[None] for x in part))[0][0] for part in parts])
    assert_same_function(found, expected, inputs)


def test_s_dmask_has_every_key_whatever_max_seqlen_k_says(device):
    q, k = normal((S, H, D), (40, H, D), device=device)
    cu_q, cu_k = torch.tensor([[0, S], [0, 40]], device=device).int()
    *_, signed = fa.flash_attn_varlen_func(q, k, k, cu_q, cu_k, S, 7, 0.5, return_attn_probs=True)
    assert_close(signed.abs().sum(3), torch.ones(1, H, S, device=device))


@pytest.mark.parametrize("packed", [False, True])
def test_the_separate_passes_give_what_autograd_gives(device, packed):
    inputs = leaves((B, S, H, D), *[(B, 7, 2, D)] * 2, device=device)  # Four rows see no key.
    function, prefix, packing = fa.flash_attn_func, "_flash_attn", ()
    if packed:
        inputs = [x.flatten(0, 1) for x in inputs]
        packing = (*torch.tensor([[0, S, 2 * S], [0, 7, 14]], device=device).int(), S, 7)
        function, prefix = fa.flash_attn_varlen_func, "_flash_attn_varlen"
    forward, backward = (
        getattr(flash_attn_interface, f"{prefix}_{name}") for name in ("forward", "backward")
    )
    torch.manual_seed(1)
    expected = function(*inputs, *packing, 0.25, 0.2, True, (3, 0), 5.0, None, False, True)
    torch.manual_seed(1)
    tail = *packing, 0.25, 0.2, True, 3, 0, 5.0, None
    out, lse, s_dmask, rng_state = forward(*inputs, *tail, True)
    assert all(map(torch.equal, (out, lse, s_dmask), expected))

    d_out, gradients = torch.randn_like(out), [torch.empty_like(x) for x in inputs]
    softmax_d = backward(d_out, *inputs, out, lse, *gradients, *tail, False, rng_state)
    assert_close(gradients, torch.autograd.grad(expected[0], inputs, d_out))
    assert_close(softmax_d, (d_out.double() * out).sum(-1).mT)
    with pytest.raises(ValueError, match=r"^rng_state is None"):
        backward(d_out, *inputs, out, lse, *gradients, *tail, False)


def test_s_dmask_of_a_packed_batch_with_no_keys():
    (q,) = normal((S, H, D))
    cu = torch.tensor([0, S]).int()
    *_, signed = fa.flash_attn_varlen_func(
        q, q[:0], q[:0], cu, 0 * cu, S, 3, 0.5, return_attn_probs=True
    )
    assert signed.shape == (1, H, S, 3)
    assert_close(signed, torch.zeros_like(signed))


def test_unchecked_lengths_stay_within_the_rotary_tables():
    x, angles = torch.randn(2, 1, H, D), torch.rand(9, 4)
    found = _rotary.rotate_at(x, torch.tensor([[-20], [20]]), angles.cos(), angles.sin(), True)
    assert_close(found, rotated(x, torch.tensor([[0], [8]]), angles.double(), True))


X = torch.ones(B, 2, H, D)
TABLE = torch.ones(9, 4)
ONE = {"k": X[:, :1], "v": X[:, :1], "rotary_cos": TABLE, "rotary_sin": TABLE, "cache_seqlens": 8}
PAGES = torch.zeros(B, 2).int()


@pytest.mark.parametrize(
    ("options", "error", "start"),
    [
        ({"block_table": PAGES, "cache_batch_idx": PAGES[:, 0]}, ValueError, "block_table and"),
        ({"block_table": PAGES, "cache_seqlens": 19}, ValueError, "cache_seqlens is 19; .* to 18"),
        ({"k": X, "cache_seqlens": 0}, ValueError, "k goes with v"),
        ({"k": X, "v": X}, ValueError, "k is given but cache_seqlens is not"),
        ({"k": X, "v": X, "cache_seqlens": 8}, ValueError, "cache_seqlens is 8; expected 0 to 7"),
        ({"k": X, "v": X, "cache_seqlens": torch.tensor([0, -1])}, ValueError, "cache_seqlens is"),
        (
            {"rotary_cos": TABLE, "rotary_sin": TABLE},
            ValueError,
            "rotary_cos is given but k is not",
        ),
        ({"window_size": (1,)}, ValueError, "window_size is"),
        ({"window_size": (None, 0)}, ValueError, "window_size is"),
        ({"softcap": None}, TypeError, "softcap is None"),
        ({"alibi_slopes": [1.0] * H}, TypeError, "alibi_slopes is a list"),
        ({"block_table": [[0], [1]]}, TypeError, "block_table is a list"),
        ({"cache_seqlens": 1.5}, TypeError, "cache_seqlens is 1.5"),
        ({"cache_seqlens": torch.tensor(1)}, ValueError, "cache_seqlens has shape"),
        (ONE | {"causal": True}, ValueError, "cache_seqlens is 8; expected 0 to 7"),
        (ONE | {"rotary_cos": TABLE[1:], "rotary_sin": TABLE[1:]}, ValueError, ".*at least 9"),
        (ONE | {"rotary_cos": TABLE[0], "rotary_sin": TABLE[0]}, ValueError, "rotary_cos and"),
    ],
)
def test_a_refused_cache_call_writes_nothing(options, error, start):
    cache = torch.zeros(B, 9, H, D)
    with pytest.raises(error, match=f"^{start}"):
        fa.flash_attn_with_kvcache(X, cache, cache, **options)
    assert not cache.any()


def test_a_qkv_of_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match=r"^qkv has shape .*; expected \(B, S, 3, H, D\)"):
        fa.flash_attn_qkvpacked_func(X[:, None])
