"""BlockMask's constructors and its pictures, and attention under it."""

import ctypes
import itertools

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, create_mask
from torch.utils._python_dispatch import TorchDispatchMode

import tilewise
from tilewise import BlockMask
from tilewise._native import abi, block_mask
from tilewise._pytorch import mask_mods

ROWS, KEYS = torch.arange(200)[:, None], torch.arange(200)


def operands(device, *shape):
    dtype = torch.float32 if device == "cpu" else torch.float16
    return [torch.randn(*shape, dtype=dtype, device=device, requires_grad=True) for _ in range(3)]


def assert_same(found, expected):
    tolerance = 1e-5 if found.dtype == torch.float32 else 4e-3
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def test_each_constructor_gives_the_same_documents(device):
    ids = (torch.arange(200, device=device) + 30) // 100 - 1
    expected = (ids[:, None] == ids) & (ids >= 0)
    starts, ends = (torch.searchsorted(ids, ids, right=right)[:, None] for right in (False, True))
    blocks = torch.arange(20, device=device).expand(20, -1).where(expected[::10, ::10], -1)

    def sees(b, h, i, j):
        return (ids[i] == ids[j]) & (ids[i] >= 0)

    for mask in (
        BlockMask.from_mask(expected),
        BlockMask.from_segments(ids),
        BlockMask.from_intervals(starts, ends * (ids[:, None] >= 0), 200),
        BlockMask.from_blocks(blocks, 200, 200, block_size=10),
        BlockMask.from_mask_mod(sees, 3, 5, 200, 200, device),
        BlockMask.from_flex(create_block_mask(sees, None, None, 200, 200, device, 32)),
    ):
        assert mask.shape == (1, 1, 200, 200)
        assert torch.equal(mask.dense()[0, 0], expected)
        assert mask.density == expected.sum().item() / 200**2


@pytest.mark.parametrize("block_size", [None, 16, (96, 40), 128])
def test_strips_join_up_and_none_is_the_whole_mask(monkeypatch, block_size):
    def sees(b, h, i, j):
        return ((i - j).abs() < 40 + 100 * h) | ((i == 700) & (j % 3 == 0))

    expected = create_mask(sees, 1, 2, 900, 800, "cpu")
    monkeypatch.setattr(mask_mods, "_PAIRS_IN_A_STRIP", 1 << 16)
    sizes = []
    evaluate = mask_mods._evaluate
    monkeypatch.setattr(
        mask_mods, "_evaluate", lambda *x: (sizes.append(np.prod(x[1])), evaluate(*x))[1]
    )
    if block_size is None:
        mask = BlockMask.from_mask_mod(sees, 4, 2, 900, 800, "cpu")
    else:
        mask = BlockMask.from_flex(create_block_mask(sees, 1, 2, 900, 800, "cpu", block_size))
    assert torch.equal(mask.dense(), expected)
    assert max(sizes) < expected.numel() / 4


def test_attention_under_it_matches_the_boolean_mask_with_gradients(device):
    pairs = ((ROWS // 70 == KEYS // 70) | (KEYS < 3)).to(device) & (ROWS != 5).to(device)
    leaves = operands(device, 2, 200, 2, 32)
    results = [
        (
            out := tilewise.attention(*leaves, causal=True, **x),
            *torch.autograd.grad(out.sum(), leaves),
        )
        for x in ({"block_mask": BlockMask.from_mask(pairs)}, {"mask": pairs})
    ]
    for found, expected in zip(*results, strict=True):
        assert_same(found, expected)


def test_numpy_arrays_need_no_pytorch_tensor():
    ids = np.arange(130) // 50
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 130, 1, 8))
    mask = BlockMask.from_segments(ids)
    expected = tilewise.attention(q, k, v, mask=ids[:, None] == ids)
    np.testing.assert_allclose(tilewise.attention(q, k, v, block_mask=mask), expected, atol=1e-12)
    assert isinstance(mask.picture(), np.ndarray)


def test_it_prints_its_density_and_draws_itself():
    mask = BlockMask.from_mask(KEYS <= ROWS)
    assert repr(mask) == "BlockMask(shape=(1, 1, 200, 200), density=50.25%)"
    assert mask.draw(3).splitlines() == ["▒▒    ", "██▒▒  ", "████▒▒"]


def test_the_capacity_grows_unless_it_is_given(device):
    noise = torch.rand(1024, 1024, device=device) < 0.5
    assert torch.equal(BlockMask.from_mask(noise).dense()[0, 0], noise)
    with pytest.raises(RuntimeError, match="larger capacity"):
        BlockMask.from_mask(noise, capacity=255).dense()


def test_any_sorted_segments_fit_the_default_capacity():
    for longest in (3, 40, 150, 700):
        ids = (torch.rand(4000) < 1 / longest).cumsum(0)
        mask = BlockMask.from_segments(ids, capacity=block_mask.default_capacity(4000, 4000))
        assert mask.density == ids.bincount().square().sum().item() / 4000**2


