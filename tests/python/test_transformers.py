"""Models give what they give with eager attention."""

import copy
import types

import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounter
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, masking_utils
from unfused import assert_close, assert_same_function, leaves, unfused

import tilewise
import tilewise.transformers
from tilewise._pytorch import fallback as _fallback

tilewise.transformers.register()

SMALL = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "initializer_range": 0.3,  # Enough for attention to matter.
}
DECODER = {**SMALL, "num_key_value_heads": 2, "head_dim": 16, "sliding_window": 5}
DECODERS = {
    "gemma2": {**DECODER, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8},
    "mistral": DECODER,
    "gpt_oss": {**DECODER, "num_local_experts": 1, "num_experts_per_tok": 1},
    "llama": {**SMALL, "num_key_value_heads": 1},
}
PADDING = {
    "none": [[1] * 12] * 2,
    "left": [[1] * 12, [0] * 4 + [1] * 8],
    "right": [[1] * 7 + [0] * 5, [1] * 12],
    "holes": [[1, 1, 0, 0] + [1] * 8, [0] + [1] * 11],
}


def tiny(name, kind=AutoModelForCausalLM, **settings):
    config = transformers.AutoConfig.for_model(name, **{**DECODERS.get(name, SMALL), **settings})
    experts = {"experts_implementation": "eager"} if name == "gpt_oss" else {}
    return kind.from_config(config, attn_implementation="eager", **experts).eval()


def on_tilewise(model):
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            module.set_attn_implementation("tilewise")
    return model


def results(model, real, **inputs):
    """The real tokens' outputs, and every parameter's gradient."""
    out = model(**inputs)[0][real].float()
    loss = (out * torch.arange(out.numel(), device=out.device).view_as(out).sin()).sum()
    gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return out, torch.cat([x.flatten() for x in gradients]).float()


def assert_matches_eager(model, device, real=..., ours=None, **inputs):
    """In fp32 on the CPU. On a GPU in fp16, at most three times as far off as eager is."""
    inputs = {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items()}
    exact = results(model.to(device), real, **inputs)
    allowed = [1e-4 * x.norm() for x in exact]
    if device == "cuda":
        baseline = results(model.half(), real, **inputs)
        allowed = [3 * (x - y).norm() for x, y in zip(baseline, exact, strict=True)]
    found = results((ours or on_tilewise)(model), real, **inputs)
    for x, y, limit in zip(found, exact, allowed, strict=True):
        assert (x - y).norm() <= limit


def batch(padding):
    real = torch.tensor(PADDING[padding])
    return {"input_ids": torch.randint(2, 64, real.shape), "attention_mask": real}


@pytest.fixture
def no_quadratic_mask(monkeypatch):
    build = masking_utils.sdpa_mask

    def guarded(*sizes, **options):
        assert not sizes or sizes[1] == 1  # Eager attention passes keywords alone.
        return build(*sizes, **options)

    monkeypatch.setattr(masking_utils, "sdpa_mask", guarded)


@pytest.mark.usefixtures("no_quadratic_mask")
@pytest.mark.parametrize("padding", PADDING)
@pytest.mark.parametrize("name", DECODERS)
def test_logits_and_gradients(device, name, padding):
    inputs = batch(padding)
    assert_matches_eager(tiny(name), device, inputs["attention_mask"].bool(), **inputs)


@pytest.mark.usefixtures("no_quadratic_mask")
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["left", "holes"])
@pytest.mark.parametrize("name", DECODERS)
def test_generate(name, padding, cache):
    model, inputs = tiny(name), batch(padding)
    options = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    expected = model.generate(**inputs, **options)
    found = on_tilewise(model).generate(**inputs, **options, cache_implementation=cache)
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, atol=1e-4, rtol=0)


def test_a_compiled_decoding_step_is_one_graph(device):
    model, inputs = tiny("llama").to(device, torch.float16), batch("left")
    inputs = {name: x.to(device) for name, x in inputs.items()}
    options = {"max_new_tokens": 4, "cache_implementation": "static", **inputs}
    counter = CompileCounter()
    config = transformers.CompileConfig(
        fullgraph=True,
        mode=None,
        backend=lambda *graph: counter(*graph),  # It copies an object.
    )
    config._compile_all_devices = True
    found = on_tilewise(model).generate(**options, compile_config=config)
    assert torch.equal(found, on_tilewise(model).generate(**options, disable_compile=True))
    assert counter.frame_count == 1


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_compiled_training(device, name):
    def compiled(model):
        return torch.compile(on_tilewise(model), fullgraph=True, backend="eager")

    inputs = {**batch("left"), "use_cache": False}
    assert_matches_eager(tiny(name), device, inputs["attention_mask"].bool(), compiled, **inputs)


POSITIONS = torch.tensor([[*range(3), *range(9)], [*range(8), 0, *range(3)]])


@pytest.mark.usefixtures("no_quadratic_mask")
@pytest.mark.parametrize("name", DECODERS)
def test_documents_packed_by_their_positions(device, name):
    tokens = batch("none")["input_ids"]
    inputs = {"input_ids": tokens, "position_ids": POSITIONS, "use_cache": False}
    assert_matches_eager(tiny(name), device, **inputs)


