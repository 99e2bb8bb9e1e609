"""What masks cost beside calls that have none, by the timing method of docs/performance.md.

PYTHONPATH=build/full/python:bench python bench/mask_costs.py

With no GPU it shows how the CPU's time follows the share of tiles that are visited.
"""

import functools
import statistics
from collections.abc import Callable

import timing
import torch
from sweep.masks.kinds import segment_ids
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewise
from tilewise import BlockMask

Call = Callable[[], object]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def normal(*shape: int) -> Tensor:
    dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def compare(title: str, first: Call, second: Call, *, clean_l2: bool = False) -> None:
    timer = timing.Timer(DEVICE, clean_l2=clean_l2)
    first(), second()
    seconds = timer.compare({"first": timer.prepare(first), "second": timer.prepare(second)}, 2)
    a, b = (1e6 * statistics.median(x) for x in seconds.values())
    print(f"{title}: {a:.1f} us and {b:.1f} us, {a / b:.3f}", flush=True)


def passes(shape: tuple[int, ...], mask: BlockMask | None) -> tuple[Call, Call]:
    q, k, v = leaves = [normal(*shape).requires_grad_() for _ in range(3)]
    forward = functools.partial(tilewise.attention, q, k, v, block_mask=mask)
    return forward, functools.partial(
        torch.autograd.grad, forward(), leaves, normal(*shape), retain_graph=True
    )


def beside_no_mask(title: str, shape: tuple[int, ...], mask: BlockMask) -> None:
    both = zip(("forward", "backward"), passes(shape, mask), passes(shape, None), strict=True)
    for name, masked, plain in both:
        compare(f"{title}, and no mask; D={shape[-1]} {name}", masked, plain)


def boolean_mask(length: int, size: int) -> None:
    ids = segment_ids(length, 32, DEVICE)
    mask = ids[:, None] == ids
    q, k, v = normal(3, 2, length, 16, size)

    def cudnn() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            operands = (x.transpose(1, 2) for x in (q, k, v))
            return torch.nn.functional.scaled_dot_product_attention(*operands, additive)  # type: ignore[call-arg]

    additive = q.new_zeros(()).where(mask, -torch.inf)[None, None]  # As PyTorch would convert it.
    title = f"cuDNN, and a boolean mask {mask.float().mean():.1%} dense; {length} tokens, D={size}"
    compare(title, cudnn, lambda: tilewise.attention(q, k, v, mask=mask))


def draft_tree(batch: int, tokens: int, keys: int) -> None:
    q, pages = normal(batch, tokens, 32, 128), normal(2, batch * keys // 16, 16, 8, 128)
    table = torch.randperm(batch * keys // 16, device=DEVICE).int().view(batch, -1)
    lengths = torch.full((batch,), keys - 5, dtype=torch.int32, device=DEVICE)
    tree = (torch.rand(batch, tokens, tokens, device=DEVICE) < 0.2).tril()
    call = functools.partial(
        tilewise.attention_paged, q, pages[0], pages[1], table, lengths, causal=True
    )
    title = f"A tree, and causal; {batch} x {tokens} tokens over {keys} keys"
    compare(title, lambda: call(tree_mask=tree), call, clean_l2=True)


def building(documents: int) -> None:
    ids = segment_ids(32768, documents, DEVICE)
    mask, (q, k, v) = BlockMask.from_segments(ids), normal(3, 1, 32768, 32, 128)
    compare(
        f"Building from {documents} segments of 32k tokens, and a causal forward call with it",
        lambda: BlockMask.from_segments(ids),
        lambda: tilewise.attention(q, k, v, causal=True, block_mask=mask),
    )


def main() -> None:
    if DEVICE.type == "cpu":
        for parts in (1, 2, 4, 16):
            mask = BlockMask.from_segments(torch.arange(4096) * parts // 4096)
            beside_no_mask(f"1/{parts} of the tiles", (1, 4096, 2, 64), mask)
        return
    torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]
    print(torch.cuda.get_device_name())
    everything = BlockMask.from_segments(torch.zeros(8192, dtype=torch.int32, device=DEVICE))
    for size in (64, 128, 256):
        beside_no_mask("A mask that hides nothing", (2, 8192, 16, size), everything)
    for length, size in ((4096, 128), (8192, 64), (16384, 128)):
        boolean_mask(length, size)
    for batch, tokens, keys in ((1, 4, 4096), (1, 16, 2048), (8, 32, 4096), (4, 64, 16384)):
        draft_tree(batch, tokens, keys)
    for documents in (8, 32):
        building(documents)


if __name__ == "__main__":
    main()
