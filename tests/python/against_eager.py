"""Small Transformers models, and comparisons of Tilewise with their eager attention."""

import contextlib
import copy

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import tilewise.transformers
from tilewise._pytorch import fallback
from tilewise.transformers import _handover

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
POSITIONS = torch.tensor([[*range(3), *range(9)], [*range(8), 0, *range(3)]])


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


def with_checkpointing(model, reentrant):
    enable = getattr(model, "activation_checkpointing_enable", None)  # The newer name.
    (enable or model.gradient_checkpointing_enable)({"use_reentrant": reentrant})
    return model.train()


def forget_warnings():
    fallback._warn_once.cache_clear()
    _handover._warn.cache_clear()


@contextlib.contextmanager
def one_warning(pattern):
    forget_warnings()
    with pytest.warns(RuntimeWarning, match=pattern) as caught:
        yield
    assert len(caught) == 1
