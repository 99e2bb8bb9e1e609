"""The mask has the values of eager attention's, and is never built unless a model needs them."""

import copy
import random

import pytest
import torch
import transformers
from against_eager import POSITIONS, on_tilewise, tiny, with_checkpointing
from transformers import masking_utils as masks
from unfused import assert_close, unfused

from tilewise._pytorch import mask_mods
from tilewise.transformers._mask import LazyMask, make_mask

LENGTH = 12
DOCUMENTS = masks.find_packed_sequence_indices(POSITIONS)
INTERLEAVED = (torch.arange(LENGTH) % 3).expand(2, -1)
IMAGES = torch.tensor([[-1, 0, 0, 0, -1, -1, 1, 1, -1, -1, -1, -1]] * 2)


def at(positions, function):
    return lambda b, h, q, k: function(b, h, positions[b, q], positions[b, k])


def within(labels, function):
    return masks.and_masks(function, masks.packed_sequence_mask_function(labels))


CAUSAL = masks.causal_mask_function
WINDOW = masks.sliding_window_causal_mask_function(3)
CHUNKS = masks.chunked_causal_mask_function(4, torch.tensor([0, 3]))
DESCRIBED = {
    "causal": CAUSAL,
    "bidirectional": masks.bidirectional_mask_function,
    "window": WINDOW,
    "two windows": masks.and_masks(WINDOW, masks.sliding_window_overlay(2)),
    "bidirectional window": masks.sliding_window_bidirectional_mask_function(2),
    "chunks": CHUNKS,
    "documents": within(DOCUMENTS, at(POSITIONS, WINDOW)),
    "chunks in documents": within(DOCUMENTS, at(POSITIONS, CHUNKS)),
    "a caller's own band": lambda b, h, q, k: (q + 2 >= k) & (q - 4 < k),
    "hidden keys": masks.and_masks(CAUSAL, masks.padding_mask_function(IMAGES < 0)),
}
EVALUATED = {
    "images": masks.or_masks(CAUSAL, masks.blockwise_overlay(IMAGES)),
    "interleaved documents": within(INTERLEAVED, CAUSAL),
    "positions with no documents": at(POSITIONS, CAUSAL),
    "positions that skip": within(DOCUMENTS, at(2 * POSITIONS, WINDOW)),
    "strictly earlier": lambda b, h, q, k: k < q,
    "signed distance": lambda b, h, q, k: q - k <= 2,
    "unequal": lambda b, h, q, k: q != k,
    "dilated": lambda b, h, q, k: (q - k) % 2 == 0,
    "a prefix": lambda b, h, q, k: (k <= q) | (k < 4),
    "late queries": lambda b, h, q, k: (q >= 3) & (k <= q),
}


def attend(mask, q, k, v):
    attention = transformers.AttentionInterface()["tilewise"]
    return attention(None, *(x.transpose(1, 2) for x in (q, k, v)), mask)[0]


def assert_acts_as(mask, expected):
    q = torch.randn(2, expected.shape[2], 2, 8)
    k, v = torch.randn(2, 2, expected.shape[3], 2, 8)
    assert_close(attend(mask, q, k, v), unfused(q, k, v, mask=expected == 0)[0])
    assert torch.equal(mask + 0, expected)


