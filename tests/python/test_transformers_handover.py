"""What Tilewise does not compute goes elsewhere with one warning, or raises with advice."""

from unittest import mock

import pytest
import tiny_models
import torch
import transformers
from against_eager import (
    POSITIONS,
    assert_matches_eager,
    batch,
    forget_warnings,
    on_tilewise,
    one_warning,
    tiny,
)
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.models.llama import modeling_llama

import tilewise


def too_wide(name):
    """No backend takes this head size."""
    return tiny(name, head_dim=600, initializer_range=0.1)


@pytest.mark.parametrize("name", ["gemma2", "mistral", "gpt_oss"])
def test_what_no_backend_takes_goes_to_pytorch_with_one_warning(name):
    model, inputs = too_wide(name), batch("left")
    packed = {"input_ids": inputs["input_ids"], "position_ids": POSITIONS, "use_cache": False}
    with one_warning("(?s)to PyTorch.*head size 600"):
        assert_matches_eager(model, "cpu", inputs["attention_mask"].bool(), **inputs)
        assert_matches_eager(model, "cpu", **packed)


def calls_to_pytorch(model, run):
    calls, sdpa = [], functional.scaled_dot_product_attention

    def record(*tensors, **options):
        calls.append((tensors, options))
        return sdpa(*tensors, **options)

    with mock.patch.object(functional, "scaled_dot_product_attention", record):
        run(model)
    return calls


@pytest.mark.filterwarnings("ignore:Tilewise passes")
@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_call_that_is_handed_over_is_the_call_that_sdpa_makes(cache, padding):
    model, inputs = too_wide("llama"), batch(padding)
    model.set_attn_implementation("sdpa")

    def run(model):
        model.generate(**inputs, max_new_tokens=2, cache_implementation=cache)

    found, expected = calls_to_pytorch(on_tilewise(model), run), calls_to_pytorch(model, run)
    assert len(found) == 4
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    masks = [options["attn_mask"] for _, options in found]
    assert masks[0] is masks[1]  # The layers share one.
    assert (masks[0] is None) == (padding == "none")


def test_sdpa_kernel_gives_a_model_pytorchs_second_derivative():
    def penalty(model):
        weight = model.model.layers[0].self_attn.q_proj.weight
        loss = model(tokens).logits.square().mean()
        (gradient,) = torch.autograd.grad(loss, weight, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), weight)

    model, tokens = tiny("llama"), batch("none")["input_ids"]
    with one_warning("sdpa_kernel"), sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(
            penalty(on_tilewise(model)), penalty(model), atol=1e-4, rtol=1e-4
        )


def test_an_argument_that_eager_attention_reads_sends_the_call_there(monkeypatch):
    plain = modeling_llama.eager_attention_forward

    def eager(module, query, key, value, attention_mask, temperature=1.0, **kwargs):
        return plain(module, query / temperature, key, value, attention_mask, **kwargs)

    class WarmAttention(modeling_llama.LlamaAttention):
        pass

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", eager)
    monkeypatch.setattr(modeling_llama, "LlamaAttention", WarmAttention)
    inputs = batch("left")
    real = inputs["attention_mask"].bool()
    with one_warning("WarmAttention to the model's eager attention.*argument temperature"):
        assert_matches_eager(tiny("llama"), "cpu", real, temperature=3.0, **inputs)


def test_an_argument_that_eager_attention_ignores_is_ignored():
    forget_warnings()
    assert_matches_eager(tiny("llama"), "cpu", temperature=3.0, **batch("none"))


def test_attention_weights_come_from_eager_attention():
    model, inputs = tiny("llama"), batch("right")
    with one_warning("output_attentions"):
        found = on_tilewise(model)(**inputs, output_attentions=True).attentions
    torch.testing.assert_close(found, model(**inputs, output_attentions=True).attentions)


def test_block_sparse_attention_is_refused_with_advice():
    q = torch.randn(1, 2, 4, 8)
    with pytest.raises(tilewise.Unsupported, match=r'block_indices.*attn_implementation="sdpa"'):
        transformers.AttentionInterface()["tilewise"](None, q, q, q, None, block_indices=q)


@pytest.mark.parametrize("name", ["bloom", "mpt", "deberta", "mpnet", "data2vec-vision", "git"])
def test_a_model_with_attention_of_its_own_runs_it_with_one_warning(name):
    config = tiny_models.config_of(name)
    eager = tiny_models.build(name, config, "eager")
    with one_warning("does not compute .*Attention.*: this model has attention code"):
        ours = tiny_models.build(name, config, "tilewise")
    inputs = tiny_models.inputs_for(eager)
    torch.testing.assert_close(ours(**inputs)[0], eager(**inputs)[0], atol=1e-4, rtol=0)
