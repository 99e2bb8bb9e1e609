"""What the serving and training sweeps share."""

import math
import random
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .models import Model

Case = dict[str, Any]
"""As in a run file."""


class Contender(NamedTuple):
    call: Callable[[], object]
    """Its result has passed the gate."""
    facts: Mapping[str, Any] = {}
    """For its result in a run file."""


Contenders = dict[str, Callable[[], Contender]]
"""Tilewise first, and then its peers. A peer that refuses raises RuntimeError."""


class Dice(random.Random):
    def between(self, least: int, most: int) -> int:
        """On a log scale."""
        return round(math.exp(self.uniform(math.log(least), math.log(most))))


def span(lengths: tuple[int, ...]) -> str:
    return "-".join(map(str, sorted({min(lengths), max(lengths)})))


def shape_of(model: Model, q_lengths: tuple[int, ...], kv_lengths: tuple[int, ...]) -> Case:
    return {
        "type": "bf16",
        "batch": len(q_lengths),
        "queries": max(q_lengths),
        "keys": max(kv_lengths),
        "heads": model.heads,
        "kv_heads": model.kv_heads,
        "head_size": model.head_size,
        "value_size": model.value_size,
    }
