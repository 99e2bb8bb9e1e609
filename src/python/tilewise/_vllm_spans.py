"""vLLM's bidirectional spans as block masks. A token in a span, such as an image, sees all of that
span besides the keys that causality and any window give it."""

import dataclasses
from typing import Any

import torch

from ._block_mask import BlockMask
from ._native.block_mask import cells_in

# Spans do not overlap, so the edges of 64 neighbouring rows cut fewer distinct patterns than this.
_PATTERNS_IN_A_ROW = 16


@dataclasses.dataclass
class SpanRequest:
    """A request that has new tokens in a span."""

    index: int
    tokens: slice
    """Its rows of the step's queries."""
    keys: int
    spans: list[tuple[int, int]]
    """The first and the last key of each."""
    masks: dict[Any, BlockMask] = dataclasses.field(default_factory=dict)

    def mask(self, reach: int | None, clamps: bool, device: torch.device) -> BlockMask:
        """Layers that have the same window share it. With `clamps`, that cuts the spans too."""
        if (reach, clamps) not in self.masks:
            self.masks[reach, clamps] = self._build(reach, clamps, device)
        return self.masks[reach, clamps]

    def _build(self, reach: int | None, clamps: bool, device: torch.device) -> BlockMask:
        count = self.tokens.stop - self.tokens.start
        first = self.keys - count
        positions = torch.arange(first, self.keys, dtype=torch.int32, device="cpu")
        starts = torch.zeros_like(positions) if reach is None else positions - reach
        ends = positions + 1
        # A span holds its own token, so its union with the causal interval is an interval.
        for start, last in self.spans:
            rows = slice(max(start - first, 0), last + 1 - first)
            ends[rows] = last + 1
            if not clamps:
                starts[rows].clamp_(max=start)
        edges = torch.stack([starts, ends])[..., None].to(device, non_blocking=True)
        capacity = _PATTERNS_IN_A_ROW * cells_in(count)
        return BlockMask.from_intervals(edges[0], edges[1], self.keys, capacity=capacity)


def requests_in_spans(common: Any) -> list[SpanRequest]:
    """From vLLM's CommonAttentionMetadata. Its lengths on the host are exact for prompts."""
    found = []
    for index, spans in (common.mm_req_doc_ranges or {}).items():
        if not spans:
            continue
        begin, end = common.query_start_loc_cpu[index : index + 2].tolist()
        keys = int(common.seq_lens_cpu_upper_bound[index])
        reached = [
            (a, b) for a, b in spans if a < b and max(a, keys - (end - begin)) <= min(b, keys - 1)
        ]
        if reached:
            found.append(SpanRequest(index, slice(begin, end), keys, reached))
    return found
