"""Trains a small transformer twice from one seed, with Tilewise and with PyTorch's attention, and
compares the loss curves.

The model predicts the next byte. The text, unless you give your own, is the Python Language
Reference as it ships with Python for help(): (c) the Python Software Foundation, PSF licence.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

import tilewise

WIDTH, HEADS, LAYERS, CONTEXT, BATCH = 64, 4, 2, 128, 8
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def with_tilewise(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return tilewise.attention(q, k, v, causal=True)


def with_pytorch(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


class Block(nn.Module):
    def __init__(self, attention: Attention) -> None:
        super().__init__()
        self.attention = attention
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).unbind(2)
        x = x + self.mix(self.attention(q, k, v).flatten(2))
        return torch.add(x, self.feed_forward(x))


class Model(nn.Module):
    def __init__(self, attention: Attention) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.1 * torch.randn(256, WIDTH))
        self.positions = nn.Parameter(0.1 * torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block(attention) for _ in range(LAYERS)), nn.LayerNorm(WIDTH))

    def forward(self, text: Tensor) -> Tensor:
        embedded = nn.functional.embedding(text, self.tokens) + self.positions
        return nn.functional.linear(self.blocks(embedded), self.tokens)


def train(attention: Attention, text: Tensor, steps: int, dtype: torch.dtype) -> Tensor:
    """The loss at each step."""
    torch.manual_seed(0)
    model = Model(attention).to(text.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scaler = torch.GradScaler(text.device.type, enabled=dtype == torch.float16)
    losses = []
    for starts in torch.randint(len(text) - CONTEXT, (steps, BATCH, 1)):
        batch = text[starts + torch.arange(CONTEXT + 1)]
        with torch.autocast(text.device.type, dtype, enabled=dtype != torch.float32):
            loss = nn.functional.cross_entropy(
                model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()
            )
        optimizer.zero_grad()
        torch.autograd.backward(scaler.scale(loss))
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    return torch.tensor(losses, dtype=torch.float64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    arguments = parser.parse_args()

    data = arguments.text.read_bytes() if arguments.text else "\n".join(topics.values()).encode()
    if len(data) <= CONTEXT or arguments.steps < 1:
        parser.error(f"expected more than {CONTEXT} bytes of text, and at least one step")
    text = torch.tensor(list(data), device=arguments.device)
    ours, theirs = (
        train(attention, text, arguments.steps, getattr(torch, arguments.dtype))
        for attention in (with_tilewise, with_pytorch)
    )
    print("step  Tilewise   PyTorch")
    for step in sorted({0, *range(49, arguments.steps, 50), arguments.steps - 1}):
        print(f"{step + 1:4}  {ours[step]:8.5f}  {theirs[step]:8.5f}")
    gap = float(((ours - theirs) / theirs).abs().max())
    print(f"\nThe largest relative difference at any step is {gap:.1e}")
    if arguments.dtype == "float32" and not gap < 0.01:
        raise SystemExit("The curves are more than 1% apart")


if __name__ == "__main__":
    main()