@pytest.mark.parametrize("name", DESCRIBED | EVALUATED)
def test_any_mask_function_means_what_it_does_to_eager_attention(name):
    function, draw = (DESCRIBED | EVALUATED)[name], random.Random(0)
    assert (make_mask(2, LENGTH, LENGTH, mask_function=function).pairs is None) == (
        name in DESCRIBED
    )
    for trial in range(24):
        queries = LENGTH if trial % 2 else draw.randint(1, LENGTH)
        q_offset = draw.randint(0, LENGTH - queries)
        kv_offset = draw.randint(0, q_offset)
        keys = draw.randint(q_offset + queries, LENGTH) - kv_offset
        start, end = draw.randint(0, 4), draw.randint(3, LENGTH)
        run = torch.tensor([[start <= j < end for j in range(LENGTH)], [True] * LENGTH])
        arguments = {
            "batch_size": 2,
            "q_length": queries,
            "kv_length": keys,
            "q_offset": draw.choice([q_offset, torch.tensor(q_offset)]),
            "kv_offset": kv_offset,
            "mask_function": function,
            "attention_mask": draw.choice([None, run, run[:, :9], torch.rand(2, LENGTH) < 0.7]),
            "allow_is_causal_skip": draw.random() < 0.5,
        }
        assert_acts_as(make_mask(**arguments), masks.eager_mask(**arguments))


@pytest.mark.parametrize("name", ["causal", "bidirectional", "two windows", "bidirectional window"])
def test_a_window_is_recognised_without_any_work_for_the_device(name):
    with torch.autograd.profiler.profile() as profile:
        make_mask(2, LENGTH, LENGTH, mask_function=DESCRIBED[name])
    assert {event.name for event in profile.function_events} == {"aten::empty"}


@pytest.mark.parametrize("q_offset", [0, 130])
@pytest.mark.parametrize("kind", ["images", "chunks"])
def test_overlays_and_continued_chunks_are_block_masks(monkeypatch, kind, q_offset):
    monkeypatch.setattr(mask_mods, "_PAIRS_IN_A_STRIP", 1)
    runs = torch.arange(300) // torch.tensor([[45], [100]])
    function = {
        "images": masks.or_masks(CAUSAL, masks.blockwise_overlay(runs.where(runs % 2 == 1, -1))),
        "chunks": masks.chunked_causal_mask_function(70, torch.tensor([0, 3])),
    }[kind]
    padding = torch.arange(300) >= torch.tensor([[0], [3]])
    arguments = 2, 300 - q_offset, 300, q_offset, 0, function, padding
    mask = make_mask(*arguments)
    assert mask.pairs is None
    assert (mask.blocks is None) == ((kind, q_offset) == ("chunks", 0))  # Those are documents.
    assert_acts_as(mask, masks.eager_mask(*arguments))


def packed_mask(make=make_mask):
    return make(2, LENGTH, LENGTH, mask_function=DESCRIBED["documents"])


@pytest.mark.parametrize(
    "change",
    [
        torch.Tensor.detach,
        torch.Tensor.clone,
        torch.Tensor.contiguous,
        copy.copy,
        copy.deepcopy,
        lambda mask: mask.to("cpu", copy=True),
        lambda mask: mask.double().float(),
        lambda mask: [mask + 1, mask][1],
    ],
)
def test_a_mask_keeps_its_description_when_it_is_detached_copied_moved_or_read(change):
    mask = change(packed_mask())
    assert isinstance(mask, LazyMask)
    assert not mask.exposed
    assert_acts_as(mask, packed_mask(masks.eager_mask))


def test_a_mask_moves_between_devices(device):
    mask = packed_mask().to(device)
    assert mask.cu_seqlens.device.type == device
    assert_acts_as(mask.cpu(), packed_mask(masks.eager_mask))


LOWEST = torch.finfo(torch.float32).min
EDITS = {
    "assigned": lambda mask: mask.__setitem__((..., 1), LOWEST),
    "in place": lambda mask: mask.masked_fill_(torch.arange(LENGTH) == 1, LOWEST),
    "through an alias": lambda mask: mask.detach()[..., 1].fill_(LOWEST),
    "through a copy, which leaves it alone": lambda mask: mask.clone().fill_(0),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_layer_sees_a_models_edit_of_the_mask(edit):
    mask, expected = packed_mask(), packed_mask(masks.eager_mask)
    EDITS[edit](mask)
    EDITS[edit](expected)
    assert_acts_as(mask, expected)


def test_a_compiled_layer_sees_an_edit_of_the_mask():
    def layer(q, k, v):
        mask = make_mask(2, LENGTH, LENGTH)
        mask[..., 1] = LOWEST
        return attend(mask, q, k, v)

    q, k, v = torch.randn(3, 2, LENGTH, 2, 8)
    expected = unfused(q, k, v, causal=True, mask=torch.arange(LENGTH) != 1)[0]
    assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(q, k, v), expected)


