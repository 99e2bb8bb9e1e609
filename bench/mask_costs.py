"""What masks cost beside calls that have none, by the timing method of docs/performance.md.

PYTHONPATH=build/full/python:bench python bench/mask_costs.py [--json FILE]

With no GPU it shows how the CPU's time follows the share of tiles that are visited.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import timing
import torch
from reporting import Report, parser, timed
from sweep.masks.kinds import segment_ids
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewise
from tilewise import BlockMask

Call = Callable[[], object]
ROUNDS = 2
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def normal(*shape: int) -> Tensor:
    dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
    return torch.randn(shape, dtype=dtype, device=DEVICE)


class Comparison(NamedTuple):
    title: str
    ours: Call
    peer: str
    theirs: Call
    clean_l2: bool = False

    def seconds(self) -> dict[str, list[float]]:
        timer = timing.Timer(DEVICE, clean_l2=self.clean_l2)
        self.ours(), self.theirs()
        bursts = {"tilewise": timer.prepare(self.ours), self.peer: timer.prepare(self.theirs)}
        return timer.compare(bursts, ROUNDS)


def passes(shape: tuple[int, ...], mask: BlockMask | None) -> tuple[Call, Call]:
    q, k, v = leaves = [normal(*shape).requires_grad_() for _ in range(3)]
    forward = functools.partial(tilewise.attention, q, k, v, block_mask=mask)
    return forward, functools.partial(
        torch.autograd.grad, forward(), leaves, normal(*shape), retain_graph=True
    )


def beside_no_mask(title: str, shape: tuple[int, ...], mask: BlockMask) -> Iterator[Comparison]:
    both = zip(("forward", "backward"), passes(shape, mask), passes(shape, None), strict=True)
    for name, masked, plain in both:
        yield Comparison(f"{title}, D = {shape[-1]}, {name}", masked, "no mask", plain)


def boolean_mask(length: int, size: int) -> Comparison:
    ids = segment_ids(length, 32, DEVICE)
    mask = ids[:, None] == ids
    q, k, v = normal(3, 2, length, 16, size)

    def cudnn() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            operands = (x.transpose(1, 2) for x in (q, k, v))
            return torch.nn.functional.scaled_dot_product_attention(*operands, additive)  # type: ignore[call-arg]

    additive = q.new_zeros(()).where(mask, -torch.inf)[None, None]  # As PyTorch would convert it.
    title = f"A boolean mask that is {mask.float().mean():.1%} dense, {length} tokens, D = {size}"
    return Comparison(title, lambda: tilewise.attention(q, k, v, mask=mask), "cudnn", cudnn)


def draft_tree(batch: int, tokens: int, keys: int) -> Comparison:
    q, pages = normal(batch, tokens, 32, 128), normal(2, batch * keys // 16, 16, 8, 128)
    table = torch.randperm(batch * keys // 16, device=DEVICE).int().view(batch, -1)
    lengths = torch.full((batch,), keys - 5, dtype=torch.int32, device=DEVICE)
    tree = (torch.rand(batch, tokens, tokens, device=DEVICE) < 0.2).tril()
    call = functools.partial(
        tilewise.attention_paged, q, pages[0], pages[1], table, lengths, causal=True
    )
    title = f"A draft tree, {batch} x {tokens} x {keys}"
    return Comparison(title, lambda: call(tree_mask=tree), "a causal mask", call, clean_l2=True)


def building(documents: int) -> Comparison:
    ids = segment_ids(32768, documents, DEVICE)
    mask, (q, k, v) = BlockMask.from_segments(ids), normal(3, 1, 32768, 32, 128)
    return Comparison(
        f"Building a mask of {documents} documents in 32k tokens",
        lambda: BlockMask.from_segments(ids),
        "one causal forward call with it",
        lambda: tilewise.attention(q, k, v, causal=True, block_mask=mask),
    )


def comparisons() -> Iterator[Comparison]:
    if DEVICE.type == "cpu":
        for parts in (1, 2, 4, 16):
            mask = BlockMask.from_segments(torch.arange(4096) * parts // 4096)
            yield from beside_no_mask(f"1/{parts} of the tiles", (1, 4096, 2, 64), mask)
        return
    torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]
    print(torch.cuda.get_device_name())
    everything = BlockMask.from_segments(torch.zeros(8192, dtype=torch.int32, device=DEVICE))
    for size in (64, 128, 256):
        yield from beside_no_mask(
            "A block mask that hides nothing", (2, 8192, 16, size), everything
        )
    for length, size in ((4096, 128), (8192, 64), (16384, 128)):
        yield boolean_mask(length, size)
    for batch, tokens, keys in ((1, 4, 4096), (1, 16, 2048), (8, 32, 4096), (4, 64, 16384)):
        yield draft_tree(batch, tokens, keys)
    for documents in (8, 32):
        yield building(documents)


def main() -> None:
    report = Report("mask_costs", timing.method(ROUNDS), parser(__doc__).parse_args().json)
    for comparison in comparisons():
        report.add(comparison.title, timed(comparison.seconds()))


if __name__ == "__main__":
    main()
