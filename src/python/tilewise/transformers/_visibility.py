"""Which keys each query sees, in memory linear in the lengths wherever that is possible."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from .._block_mask import BlockMask
from .._native.block_mask import default_capacity


class Visibility(NamedTuple):
    """A key is visible if every field that is not None allows it. Indices are those of the
    layer's own q and k, and documents are counted over the flattened batch."""

    left: int | None = None
    right: int | None = None
    """The window, as `attention` takes it. Causal is right = 0."""
    q_offset: int | Tensor | None = None
    """0, one for each sequence, or None for Sk - Sq. Never another integer, since torch.compile
    would compile again for each."""
    real_keys: Tensor | None = None
    """(B, Sk), false at padding."""
    cu_seqlens: Tensor | None = None
    """The documents of self-attention. They cover the batch, and none spans two rows of it."""
    blocks: Tensor | None = None
    """The buffer of a BlockMask for Sq and Sk: whatever the fields above cannot express."""
    pairs: Tensor | None = None
    """The same as booleans that broadcast to (B, H, Sq, Sk), where no BlockMask was built."""

    # What `summarised` derives from the fields above.
    kv_starts: Tensor | None = None
    kv_lengths: Tensor | None = None
    """`real_keys` as one range for each document or row, if it has no holes."""
    max_seqlen: int | None = None

    def updated(self, **fields: Any) -> Visibility:
        """`_replace`, whose result PyTorch 2.11's compiler cannot carry across a graph break."""
        return Visibility(**{**self._asdict(), **fields})

    def hides_nothing(self) -> bool:
        return self.left is None and self.right is None and self.is_only_a_window()

    def is_only_a_window(self) -> bool:
        return self.real_keys is None and self.cu_seqlens is None and not self.is_irregular()

    def is_irregular(self) -> bool:
        return self.blocks is not None or self.pairs is not None

    def restricted_to(self, pairs: Tensor) -> Visibility:
        return self.updated(pairs=pairs if self.pairs is None else self.pairs & pairs)

    def summarised(self) -> Visibility:
        """With the lengths that let a kernel skip work. Finding them waits for the device, so it
        is done once for all layers, and not at all while a graph is traced or captured."""
        real, starts = self.real_keys, self.cu_seqlens
        if real is None and starts is None:
            return self
        result = self.updated(kv_starts=None, kv_lengths=None, max_seqlen=None)
        if is_tracing(starts if real is None else real):
            return result
        if starts is not None:
            result = result.updated(max_seqlen=int(starts.diff().max()))
        if real is None:
            return result
        if real.numel() == 0:
            return result.updated(real_keys=None)

        if starts is None:  # The usual case, in a few launches and one wait.
            first = real.view(torch.uint8).argmax(1).int()
            counts = real.sum(1, dtype=torch.int32)
            rises = (real[:, 1:] > real[:, :-1]).sum(1, dtype=torch.int32)
            rows = list(zip(*torch.stack([first, counts, rises]).tolist(), strict=True))
            if all(count == real.shape[1] for _, count, _ in rows):
                return result.updated(real_keys=None)
            if any(rise > (start > 0) for start, _, rise in rows):  # A second run of real keys.
                return result
            return result.updated(kv_starts=first, kv_lengths=first + counts)

        if real.all():
            return result.updated(real_keys=None)
        before = torch.nn.functional.pad(real.flatten().cumsum(0), (1, 0))  # Real keys so far.
        skipped, counts = before[starts[:-1]], before[starts].diff()
        first = torch.searchsorted(before, skipped + 1) - 1
        end = torch.searchsorted(before, skipped + counts)
        if ((counts > 0) & (end - first != counts)).any():
            return result
        kv_starts = torch.where(counts > 0, first - starts[:-1], 0)
        return result.updated(kv_starts=kv_starts.int(), kv_lengths=(kv_starts + counts).int())

    def dense(self, batch_size: int, q_length: int, kv_length: int, device: Any) -> Tensor:
        """The boolean mask, (B, 1 or H, Sq, Sk)."""
        visible = torch.ones((1, 1, 1, 1), dtype=torch.bool, device=device)
        if self.left is not None or self.right is not None:
            offset = self._offset(q_length, kv_length)
            offset = offset.view(-1, 1, 1, 1) if isinstance(offset, Tensor) else offset
            position = torch.arange(q_length, device=device)[:, None] + offset
            key = torch.arange(kv_length, device=device)
            if self.left is not None:
                visible = visible & (key >= position - self.left)
            if self.right is not None:
                visible = visible & (key <= position + self.right)
        if self.blocks is not None:
            visible = visible & BlockMask(self.blocks, q_length, kv_length).dense()
        explicit = self._explicit_mask(batch_size, q_length, with_padding=True)
        visible = visible if explicit is None else visible & explicit
        return visible.expand(batch_size, -1, q_length, kv_length)

    def fits_varlen(self) -> bool:
        """Whether `attention_varlen`, which takes no mask, can express it."""
        has_holes = self.real_keys is not None and self.kv_lengths is None
        return self.cu_seqlens is not None and not self.is_irregular() and not has_holes

    def varlen_options(self) -> dict[str, Any]:
        options = self._window_options(0)
        if self.kv_lengths is not None:
            options.update(kv_starts=self.kv_starts, kv_lengths=self.kv_lengths)
        return options

    def options(self, batch_size: int, q_length: int, kv_length: int) -> dict[str, Any]:
        """For `attention`."""
        if self.q_offset is None and self.is_only_a_window():
            return self._window_options(None)
        options = self._window_options(self._offset(q_length, kv_length))
        by_lengths = self.kv_lengths is not None and self.cu_seqlens is None
        if by_lengths:
            options.update(kv_starts=self.kv_starts, kv_lengths=self.kv_lengths)
        rest = self
        if self.blocks is not None:
            options["block_mask"] = BlockMask(self.blocks, q_length, kv_length)
        elif self.cu_seqlens is not None:
            # Documents are sorted segments, so they fit, and building need not wait to see.
            options["block_mask"] = BlockMask.from_segments(
                _documents(self.cu_seqlens, batch_size, q_length),
                capacity=default_capacity(q_length, kv_length),
            )
            rest = self.updated(cu_seqlens=None)
        mask = rest._explicit_mask(batch_size, q_length, with_padding=not by_lengths)
        if mask is not None:
            options["mask"] = mask
        return options

    def _offset(self, q_length: int, kv_length: int) -> int | Tensor:
        return kv_length - q_length if self.q_offset is None else self.q_offset

    def _window_options(self, q_offset: int | Tensor | None) -> dict[str, Any]:
        options: dict[str, Any] = {"causal": True} if self.right == 0 else {}
        right = None if self.right == 0 else self.right
        if self.left is not None or right is not None:
            options["window"] = self.left, right
        if options and q_offset is not None:
            options["q_offset"] = q_offset
        return options

    def _explicit_mask(self, batch_size: int, q_length: int, with_padding: bool) -> Tensor | None:
        mask = self.pairs
        if with_padding and self.real_keys is not None:
            real = self.real_keys[:, None, None, :]
            mask = real if mask is None else mask & real
        if self.cu_seqlens is not None:
            document = _documents(self.cu_seqlens, batch_size, q_length)[:, None]
            together = document[..., None] == document[..., None, :]
            mask = together if mask is None else mask & together
        return mask


def _documents(cu_seqlens: Tensor, batch_size: int, length: int) -> Tensor:
    """Each token's document, as (B, S)."""
    tokens = torch.arange(batch_size * length, device=cu_seqlens.device)
    return torch.bucketize(tokens, cu_seqlens, right=True, out_int32=True).view(batch_size, length)


def row_boundaries(batch_size: int, length: int, device: Any) -> Tensor:
    """The cu_seqlens in which each row of the batch is one document."""
    return torch.arange(batch_size + 1, dtype=torch.int32, device=device) * length