@pytest.mark.parametrize("compiled", [False, True])  # Compiled, the window is a boolean mask.
def test_documents_packed_by_the_flattening_collator(compiled):
    model = tiny("mistral")
    ours = on_tilewise(model)
    if compiled:
        ours = torch.compile(ours, fullgraph=True, backend="eager")
    documents = [{"input_ids": torch.randint(2, 64, (n,)).tolist()} for n in (3, 9, 1)]
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    expected = torch.cat([model(torch.tensor([d["input_ids"]])).logits for d in documents], 1)
    found = ours(**collator(documents)).logits
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("padding", ["left", "holes"])
def test_offsets_that_leave_out_the_padding_are_not_documents(padding):
    inputs = batch(padding)
    real = inputs["attention_mask"]
    inputs["cu_seq_lens_q"] = torch.nn.functional.pad(real.sum(1).cumsum(0), (1, 0))
    assert_matches_eager(tiny("llama"), "cpu", real.bool(), **inputs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    model, inputs = on_tilewise(tiny("mistral")).train(), batch("left")
    gradients = []
    for _ in range(2):
        model.zero_grad()
        model(**inputs, labels=inputs["input_ids"], use_cache=False).loss.backward()
        gradients.append([x.grad for x in model.parameters()])
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(*gradients)


def test_a_callers_own_mask(device):
    allowed = (torch.rand(2, 1, 12, 12) < 0.5) | torch.eye(12, dtype=torch.bool)
    inputs = {**batch("none"), "attention_mask": torch.where(allowed, 0, -torch.inf).half()}
    assert_matches_eager(tiny("llama"), device, **inputs)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("bert", {}),
        ("bloom", {}),  # It has attention of its own, which adds the mask to its scores.
        ("modernbert", {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2}),
        ("t5", {"d_kv": 8, "d_ff": 32}),  # Cross-attention, and a learned bias.
        ("llama4_text", {"attention_chunk_size": 4, "num_key_value_heads": 2, "moe_layers": []}),
    ],
)
def test_other_kinds_of_attention(name, settings):
    inputs = batch("right")
    real = inputs["attention_mask"].bool()
    if name == "t5":
        inputs["decoder_input_ids"] = inputs["input_ids"]
    assert_matches_eager(tiny(name, AutoModel, **settings), "cpu", real, **inputs)


@pytest.mark.filterwarnings("ignore:Tilewise passes")
@pytest.mark.parametrize("head_size", [8, 600])
def test_a_sink_for_each_token(head_size):
    *inputs, sinks = leaves(*[(2, 3, 5, head_size)] * 3, (2, 3, 5, 1), dtype=torch.float32)
    layer = types.SimpleNamespace(num_key_value_groups=1, training=False)
    eager = transformers.models.inkling2.modeling_inkling2.eager_attention_forward
    found, expected = (
        attend(layer, *inputs, None, scaling=0.1, sinks=sinks)[0]
        for attend in (transformers.AttentionInterface()["tilewise"], eager)
    )
    assert_same_function(found, expected, [*inputs, sinks])


def test_a_layer_that_does_not_say_it_is_causal_is_not():
    """Such as Mllama's cross-attention, when it is given no mask."""
    q, k, v = torch.randn(3, 1, 2, 4, 8)
    out, _ = transformers.AttentionInterface()["tilewise"](torch.nn.Module(), q, k, v, None)
    assert_close(out, unfused(*(x.transpose(1, 2) for x in (q, k, v)))[0])


def test_a_mask_that_a_model_edits_becomes_an_ordinary_one():
    model = on_tilewise(tiny("llama"))
    mask = masking_utils.create_causal_mask(model.config, torch.ones(1, 4, 32), None, None)
    mask[..., 0] = -torch.inf
    q, k, v = torch.randn(3, 1, 2, 4, 8)
    out, _ = transformers.AttentionInterface()["tilewise"](model, q, k, v, mask)
    expected = tilewise.attention(
        *(x.transpose(1, 2) for x in (q, k, v)), causal=True, kv_starts=[1]
    )
    torch.testing.assert_close(out, expected)


@pytest.mark.parametrize("name", ["gemma2", "mistral", "gpt_oss"])
def test_what_no_backend_takes_goes_to_pytorch_with_one_warning(name):
    _fallback._warn_once.cache_clear()
    model, inputs = tiny(name, head_dim=600, initializer_range=0.1), batch("left")
    with pytest.warns(RuntimeWarning, match="(?s)to PyTorch.*head size 600") as caught:
        assert_matches_eager(model, "cpu", inputs["attention_mask"].bool(), **inputs)
    assert len(caught) == 1
    packed = {"input_ids": inputs["input_ids"], "position_ids": POSITIONS, "use_cache": False}
    assert_matches_eager(model, "cpu", **packed)


@pytest.mark.pretrained
@pytest.mark.usefixtures("no_quadratic_mask")
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_a_pretrained_model_says_the_same(name):
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = ["Attention is", "The tallest mountain on Earth, measured from the sea, is"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    options = {"max_new_tokens": 16, "return_dict_in_generate": True, "output_logits": True}
    expected, found = (
        AutoModelForCausalLM.from_pretrained(
            name, attn_implementation=implementation, dtype=torch.float32
        ).generate(**inputs, **options, do_sample=False)
        for implementation in ("eager", "tilewise")
    )
    assert torch.equal(found.sequences, expected.sequences)
    largest = torch.stack(expected.logits).abs().max()
    torch.testing.assert_close(found.logits, expected.logits, atol=1e-5 * largest, rtol=0)
