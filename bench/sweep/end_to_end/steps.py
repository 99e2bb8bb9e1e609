"""The models and their steps. Each model has its real widths, but few layers and random weights."""

import dataclasses
from typing import Any, NamedTuple

from ..common import Case

LAYERS = 4
VOCABULARY = 8192
NEW_TOKENS = 16


class Family(NamedTuple):
    name: str
    kind: str
    """A decoder, an encoder, an encoder-decoder, a ViT, or a tower that packs windows."""
    model_type: str
    settings: tuple[tuple[str, Any], ...] = ()


def _decoder(
    name: str, model_type: str, width: int, heads: int, kv_heads: int, head_size: int, **more: Any
) -> Family:
    settings = {
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "max_position_embeddings": 1 << 15,
    }
    return Family(name, "decoder", model_type, tuple((settings | more).items()))


_LOCAL_AND_GLOBAL = *["sliding_attention"] * (LAYERS - 1), "full_attention"
_GEMMA_4 = _decoder(
    "Gemma-4",
    "gemma4_text",
    2304,
    8,
    4,
    256,
    global_head_dim=512,
    sliding_window=512,
    layer_types=_LOCAL_AND_GLOBAL,
    vocab_size_per_layer_input=VOCABULARY,
)
FAMILIES = (
    _decoder("Llama-3-8B", "llama", 4096, 32, 8, 128),
    _decoder("Qwen2.5-0.5B", "qwen2", 896, 14, 2, 64),
    _decoder("Phi-3-mini", "phi3", 3072, 32, 32, 96),
    _decoder(
        "Gemma-3-4B",
        "gemma3_text",
        2560,
        8,
        4,
        256,
        sliding_window=1024,
        layer_types=_LOCAL_AND_GLOBAL,
    ),
    Family("GPT-2", "decoder", "gpt2", (("n_positions", 1 << 14),)),
    Family("BERT-base", "encoder", "bert"),
    Family("ModernBERT-base", "encoder", "modernbert"),
    Family(
        "T5-base", "encoder-decoder", "t5", (("d_model", 768), ("num_heads", 12), ("d_ff", 3072))
    ),
    Family("ViT-B", "ViT", "vit"),
    Family(
        "Qwen2.5-VL's vision tower",
        "tower",
        "qwen2_5_vl_vision",
        (("depth", LAYERS), ("hidden_size", 1280), ("fullatt_block_indexes", (LAYERS - 1,))),
    ),
    _GEMMA_4,
)


@dataclasses.dataclass(frozen=True)
class Step:
    family: Family
    phase: str
    """training, prefill, or generation of NEW_TOKENS."""
    batch: int
    tokens: int
    """Of the longest sequence."""
    form: str = ""
    """Whether the batch is padded, or packed into one row by its positions."""

    def case(self) -> Case:
        sizes = {"batch": self.batch, "queries": self.tokens, "keys": self.tokens}
        return {"pass": self.phase, "type": "bf16", **sizes, "flops": 0, "bytes": 0}

    def __str__(self) -> str:
        return (
            f"{self.family.name}, {self.phase}, {self.batch} x {self.tokens} {self.form}".rstrip()
        )


# For each kind of model, a small batch and a large one of each phase.
_SHAPES: dict[str, list[tuple[Any, ...]]] = {
    "decoder": [
        ("training", 1, 512),
        ("training", 4, 2048, "padded"),
        ("training", 1, 8192, "packed"),
        ("prefill", 1, 200),
        ("prefill", 2, 8000),
        ("generation", 1, 200),
        ("generation", 32, 1000, "padded"),
    ],
    "encoder": [
        ("training", 16, 128, "padded"),
        ("training", 64, 512, "padded"),
        ("prefill", 1, 40),
        ("prefill", 64, 512, "padded"),
    ],
    "encoder-decoder": [
        ("training", 8, 100, "padded"),
        ("training", 32, 512, "padded"),
        ("generation", 1, 100),
        ("generation", 32, 500, "padded"),
    ],
    "ViT": [
        ("training", 8, 197),
        ("training", 256, 197),
        ("prefill", 1, 197),
        ("prefill", 256, 197),
    ],
    "tower": [("training", 1, 1024), ("prefill", 1, 256), ("prefill", 4, 4096)],
}
STEPS = [Step(family, *shape) for family in FAMILIES for shape in _SHAPES[family.kind]]
STEPS.append(Step(_GEMMA_4, "training", 1, 8192))  # One long document, for its global layers.
