"""Draws one pass of training: a real model's heads, and everything else at random."""

import dataclasses

from ..common import Case, Dice, shape_of, span
from ..models import DECODERS, ENCODERS, Model

OPTIONS = "padding", "packed", "softcap", "window", "alibi", "bias", "dropout"
SOFTCAP = 30.0
DROPOUT = 0.1
MOST_TOKENS = 1 << 17
MOST_OPERATIONS = 4e12
MOST_BIAS_ELEMENTS = 1 << 28


@dataclasses.dataclass(frozen=True)
class Pass:
    """Self-attention. The lengths differ only if the batch is "packed", or padded. Each contender
    is told of "padding" in the form that suits it best. Of a "key mask", it is told only that."""

    model: Model
    lengths: tuple[int, ...]
    causal: bool
    backward: bool
    options: frozenset[str] = frozenset()
    window: int | None = None  # The keys that a query sees on each open side, its own included.
    spread: float = 1.0  # The standard deviation of the logits.

    @property
    def operations(self) -> float:
        def pairs(length: int) -> float:
            reach = min(self.window or length, length)
            return reach * (length - reach / 2) * (1 if self.causal else 2)

        row = self.model.heads * (self.model.head_size + self.model.value_size)
        return (5 if self.backward else 2) * sum(map(pairs, self.lengths)) * row

    @property
    def bias_elements(self) -> int:
        """One bias serves the batch, as in T5."""
        return ("bias" in self.options) * self.model.heads * max(self.lengths) ** 2

    def case(self) -> Case:
        model, name = self.model, "backward" if self.backward else "forward"
        token = (model.heads + model.kv_heads) * (model.head_size + model.value_size)
        elements = sum(self.lengths) * token * (2 if self.backward else 1) + self.bias_elements
        return shape_of(model, self.lengths, self.lengths) | {
            "suite": f"sweep_{name}",
            "pass": name,
            "causal": self.causal,
            "flops": round(self.operations),
            "bytes": 2 * elements,
        }

    def __str__(self) -> str:
        facts = [str(self.model), f"{len(self.lengths)} x {span(self.lengths)}"]
        facts += ["backward" if self.backward else "forward", "causal" if self.causal else "full"]
        facts += [f"window {self.window}" if x == "window" else x for x in sorted(self.options)]
        return ", ".join(facts + [f"spread {self.spread:g}"] * (self.spread != 1))


def draw(seed: int, index: int) -> Pass:
    """A function of its two arguments alone, so that one problem can be repeated."""
    generator = Dice(f"{seed}/{index}")
    while True:
        problem = _draw_any(generator)
        if (
            len(problem.lengths) * max(problem.lengths) <= MOST_TOKENS
            and problem.operations <= MOST_OPERATIONS
            and problem.bias_elements <= MOST_BIAS_ELEMENTS
            and not ("packed" in problem.options and problem.options & {"padding", "bias"})
        ):
            break
    if "padding" in problem.options and generator.random() < 0.5:
        return dataclasses.replace(problem, options=problem.options ^ {"padding", "key mask"})
    return problem


def _draw_any(generator: Dice) -> Pass:
    model = generator.choice(DECODERS + ENCODERS)
    options = frozenset(generator.sample(OPTIONS, generator.choice([0, 0, 1, 1, 2])))
    longest = generator.between(16, MOST_TOKENS)
    shortest = max(longest // 16, 8) if options & {"padding", "packed"} else longest
    others = (generator.between(shortest, longest) for _ in range(generator.between(1, 64) - 1))
    return Pass(
        model,
        (longest, *others),
        causal=model in DECODERS,
        backward=generator.random() < 0.5,
        options=options,
        window=generator.between(64, 4096) if "window" in options else None,
        spread=generator.choice([1.0, 1.0, 3.0]),
    )
