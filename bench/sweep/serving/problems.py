"""Draws one step of an inference engine: a real model's heads, and everything else at random."""

import dataclasses

from ..common import Case, Dice, shape_of, span
from ..models import DECODERS, Model

MOST_CACHE_ELEMENTS = 1 << 30
MOST_OPERATIONS = 2e12


@dataclasses.dataclass(frozen=True)
class Step:
    """A causal, packed batch over a paged cache. The lengths of the keys include the queries."""

    model: Model
    q_lengths: tuple[int, ...]
    kv_lengths: tuple[int, ...]
    page_size: int = 16
    fp8_cache: bool = False
    shared_pages: bool = False  # Whether every sequence has the pages of the first.
    spread: float = 1.0  # The standard deviation of the logits.

    @property
    def kind(self) -> str:
        if min(self.q_lengths) <= 16 < max(self.q_lengths):
            return "mixed"
        longest = max(self.q_lengths)
        return "decode" if longest == 1 else "speculative" if longest <= 16 else "prefill"

    @property
    def cache_elements(self) -> int:
        model = self.model
        return sum(self.kv_lengths) * model.kv_heads * (model.head_size + model.value_size)

    @property
    def visible_cache_elements(self) -> int:
        model = self.model
        lengths = zip(self.q_lengths, self.kv_lengths, strict=True)
        visible = [min(k, q - 1 + (model.window or k)) for q, k in lengths]
        keys = max(visible) if self.shared_pages else sum(visible)
        return keys * model.kv_heads * (model.head_size + model.value_size)

    @property
    def operations(self) -> float:
        model = self.model
        lengths = zip(self.q_lengths, self.kv_lengths, strict=True)
        pairs = sum(q * min(k - q / 2, model.window or k) for q, k in lengths)
        return 2 * pairs * model.heads * (model.head_size + model.value_size)

    def case(self) -> Case:
        row_bytes = 2 * self.model.heads * (self.model.head_size + self.model.value_size)
        cache_bytes = self.visible_cache_elements * (1 if self.fp8_cache else 2)
        return shape_of(self.model, self.q_lengths, self.kv_lengths) | {
            "suite": f"sweep_{self.kind}",
            "pass": "forward",
            "causal": True,
            "flops": round(self.operations),
            "bytes": cache_bytes + sum(self.q_lengths) * row_bytes,
        }

    def __str__(self) -> str:
        model = self.model
        facts = {
            str(model): True,
            f"{len(self.q_lengths)} x {span(self.q_lengths)} x {span(self.kv_lengths)}": True,
            f"pages of {self.page_size}": True,
            f"window {model.window}": model.window,
            "fp8 cache": self.fp8_cache,
            "shared pages": self.shared_pages,
            f"spread {self.spread:g}": self.spread != 1,
        }
        return ", ".join(fact for fact, holds in facts.items() if holds)


def draw(seed: int, index: int) -> Step:
    """A function of its two arguments alone, so that one problem can be repeated."""
    generator = Dice(f"{seed}/{index}")
    while True:
        step = _draw_any(generator)
        if step.cache_elements <= MOST_CACHE_ELEMENTS and step.operations <= MOST_OPERATIONS:
            return step


def _draw_any(generator: Dice) -> Step:
    between = generator.between
    model = generator.choice(DECODERS)
    ranks = generator.choice([n for n in (1, 1, 2, 4, 8) if model.heads % n == 0])
    model = model._replace(
        heads=model.heads // ranks,
        kv_heads=max(model.kv_heads // ranks, 1),
        window=generator.choice([model.window, None]),
    )
    steps = [generator.choice([1, between(2, 16)])] * between(1, 256)
    chunks = [between(17, 8192) for _ in range(between(1, 4))]
    q_lengths = generator.choice([steps, steps, chunks, steps + chunks])

    longest = between(1, 131072)
    shortest = generator.choice([longest, longest // 2, longest // 64]) or 1
    return Step(
        model,
        tuple(q_lengths),
        tuple(queries - 1 + between(shortest, longest) for queries in q_lengths),
        page_size=generator.choice([1, 16, 16, 16, 32, 64, 256]),
        fp8_cache=generator.random() < 0.25,
        spread=generator.choice([1.0, 1.0, 3.0]),
    )
