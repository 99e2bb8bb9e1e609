"""Models give what they give with eager attention."""

import runpy
import sys
import types

import pytest
import torch
import transformers
from against_eager import DECODERS, PADDING, assert_matches_eager, batch, on_tilewise, tiny
from torch._dynamo.testing import CompileCounter
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer
from unfused import assert_close, assert_same_function, leaves, unfused

import tilewise.transformers


@pytest.mark.parametrize("padding", PADDING)
@pytest.mark.parametrize("name", DECODERS)
def test_logits_and_gradients(device, name, padding):
    inputs = batch(padding)
    assert_matches_eager(tiny(name), device, inputs["attention_mask"].bool(), **inputs)


@pytest.mark.parametrize(
    ("padding", "cache"), [("left", "dynamic"), ("holes", "dynamic"), ("left", "static")]
)
@pytest.mark.parametrize("name", DECODERS)
def test_generate(name, padding, cache):
    model, inputs = tiny(name), batch(padding)
    options = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    expected = model.generate(**inputs, **options)
    found = on_tilewise(model).generate(**inputs, **options, cache_implementation=cache)
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("error:Tilewise passes")
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gemma4_text", {"num_key_value_heads": 2, "head_dim": 16, "global_head_dim": 512}),
        ("deepseek_v3", {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16}),
    ],
)
def test_the_widest_real_heads_are_not_handed_over(device, name, settings):
    """Gemma 4's last layer has heads of 512. DeepSeek's have keys of 192 and values of 128."""
    inputs = batch("left")
    model = tiny(name, vocab_size_per_layer_input=64, **settings)
    assert_matches_eager(model, device, inputs["attention_mask"].bool(), **inputs)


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


def test_compiled_training(device):
    def compiled(model):
        return torch.compile(on_tilewise(model), fullgraph=True, backend="eager")

    inputs = {**batch("left"), "use_cache": False}
    assert_matches_eager(
        tiny("gemma2"), device, inputs["attention_mask"].bool(), compiled, **inputs
    )


def test_a_callers_own_mask(device):
    allowed = (torch.rand(2, 1, 12, 12) < 0.5) | torch.eye(12, dtype=torch.bool)
    inputs = {**batch("none"), "attention_mask": torch.where(allowed, 0, -torch.inf).half()}
    assert_matches_eager(tiny("llama"), device, **inputs)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("bert", {}),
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
    inkling = pytest.importorskip("transformers.models.inkling2.modeling_inkling2")
    eager = inkling.eager_attention_forward
    found, expected = (
        attend(layer, *inputs, None, scaling=0.1, sinks=sinks)[0]
        for attend in (transformers.AttentionInterface()["tilewise"], eager)
    )
    assert_same_function(found, expected, [*inputs, sinks])


def test_a_causal_layer_that_is_called_with_no_mask_is_causal():
    q, k, v = torch.randn(3, 1, 2, 6, 8)
    layer = types.SimpleNamespace(is_causal=True)
    out, _ = transformers.AttentionInterface()["tilewise"](layer, q, k, v, None, sliding_window=3)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    assert_close(out, unfused(q, k, v, causal=True, window=(2, 0))[0])


def test_top_k_indices_hide_the_other_keys():
    """Transformers 5.17 leaves them out of the mask, but for "eager" and "sdpa"."""
    q, k, v = torch.randn(3, 1, 2, 3, 8)
    indices = torch.tensor([[[0, -1], [1, 0], [2, 0]]])
    out, _ = transformers.AttentionInterface()["tilewise"](object(), q, k, v, None, indices=indices)
    mask = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 0, 1]]).bool()
    assert_close(out, unfused(*(x.transpose(1, 2) for x in (q, k, v)), mask=mask)[0])


def test_too_old_a_version_says_which_is_needed(monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.3.0")
    with pytest.raises(ImportError, match=r"5\.17 or later, and found 5\.3\.0.*pip install"):
        runpy.run_path(tilewise.transformers.__file__)


def test_a_layer_that_does_not_say_it_is_causal_is_not():
    """Such as Mllama's cross-attention, when it is given no mask."""
    q, k, v = torch.randn(3, 1, 2, 4, 8)
    out, _ = transformers.AttentionInterface()["tilewise"](torch.nn.Module(), q, k, v, None)
    assert_close(out, unfused(*(x.transpose(1, 2) for x in (q, k, v)))[0])


@pytest.mark.pretrained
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
