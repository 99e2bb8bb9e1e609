"""One step of a model, under each attn_implementation."""

import functools
import math
from typing import Any

import layouts
import torch
from accuracy import WrongResult
from torch import Tensor

from ..common import Contender, Contenders
from .steps import LAYERS, NEW_TOKENS, VOCABULARY, Family, Step

# Two bf16 models drift apart from layer to layer. The tests hold each layer to eager attention.
LARGEST_RMS_DIFFERENCE = 0.05


def absent_peers() -> list[str]:
    return []


def contenders(step: Step, device: torch.device, backend: str) -> Contenders:
    if backend != "auto":
        raise ValueError(f"--backend is {backend}; a model cannot name one")
    inputs = _inputs(step, device)
    ours, theirs = (_model(step.family, name, device) for name in ("tilewise", "sdpa"))

    def checked() -> Contender:
        _expect_close(*(_hidden_states(step, model, inputs) for model in (ours, theirs)))
        return _contender(step, ours, inputs, device)

    return {"tilewise": checked, "sdpa": lambda: _contender(step, theirs, inputs, device)}


@functools.lru_cache(maxsize=2)
def _model(family: Family, implementation: str, device: torch.device) -> Any:
    import transformers
    from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl

    import tilewise.transformers

    tilewise.transformers.register()
    settings = {name: list(x) if isinstance(x, tuple) else x for name, x in family.settings}
    auto: Any = transformers.AutoModel
    if family.kind == "tower":
        config = transformers.Qwen2_5_VLConfig(vision_config=settings).vision_config
        build: Any = modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel._from_config
    else:
        settings |= {"num_hidden_layers": LAYERS, "vocab_size": VOCABULARY, "pad_token_id": 0}
        settings |= dict.fromkeys(
            ("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 1
        )
        if family.kind == "encoder-decoder":
            settings |= {"num_decoder_layers": LAYERS, "decoder_start_token_id": 0}
            auto = transformers.AutoModelForSeq2SeqLM
        elif family.kind == "decoder":
            auto = transformers.AutoModelForCausalLM
        config = transformers.AutoConfig.for_model(family.model_type, **settings)
        build = auto.from_config
    torch.manual_seed(0)
    with device:
        model = build(config, attn_implementation=implementation, dtype=torch.bfloat16)
    if family.model_type == "gemma4_text":
        # It leaves the scale to its norms. Their first weights of 1 would spread the logits by 16
        # or more, and softmax would then magnify every rounding from layer to layer.
        for attention in (layer.self_attn for layer in model.model.layers):
            torch.nn.init.constant_(attention.q_norm.weight, attention.head_dim**-0.5)
    return model


def _inputs(step: Step, device: torch.device) -> dict[str, Any]:
    torch.manual_seed(0)
    like = torch.empty((), dtype=torch.bfloat16, device=device)
    if step.family.kind == "ViT":
        return {"pixel_values": like.new_empty(step.batch, 3, 224, 224).normal_()}
    if step.family.kind == "tower":
        side = math.isqrt(step.tokens)
        return {
            "hidden_states": like.new_empty(step.batch * step.tokens, 3 * 2 * 14 * 14).normal_(),
            "grid_thw": torch.tensor([[1, side, side]] * step.batch, device=device),
        }

    inputs: dict[str, Any] = {
        "input_ids": torch.randint(2, VOCABULARY, (step.batch, step.tokens), device=device)
    }
    if step.form == "padded":  # From the longest down to half as long.
        lengths = [step.tokens - step.tokens * i // (2 * step.batch) for i in range(step.batch)]
        real = layouts.in_use(tuple(lengths), step.tokens, like).long()
        pads_left = step.family.kind == "decoder" and step.phase == "generation"
        inputs["attention_mask"] = real.flip(1) if pads_left else real
    if step.form == "packed":  # A half, a quarter, and four sixteenths.
        documents = [step.tokens // share for share in (2, 4, 16, 16, 16, 16)]
        inputs["position_ids"] = torch.cat([torch.arange(n, device=device) for n in documents])[
            None
        ]
    if step.family.kind != "encoder" and step.phase == "training":
        inputs["use_cache"] = False
    return inputs


def _forward(step: Step, model: Any, inputs: dict[str, Any]) -> Tensor:
    if step.family.kind == "encoder-decoder":
        inputs = {**inputs, "decoder_input_ids": inputs["input_ids"][:, : step.tokens // 4]}
    result: Tensor = model(**inputs)[0]
    return result


@torch.no_grad()
def _hidden_states(step: Step, model: Any, inputs: dict[str, Any]) -> Tensor:
    """Of the first and the last sequence's real tokens."""
    result = _forward(step, model.eval(), inputs)
    if "attention_mask" not in inputs:
        return result
    return result[[0, -1]][inputs["attention_mask"][[0, -1], : result.shape[1]].bool()]


def _expect_close(found: Tensor, expected: Tensor) -> None:
    difference = ((found - expected).float().norm() / expected.float().norm()).item()
    if not difference <= LARGEST_RMS_DIFFERENCE:
        raise WrongResult(f'it is {difference:.1%} from that of "sdpa", by root mean square')


def _contender(step: Step, model: Any, inputs: dict[str, Any], device: torch.device) -> Contender:
    def call() -> None:
        if step.phase == "training":
            model.zero_grad()
            _forward(step, model, inputs).mean().backward()  # type: ignore[no-untyped-call]
        elif step.phase == "prefill":
            with torch.no_grad():
                _forward(step, model, inputs)
        else:
            model.generate(
                **inputs, do_sample=False, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS
            )
        if device.type != "cpu":
            torch.cuda.synchronize()

    model.train(step.phase == "training")
    call()
    return Contender(call)
