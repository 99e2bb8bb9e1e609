"""The attention layers of real models, from which every problem takes its heads."""

from typing import NamedTuple


class Model(NamedTuple):
    name: str
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    window: int | None = None  # Of its local layers.
    softcap: float | None = None
    sinks: bool = False

    def __str__(self) -> str:
        return f"{self.name} {self.heads}/{self.kv_heads}/{self.head_size}"


DECODERS = (
    Model("Llama-2-7B", 32, 32, 128, 128),
    Model("Llama-3-8B", 32, 8, 128, 128),
    Model("Llama-3-70B", 64, 8, 128, 128),
    Model("Llama-3.1-405B", 128, 8, 128, 128),
    Model("Llama-3.2-1B", 32, 8, 64, 64),
    Model("Mistral-7B", 32, 8, 128, 128, window=4096),
    Model("Qwen2.5-0.5B", 14, 2, 64, 64),
    Model("Qwen2.5-7B", 28, 4, 128, 128),
    Model("Qwen2.5-32B", 40, 8, 128, 128),
    Model("Qwen3-235B", 64, 4, 128, 128),
    Model("Qwen3-Next", 16, 2, 256, 256),
    Model("GLM-4.5", 96, 8, 128, 128),
    Model("Gemma-2-9B", 16, 8, 256, 256, window=4096, softcap=50.0),
    Model("Gemma-2-27B", 32, 16, 128, 128, window=4096, softcap=50.0),
    Model("Gemma-3-27B", 32, 16, 128, 128, window=1024),
    Model("gpt-oss", 64, 8, 64, 64, window=128, sinks=True),
    Model("Phi-3-mini", 32, 32, 96, 96),
    Model("Falcon-7B", 71, 1, 64, 64),
    Model("StarCoder", 48, 1, 128, 128),
    Model("MiMo-V2-Flash", 64, 4, 192, 128),
)
ENCODERS = (
    Model("BERT-base", 12, 12, 64, 64),
    Model("ViT-L", 16, 16, 64, 64),
    Model("Whisper-large", 20, 20, 64, 64),
    Model("SigLIP-so400m", 16, 16, 72, 72),
    Model("Qwen2-VL's vision tower", 16, 16, 80, 80),
    Model("FLUX.1", 24, 24, 128, 128),
    Model("Wan2.1-14B", 40, 40, 128, 128),
)