def test_the_buffer_has_the_size_that_the_library_asks_for():
    for queries, keys, capacity in itertools.product((0, 65, 2049), (1, 64, 70000), (None, 3)):
        size = ctypes.c_int64()
        assert abi.library.tw_block_mask_size(queries, keys, capacity or 0, size) == abi.OK
        assert block_mask.buffer_shape((2, 3, queries, keys), capacity) == (2, 3, size.value)


def test_building_and_attending_compile_into_one_graph_for_any_length():
    def layer(q, k, v, ids):
        return tilewise.attention(q, k, v, block_mask=BlockMask.from_segments(ids), causal=True)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, stance in ((150, "default"), (270, "fail_on_recompile")):
        leaves, ids = operands("cpu", 2, length, 3, 16), torch.arange(length) // 60
        with torch.compiler.set_stance(stance):
            found = compiled(*leaves, ids)
        expected = layer(*leaves, ids)
        assert torch.equal(found, expected)
        gradients = [torch.autograd.grad(x.sum(), leaves)[0] for x in (found, expected)]
        assert_same(*gradients)


def test_building_from_segments_makes_nothing_quadratic():
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            sizes.append((result := function(*args, **(kwargs or {}))).nbytes)
            return result

    with Sizes():
        BlockMask.from_segments(torch.arange(65536) // 5000)
    assert max(sizes) < 65536**2 / 256


def test_a_graph_rebuilds_the_mask_from_new_ids(gpu_backend):
    leaves = [x.detach() for x in operands("cuda", 1, 700, 2, 64)]
    ids = torch.zeros(700, dtype=torch.int32, device="cuda")

    def step():
        return tilewise.attention(
            *leaves, block_mask=BlockMask.from_segments(ids), backend=gpu_backend
        )

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = step()
    ids.copy_(torch.arange(700) // 90)
    graph.replay()
    assert_same(found, tilewise.attention(*leaves, mask=ids[:, None] == ids, backend=gpu_backend))


def test_a_draft_tree_is_the_mask_of_its_ancestors(device):
    parents = [-1, 0, 0, 1, 2, 2]
    tree = torch.eye(6, dtype=torch.bool, device=device)
    for token, parent in enumerate(parents[1:], 1):
        tree[token] |= tree[parent]
    q, k, v = (x.detach() for x in operands(device, 1, 48, 2, 32))
    pages = (x.view(3, 16, 2, 32) for x in (k, v))
    found = tilewise.attention_paged(q[:, :6], *pages, [[0, 1, 2]], [40], tree_mask=tree)
    pairs = torch.cat([tree.new_ones(6, 34), tree], 1)
    assert_same(found, tilewise.attention(q[:, :6], k[:, :40], v[:, :40], mask=pairs))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (
            lambda: BlockMask.from_mask(torch.ones(3, 3)),
            ValueError,
            "mask is float32; expected bool",
        ),
        (lambda: BlockMask.from_mask(KEYS > 0), ValueError, r"mask has shape \(200,\)"),
        (lambda: BlockMask.from_segments(torch.ones(3)), TypeError, "q_segments has type float32"),
        (lambda: BlockMask.from_segments(KEYS, capacity=-1), ValueError, "capacity is -1"),
        (
            lambda: BlockMask.from_segments(KEYS.view(2, -1), KEYS.view(4, -1)),
            ValueError,
            "kv_segments",
        ),
        (lambda: BlockMask.from_intervals(ROWS, ROWS[:7], 9), ValueError, "ends has shape"),
        (lambda: BlockMask.from_intervals(ROWS, ROWS, -9), ValueError, "no negative extent"),
        (lambda: BlockMask.from_blocks(ROWS, 300, 300), ValueError, "blocks has shape"),
        (lambda: BlockMask.from_blocks(ROWS, 9, 9, block_size=0), ValueError, "block_rows is 0"),
        (lambda: BlockMask.from_mask_mod(lambda *x: x[2], 1, 1, 9, 9, "cpu"), TypeError, "returns"),
        (lambda: BlockMask.from_flex(None), TypeError, "expected FlexAttention's BlockMask"),
    ],
)
def test_a_bad_source_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_mask_that_does_not_fit_the_call_is_named():
    q = torch.zeros(2, 200, 3, 8)
    for shape in ((199, 200), (200, 201), (2, 200, 200), (3, 1, 200, 200)):
        with pytest.raises(ValueError, match=r"block_mask is for .* = \(2, 3, 200, 200\)"):
            tilewise.attention(q, q, q, block_mask=BlockMask.from_mask(q.new_ones(shape).bool()))
    with pytest.raises(TypeError, match=r"expected a tilewise\.BlockMask"):
        tilewise.attention(q, q, q, block_mask=KEYS <= ROWS)
    with pytest.raises(ValueError, match=r"tree_mask has shape \(9, 9\)"):
        tilewise.attention(q, q, q, tree_mask=q.new_ones(9, 9).bool())
