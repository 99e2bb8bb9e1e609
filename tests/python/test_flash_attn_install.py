"""After tilewise.flash_attn.install(), packages that import flash-attn get Tilewise."""

import importlib
import importlib.metadata
import importlib.util
import sys

import pytest
import torch
from rotary import rotated
from unfused import assert_close, assert_same_function, leaves

import tilewise
from tilewise.flash_attn import _install, bert_padding, install
from tilewise.flash_attn.layers import rotary


@pytest.fixture(autouse=True)
def _uninstalled(monkeypatch):
    if importlib.util.find_spec("flash_attn"):
        pytest.skip("a real flash-attn is installed")
    monkeypatch.setattr(_install, "_finder", _install._Finder())
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield
    for name in [name for name in sys.modules if name.startswith("flash_attn")]:
        del sys.modules[name]


def test_nothing_is_importable_before_install():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("flash_attn")


def test_the_modules_and_their_metadata_are_found():
    install()
    install()
    import flash_attn
    import flash_attn_interface
    from flash_attn.bert_padding import unpad_input
    from flash_attn.flash_attn_interface import _wrapped_flash_attn_forward  # noqa: F401
    from flash_attn.layers.rotary import RotaryEmbedding
    from flash_attn.ops.triton.rotary import apply_rotary
    from flash_attn_3.flash_attn_interface import flash_attn_with_kvcache

    assert flash_attn.flash_attn_func is tilewise.flash_attn.flash_attn_func
    assert flash_attn_interface.flash_attn_func is tilewise.flash_attn_3.flash_attn_func
    assert flash_attn_with_kvcache is tilewise.flash_attn_3.flash_attn_with_kvcache
    assert unpad_input is bert_padding.unpad_input
    assert (RotaryEmbedding, apply_rotary) == (rotary.RotaryEmbedding, rotary.apply_rotary)
    assert (flash_attn.__name__, tilewise.flash_attn.__name__) == (
        "flash_attn",
        "tilewise.flash_attn",
    )
    assert importlib.metadata.version("flash-attn") == flash_attn.__version__ == "2.8.4"
    assert importlib.metadata.version("flash_attn_3") == "3.0.0"
    with pytest.raises(ModuleNotFoundError, match=r"flash_attn\.modules"):
        importlib.import_module("flash_attn.modules.mha")


@pytest.fixture
def real_flash_attn(tmp_path, monkeypatch):
    (tmp_path / "flash_attn.py").write_text("__version__ = 'real'")
    monkeypatch.syspath_prepend(tmp_path)


def test_a_real_flash_attn_is_left_alone(real_flash_attn):
    with pytest.warns(RuntimeWarning, match=r"^flash_attn is installed"):
        install()
    assert importlib.import_module("flash_attn").__version__ == "real"
    assert importlib.import_module("flash_attn_interface").flash_attn_combine
    with pytest.raises(RuntimeError, match=r"^flash_attn is already imported"):
        install(override=True)


def test_a_real_flash_attn_is_replaced_when_asked(real_flash_attn):
    install(override=True)
    assert importlib.import_module("flash_attn").__version__ == "2.8.4"


def test_unpad_and_pad_are_inverses_with_gradients():
    (x,) = leaves((3, 4, 2, 5), dtype=torch.float64)
    mask = torch.tensor([[0, 1, 1, 0], [0, 0, 0, 0], [1, 1, 1, 0]])
    unused = torch.tensor([[0, 0, 0, 1], [0, 0, 0, 0], [0, 0, 0, 1]])
    tokens, indices, starts, longest, used = bert_padding.unpad_input(x, mask, unused)
    assert (indices.tolist(), starts.tolist()) == ([1, 2, 3, 8, 9, 10, 11], [0, 3, 3, 7])
    assert (longest, used.tolist(), starts.dtype) == (4, [2, 0, 3], torch.int32)
    expected = x * (mask + unused)[..., None, None]
    assert_same_function(bert_padding.pad_input(tokens, indices, 3, 4), expected, [x])


def test_rows_of_concatenated_sequences_are_unpadded():
    x, lengths = torch.arange(8).view(2, 4), torch.tensor([[2, 1, 0, 0], [4, 0, 0, 0]])
    tokens, _, starts, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (tokens.tolist(), starts.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 2, 3, 7], 4)


ANGLES = torch.linspace(0, 50, 36, dtype=torch.float64).view(12, 3)
TABLES = ANGLES.cos(), ANGLES.sin()


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_rotary_embedding_at_each_sequences_offset(packed, interleaved, inplace):
    (x,) = leaves((2, 4, 3, 8), dtype=torch.float64)
    offsets, starts = torch.tensor([5, 1]), torch.tensor([0, 4, 8]).int() if packed else None
    expected = rotated(x, offsets[:, None] + torch.arange(4), ANGLES, interleaved)
    given = x.flatten(0, 1) if packed else x
    found = rotary.apply_rotary_emb(given, *TABLES, interleaved, inplace, offsets, starts, 4)
    assert torch.equal(given, found) == inplace
    assert_same_function(found.view(x.shape), expected, [x])


def test_the_other_forms_of_rotary_embedding_agree():
    x = torch.randn(2, 12, 3, 8, dtype=torch.float64)
    expected = rotated(x, torch.arange(12), ANGLES, False)
    assert_close(rotary.apply_rotary_emb_torch(x, *TABLES), expected)
    assert_close(rotary.apply_rotary(expected, *TABLES, conjugate=True), x)
    assert rotary.rotate_half(torch.arange(4.0)).tolist() == [-2, -3, 0, 1]
    with pytest.raises(ValueError, match=r"^cos and sin have shapes .*at least 13"):
        rotary.apply_rotary_emb(x, *TABLES, seqlen_offsets=1)


@pytest.mark.parametrize("scale_base", [None, 16.0])
@pytest.mark.parametrize("form", ["qkv", "grouped", "q and kv"])
def test_the_rotary_module_rotates_q_and_k_in_place(form, scale_base):
    q, k, v = torch.randn(3, 2, 5, 2, 8)
    positions = torch.arange(3, 8)
    angles = torch.arange(8.0)[:, None].double() * 100 ** (-torch.arange(4) / 4)
    decay = ((torch.arange(0, 8, 2) + 3.2) / 11.2).repeat(2)
    decay = decay ** ((positions[:, None, None] - 4) / scale_base) if scale_base else 1
    expected = [rotated(x, positions, angles, False) for x in (q * decay, k / decay)] + [v]

    module = rotary.RotaryEmbedding(8, 100, scale_base=scale_base)
    if form == "qkv":
        module(qkv := torch.stack([q, k, v], 2), seqlen_offset=3)
        found = qkv.unbind(2)
    elif form == "grouped":
        module(qkv := torch.cat([q, q, k, v], 2), seqlen_offset=3, num_heads_q=4)
        found = qkv.split(2, 2)[1:]
    else:
        module(q, kv := torch.stack([k, v], 2), seqlen_offset=torch.tensor([3, 3]), max_seqlen=8)
        found = q, *kv.unbind(2)
    assert_close(found, expected)
