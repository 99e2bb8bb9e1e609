"""The masks that models use, as FlexAttention's mask_mods. Each is made for a length of
self-attention, and every row of each sees a key."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

MaskMod = Callable[[Any, Any, Tensor, Tensor], Tensor]


def segment_ids(length: int, segments: int, device: Any) -> Tensor:
    """Sorted ids, with boundaries at random places."""
    cuts = torch.randperm(length, generator=torch.Generator().manual_seed(length))[: segments - 1]
    return torch.bucketize(torch.arange(length), cuts.sort().values, right=True).int().to(device)


def causal(length: int, device: Any) -> MaskMod:
    return lambda b, h, i, j: j <= i


def causal_documents(length: int, device: Any) -> MaskMod:
    document = segment_ids(length, 8, device)
    return lambda b, h, i, j: (document[i] == document[j]) & (j <= i)


def documents(length: int, device: Any) -> MaskMod:
    document = segment_ids(length, max(length // 1024, 5), device)
    return lambda b, h, i, j: document[i] == document[j]


def prefix_lm(length: int, device: Any) -> MaskMod:
    return lambda b, h, i, j: (j < length * 3 // 10) | (j <= i)


def window_with_sinks(length: int, device: Any) -> MaskMod:
    return lambda b, h, i, j: (j <= i) & ((i - j < length // 8) | (j < 4))


def dilated_window(length: int, device: Any) -> MaskMod:
    return lambda b, h, i, j: ((i - j).abs() <= length // 8) & ((i - j) % 2 == 0)


def global_and_window(length: int, device: Any) -> MaskMod:
    """As in Longformer: the first tokens see all, and all see them."""
    return lambda b, h, i, j: ((i - j).abs() <= length // 16) | (i < 16) | (j < 16)


def shared_prefix(length: int, device: Any) -> MaskMod:
    """Answers to one prompt, each of which sees the prompt and itself."""
    prompt, answer = length // 4, segment_ids(length, 12, device)
    return lambda b, h, i, j: (j <= i) & ((j < prompt) | (answer[i] == answer[j]))


def block_diffusion(length: int, device: Any) -> MaskMod:
    """The noisy half sees its own block and the clean blocks before; the clean is block-causal."""
    half = length // 2

    def sees(b: Any, h: Any, i: Tensor, j: Tensor) -> Tensor:
        row, key = i % half // 32, j % half // 32
        clean_row, clean_key = i >= half, j >= half
        return ((row == key) & (clean_row == clean_key)) | ((key < row) & clean_key)

    return sees


def images_in_text(length: int, device: Any) -> MaskMod:
    """As in Gemma 3: causal, and the tokens of an image see each other."""
    run = segment_ids(length, 16, device)
    image = run.where(run % 2 == 1, -1)
    return lambda b, h, i, j: (j <= i) | ((image[i] == image[j]) & (image[i] >= 0))


def neighbourhood(length: int, device: Any) -> MaskMod:
    """NATTEN's square of a third of the image's side, with the pixels in tiles of 8 x 8."""
    across = max(2 ** int(math.log2(length / 64) / 2), 1)
    height, width = 8 * math.ceil(length / 64 / across), 8 * across
    reach = width // 6 + 1

    def place(token: Tensor) -> tuple[Tensor, Tensor]:
        tile = token // 64
        return tile // across * 8 + token % 64 // 8, tile % across * 8 + token % 8

    def sees(b: Any, h: Any, i: Tensor, j: Tensor) -> Tensor:
        (y, x), (key_y, key_x) = place(i), place(j)
        y, x = y.clamp(reach, height - 1 - reach), x.clamp(reach, width - 1 - reach)
        return ((y - key_y).abs() <= reach) & ((x - key_x).abs() <= reach)

    return sees


def sliding_tiles(length: int, device: Any) -> MaskMod:
    """Sliding tile attention: a video's window of 3 x 3 x 3 tiles, which moves by whole tiles."""
    size = max(length // 128, 8)

    def sees(b: Any, h: Any, i: Tensor, j: Tensor) -> Tensor:
        own, other = i // size, j // size
        near_x = ((own % 4).clamp(1, 2) - other % 4).abs() <= 1
        near_y = ((own // 4 % 4).clamp(1, 2) - other // 4 % 4).abs() <= 1
        return near_x & near_y & ((own // 16 - other // 16).abs() <= 1)

    return sees


def top_blocks(length: int, device: Any) -> MaskMod:
    """As in video sparse attention: each block of 64 sees itself and a tenth of the others."""
    count = math.ceil(length / 64)
    draws = torch.rand(count, count, generator=torch.Generator().manual_seed(0))
    chosen = ((draws < 0.1) | torch.eye(count, dtype=torch.bool)).to(device)
    return lambda b, h, i, j: chosen[i // 64, j // 64]


KINDS: dict[str, Callable[[int, Any], MaskMod]] = {
    kind.__name__.replace("_", " "): kind
    for kind in (
        *(causal, causal_documents, documents, prefix_lm, window_with_sinks, dilated_window),
        *(global_and_window, shared_prefix, block_diffusion, images_in_text, neighbourhood),
        *(sliding_tiles, top_blocks),
    )
}