LONG = 1024
PACKED = torch.cat([torch.arange(n) for n in (500, 1, 523)])[None]
STATED = {"cu_seq_lens_q": torch.tensor([0, 500, 501, LONG], dtype=torch.int32)}
BATCHES = {
    "unpadded": {},
    "padded": {"attention_mask": (torch.arange(LONG) >= 100)[None]},
    "holes": {"attention_mask": (torch.arange(LONG) % 7 > 0)[None]},
    "packed": {"position_ids": PACKED},
    "collated": {"position_ids": PACKED, **STATED},
    "collated and padded": {"attention_mask": (torch.arange(LONG) < 1000)[None], **STATED},
}


def largest_allocation_and_gradients(model, run, inputs):
    """Of one training step. A LONG x LONG mask takes four times the bytes of any activation."""
    tokens = torch.arange(LONG)[None] % 64
    model.zero_grad()
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        run(tokens, use_cache=False, **inputs)[0].square().mean().backward()
    sizes = [x.nbytes() for x in profile.kineto_results.events() if x.name() == "[memory]"]
    return max(sizes), [x.grad for x in model.parameters()]


def one_layer(name):
    return tiny(name, num_hidden_layers=1, num_attention_heads=2, attn_pdrop=0.0).train()


def test_the_measure_of_memory_sees_eager_attentions_mask():
    model = one_layer("mistral")
    model.set_attn_implementation("sdpa")
    assert largest_allocation_and_gradients(model, model, BATCHES["packed"])[0] >= LONG**2


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["gpt2", "mistral"])
def test_no_batch_builds_a_quadratic_tensor_under_checkpointing(name, reentrant):
    model = with_checkpointing(on_tilewise(one_layer(name)), reentrant)
    for kind, inputs in BATCHES.items():
        assert largest_allocation_and_gradients(model, model, inputs)[0] < LONG**2, kind


def compile_whole(model):
    return torch.compile(model, fullgraph=True, backend="aot_eager")


def compile_with_breaks(model):
    return torch.compile(model, backend="eager")


def compile_each_layer(model):
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    return model


def compile_with_checkpointing(model):
    """Transformers' own layers set a context variable, which a compiled checkpoint must allow."""
    allow = torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
    return allow(compile_whole(with_checkpointing(model, reentrant=False)).forward)


def compile_for_any_shape(model):
    return torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")


SAMPLED = (
    (compile_whole, "packed"),
    (compile_whole, "collated and padded"),
    (compile_with_breaks, "packed"),
)
COMPILED = [
    pytest.param(how, kind, marks=() if (how, kind) in SAMPLED else pytest.mark.exhaustive)
    for how in (
        compile_whole,
        compile_with_breaks,
        compile_each_layer,
        compile_with_checkpointing,
        compile_for_any_shape,
    )
    for kind in ("unpadded", "padded", "packed", "collated", "collated and padded")
]


@pytest.mark.parametrize(("compiled", "kind"), COMPILED)
def test_no_batch_builds_a_quadratic_tensor_when_compiled(compiled, kind):
    torch.compiler.reset()
    model = on_tilewise(one_layer("mistral"))
    _, expected = largest_allocation_and_gradients(model, model, BATCHES[kind])
    run = compiled(model)
    run(torch.arange(LONG)[None] % 64, use_cache=False, **BATCHES[kind])  # Compiles, unprofiled.
    largest, found = largest_allocation_and_gradients(model, run, BATCHES[kind])
    assert largest < LONG**2
    torch.testing.assert_close(found, expected)
