"""flex_attention gives what PyTorch's gives, and is never stale."""

import inspect
import types

import pytest
import torch
from handover import never_hands_over, warns_once
from sweep.masks.kinds import KINDS
from torch.nn.attention import flex_attention as flex

import tilewise
from tilewise._pytorch import mask_mods

LENGTH = 600


def operands(device, heads=2, batch=2):
    dtype = torch.float32 if device == "cpu" else torch.float16
    shapes = [(2, 2, LENGTH, 32)] + [(batch, heads, LENGTH, 32)] * 2
    return [torch.randn(x, dtype=dtype, device=device, requires_grad=True) for x in shapes]


def blocks_of(mask_mod, device="cpu"):
    return flex.create_block_mask(mask_mod, None, None, LENGTH, LENGTH, device)


def exact(q, k, v, mask_mod):
    pairs = flex.create_mask(mask_mod, 2, 2, LENGTH, LENGTH, q.device)
    k, v = (x.double().expand(2, 2, -1, -1) for x in (k, v))
    return torch.nn.functional.scaled_dot_product_attention(q.double(), k, v, pairs)


def assert_near(found, expected):
    assert (found - expected).norm() <= 8 * torch.finfo(found.dtype).eps * expected.norm()


def test_it_has_pytorchs_signature():
    ours, theirs = (
        [(x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()]
        for function in (tilewise.flex_attention, flex.flex_attention)
    )
    assert ours == theirs


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_mask_matches_pytorch(device, kind):
    mask_mod, leaves = KINDS[kind](LENGTH, device), operands(device)
    with never_hands_over():
        found = tilewise.flex_attention(*leaves, block_mask=blocks_of(mask_mod, device))
    expected, d_out = exact(*leaves, mask_mod), torch.randn_like(found)
    assert_near(found, expected)
    gradients = [torch.autograd.grad(x, leaves, d_out.to(x.dtype)) for x in (found, expected)]
    for ours, theirs in zip(*gradients, strict=True):
        assert_near(ours, theirs)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_shared_keys_and_the_lse_match_pytorchs_own_function():
    q, k, v = (x.detach() for x in operands("cpu", heads=1, batch=1))
    blocks = flex.create_block_mask(lambda b, h, i, j: j < i - 9 * b, 2, 1, LENGTH, LENGTH, "cpu")
    options = {"block_mask": blocks, "scale": 0.3, "enable_gqa": True}
    out, aux = tilewise.flex_attention(q, k, v, **options, return_aux=flex.AuxRequest(lse=True))
    torch.testing.assert_close(out, flex.flex_attention(q, k, v, **options))
    scores = (0.3 * q @ k.mT).where(
        flex.create_mask(blocks.mask_mod, 2, 2, LENGTH, LENGTH, "cpu"), -torch.inf
    )
    torch.testing.assert_close(aux.lse, scores.logsumexp(-1))
    assert torch.equal(tilewise.flex_attention(q, k, v, **options, return_lse=True)[1], aux.lse)


def all_partial(mask_mod, device="cpu"):
    """Lists that leave everything to the mask_mod, so that what it captures may change freely."""
    blocks = blocks_of(lambda b, h, i, j: (i + j) % 2 == 0, device)
    blocks.mask_mod = mask_mod
    return blocks


def test_a_mask_mod_gets_the_calls_heads_though_its_lists_are_broadcast():
    def sees(b, h, i, j):
        return j <= i + 50 * h + 7 * b

    leaves = operands("cpu")
    assert_near(
        tilewise.flex_attention(*leaves, block_mask=all_partial(sees)), exact(*leaves, sees)
    )


CHANGES = {
    "in place": lambda state: state.ids.floor_divide_(2),
    "through data": lambda state: state.ids.data.floor_divide_(2),
    "another tensor": lambda state: setattr(state, "ids", state.ids // 2),
    "a number": lambda state: setattr(state, "reach", 9),
    "a branch": lambda state: setattr(state, "causal", True),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_it_converts_once_and_again_after_any_change(device, monkeypatch, change, inference):
    conversions = []
    convert = mask_mods.strips_of_blocks
    monkeypatch.setattr(
        mask_mods, "strips_of_blocks", lambda *x: (conversions.append(x), convert(*x))[1]
    )

    def sees(b, h, i, j):
        near = (state.ids[i] == state.ids[j]) & ((i - j).abs() < state.reach)
        return near & (j <= i) if state.causal else near

    with torch.inference_mode(inference):
        ids = torch.arange(LENGTH, device=device) // 70
        state = types.SimpleNamespace(ids=ids, reach=99, causal=False)
        leaves, blocks = operands(device), all_partial(sees, device)
        for expected_conversions in (1, 2):
            for _ in range(2):
                assert_near(
                    tilewise.flex_attention(*leaves, block_mask=blocks), exact(*leaves, sees)
                )
            assert len(conversions) == expected_conversions
            CHANGES[change](state)


def test_it_follows_lists_that_are_changed_in_place():
    leaves, blocks = operands("cpu"), blocks_of(KINDS["causal"](LENGTH, "cpu"))
    tilewise.flex_attention(*leaves, block_mask=blocks)
    blocks.full_kv_num_blocks.zero_()  # The diagonal and the ragged last row are partial.
    expected = exact(*leaves, lambda b, h, i, j: (j <= i) & ((i // 128 == j // 128) | (i >= 512)))
    assert_near(tilewise.flex_attention(*leaves, block_mask=blocks), expected)


def test_a_graph_follows_a_captured_tensor(gpu_backend):
    reach = torch.tensor(30, device="cuda")

    def sees(b, h, i, j):
        return (i - j).abs() < reach

    leaves, blocks = [x.detach() for x in operands("cuda")], all_partial(sees, "cuda")
    tilewise.flex_attention(*leaves, block_mask=blocks)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = tilewise.flex_attention(*leaves, block_mask=blocks)
    reach.fill_(200)
    graph.replay()
    assert_near(found, exact(*leaves, sees))


def test_a_score_mod_goes_to_pytorch_with_one_warning():
    q, k, v = (x.detach() for x in operands("cpu"))
    with warns_once("score_mod"):
        for _ in range(2):
            found = tilewise.flex_attention(q, k, v, lambda score, *_: 2 * score)
    torch.testing.assert_close(found, tilewise.flex_attention(q, k, v, scale=2 * 32**-0.5))
    own = tilewise.BlockMask.from_segments(torch.zeros(LENGTH, dtype=torch.int32))
    with pytest.raises(tilewise.Unsupported, match="score_mod"):
        tilewise.flex_attention(q, k, v, lambda score, *_: score, own)


def test_its_own_block_mask_compiles_whole():
    sees, leaves = KINDS["documents"](LENGTH, "cpu"), operands("cpu")
    mask = tilewise.BlockMask.from_flex(blocks_of(sees))
    compiled = torch.compile(tilewise.flex_attention, fullgraph=True, backend="aot_eager")
    with never_hands_over():
        assert_near(compiled(*leaves, block_mask=mask), exact(*leaves, sees))


def test_bad_arguments_are_named():
    q, k, v = operands("cpu", heads=1)
    with pytest.raises(ValueError, match="enable_gqa"):
        tilewise.flex_attention(q, k, v)
    with pytest.raises(ValueError, match="block_mask is for"):
        tilewise.flex_attention(q[:, :, :9], q, q, block_mask=blocks_of(flex.noop_mask))
    with pytest.raises(TypeError, match="block_mask is a Tensor"):
        tilewise.flex_attention(q, q, q, block_mask=q)
