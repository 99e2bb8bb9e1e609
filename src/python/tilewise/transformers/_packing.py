"""The boundaries that a flattening collator states, and the layers that they are for.

A model forwards cu_seq_lens_q to all of its attention layers, those of vision and audio towers
included. It counts text tokens, so it is applied to self-attention over text and nowhere else.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from ._handover import warn_once
from ._models import has_two_stacks
from ._visibility import Visibility, row_boundaries

_IGNORED = "Tilewise ignores cu_seq_lens_q, as eager attention does, so documents see each other: "
_MISCOUNTED = "it does not end at the number of tokens, with or without their padding"


def with_stated_boundaries(
    visibility: Visibility, layer: Any, q: Tensor, k: Tensor, stated: Tensor, memo: dict[str, Any]
) -> Visibility:
    """q and k are (B, H, S, D), and `stated` is cu_seq_lens_q."""
    config = getattr(layer, "config", None)
    if config is not None and not hasattr(config, "vocab_size"):
        return visibility
    if getattr(layer, "is_cross_attention", False) or "Cross" in type(layer).__name__:
        return visibility
    if getattr(config, "is_encoder_decoder", False) or has_two_stacks(type(layer)):
        warn_once(_IGNORED + "it does not say whether it counts the encoder's or decoder's tokens")
        return visibility
    if q.shape[2] != k.shape[2]:
        warn_once(_IGNORED + "a layer has more keys than queries. Pass use_cache=False")
        return visibility
    if memo.get("stated") is not stated:
        memo["stated"], memo["with stated"] = stated, _merged(visibility, q, stated)
    merged: Visibility = memo["with stated"]
    return merged


def _merged(visibility: Visibility, q: Tensor, stated: Tensor) -> Visibility:
    batch_size, _, length, _ = q.shape
    if not isinstance(stated, Tensor):
        stated = torch.tensor(stated)
    if stated.ndim != 1 or len(stated) == 0 or stated.is_floating_point():
        raise ValueError(
            f"cu_seq_lens_q has shape {tuple(stated.shape)} and type {stated.dtype}; expected a "
            "vector of integers: 0, and the end of each document"
        )
    stated = stated.to(q.device, torch.int64)
    fits = stated[-1] == batch_size * length
    boundaries = stated
    if visibility.real_keys is not None:  # It may count the real tokens alone.
        counts = visibility.real_keys.flatten().cumsum(0)
        unpadded = ~fits & (stated[-1] == counts[-1])
        boundaries = torch.where(unpadded, torch.searchsorted(counts, stated, right=True), stated)
        fits = fits | unpadded
    if batch_size == 1 and visibility.right == 0:  # The rest of the row is padding.
        fits = fits | (stated[-1] < length)
    fits = fits & (stated[0] == 0) & (stated.diff() >= 0).all()

    known = visibility.cu_seqlens
    known = row_boundaries(batch_size, length, q.device) if known is None else known
    boundaries = torch.cat([known, boundaries.int()])
    if is_tracing(fits):
        torch._assert_async(fits, f"cu_seq_lens_q is out of order, or {_MISCOUNTED}")
        boundaries = boundaries.sort().values  # A boundary that both have is an empty document.
    elif fits:
        boundaries = torch.unique(boundaries)
    else:
        warn_once(f"{_IGNORED}it is out of order, or {_MISCOUNTED}")
        return visibility
    return visibility.updated(cu_seqlens=boundaries, q_offset=None).summarised()


def warn_of_unmarked_documents(
    visibility: Visibility, q: Tensor, positions: Any, memo: dict[str, Any]
) -> None:
    """Transformers finds documents in position_ids only with no cache and no attention_mask."""
    if "positions checked" in memo or not isinstance(positions, Tensor) or is_tracing(positions):
        return
    memo["positions checked"] = True
    if visibility.cu_seqlens is not None or visibility.is_irregular() or visibility.right != 0:
        return
    batch_size, _, length, _ = q.shape
    if positions.shape not in ((1, length), (batch_size, length)):
        return
    if positions[:, 1:].all():  # The usual answer, in one launch.
        return
    restarts = (positions[:, 1:] == 0) & (positions[:, :-1] > 0)
    if visibility.real_keys is not None:
        real = visibility.real_keys[:, -length:].to(positions.device)
        restarts = restarts & real[:, 1:] & real[:, :-1]
    if restarts.any():
        warn_once(
            "position_ids start again within a row, but these documents see each other, as they do "
            "with eager attention. To keep them apart, pass use_cache=False and no attention_mask, "
            "or pass cu_seq_lens_q"
        )
