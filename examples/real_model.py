"""Checks Tilewise on the q, k and v of every layer of a pretrained model, reading real text.

Real activations have outliers and attention sinks that random inputs lack. The first run downloads
the model. With --activations FILE they are kept there, and later runs need no model.
"""

import argparse
from pathlib import Path
from typing import Any

import torch

import tilewise

TOKENS = 256
Layer = tuple[torch.Tensor, ...]


def record(model_name: str, text: str) -> list[Layer]:
    """Each layer's q, k and v as (B, S, H, D). The model itself runs on Tilewise meanwhile."""
    import transformers

    layers: list[Layer] = []

    def attend(_: Any, *tensors: torch.Tensor, **options: Any) -> tuple[torch.Tensor, None]:
        q, k, v = (x.transpose(1, 2) for x in tensors[:3])
        layers.append((q.half(), k.half(), v.half()))
        return tilewise.attention(q, k, v, causal=True, scale=options.get("scaling")), None

    transformers.AttentionInterface.register("recorder", attend)
    model = transformers.AutoModel.from_pretrained(model_name, attn_implementation="recorder")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=TOKENS).input_ids
    with torch.no_grad():
        model(tokens)
    return layers


def unfused(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * q.shape[3] ** -0.5
    later = torch.ones_like(scores, dtype=torch.bool).triu(1)
    return torch.einsum("bhij,bjhd->bihd", scores.masked_fill(later, -torch.inf).softmax(-1), v)


def share_of_allowance(layer: Layer, backend: str) -> float:
    """The largest error against fp64, or the RMS error, over its limit. At most 1 passes."""
    q, k, v = layer
    exact = unfused(q.double(), k.double(), v.double())
    baseline = (unfused(q, k, v) - exact).abs().max().nan_to_num(0, 0)
    floor = torch.finfo(q.dtype).eps * unfused(q.double(), k.double(), v.double().abs()).max()
    in_fp32 = unfused(q.float(), k.float(), v.float())
    noise = torch.finfo(q.dtype).eps * exact.norm() + 3 * (in_fp32 - exact).norm()
    error = tilewise.attention(q, k, v, causal=True, backend=backend) - exact
    share = torch.maximum(error.abs().max() / (2 * baseline + floor), error.norm() / noise)
    return float(share.nan_to_num(torch.inf))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "LICENSE")
    parser.add_argument("--activations", type=Path)
    arguments = parser.parse_args()

    if arguments.activations and arguments.activations.exists():
        layers = torch.load(arguments.activations)
    else:
        layers = record(arguments.model, " ".join(arguments.text.read_text().split()))
        if arguments.activations:
            torch.save(layers, arguments.activations)
    print(f"{len(layers)} layers, each with q of shape {tuple(layers[0][0].shape)}")

    shares = []
    for backend in tilewise.backends():
        for device in (d.replace("hip", "cuda") for d in backend.devices):
            for dtype in (torch.float16, torch.bfloat16, torch.float32):
                moved = [tuple(x.to(device, dtype) for x in layer) for layer in layers]
                if tilewise.explain(*moved[0], backend=backend.name).backend:
                    shares.append(max(share_of_allowance(layer, backend.name) for layer in moved))
                    where = f"{backend.name} on {device}, {dtype}"
                    print(f"{where}: at worst {shares[-1]:.0%} of the allowed error")
    if max(shares) > 1:
        raise SystemExit("The accuracy rule is broken")


if __name__ == "__main__":
    main()
