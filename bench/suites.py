"""The benchmark cases. suites.csv lists them, for this script and for Google Benchmark.

A suite whose name starts with "cpu" runs there. One whose name ends in "backward" times that pass.
"""

import csv
import dataclasses
from pathlib import Path

WINDOW_KEYS = 1024
"""How many keys a query sees with the option "window", its own included."""


@dataclasses.dataclass(frozen=True)
class Case:
    suite: str
    type: str
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    causal: bool
    option: str

    @property
    def name(self) -> str:
        """The same as the case's name in Google Benchmark."""
        parts = [
            self.suite,
            self.type,
            f"b{self.batch}_s{self.queries}_h{self.heads}_d{self.head_size}",
        ]
        return "/".join([*parts, "causal" if self.causal else "full", *filter(None, [self.option])])

    @property
    def on_cpu(self) -> bool:
        return self.suite.startswith("cpu")

    @property
    def backward(self) -> bool:
        return self.suite.endswith("backward")

    @property
    def flops(self) -> float:
        """Two products forward and five backward. A causal mask halves it."""
        seen = self.keys / 2 if self.causal else self.keys
        if self.option == "window":
            seen = WINDOW_KEYS * (1 - WINDOW_KEYS / (2 * self.keys))
        scores = self.batch * self.heads * self.queries * seen
        return (5.0 if self.backward else 2.0) * scores * (self.head_size + self.value_size)


def load() -> list[Case]:
    with Path(__file__).with_name("suites.csv").open(newline="") as file:
        _, *rows = csv.reader(file)
    cases = []
    for suite, dtype, *numbers, causal, option in rows:
        batch, queries, keys, heads, kv_heads, head_size, value_size = map(int, numbers)
        shape = (batch, queries, keys, heads, kv_heads, head_size, value_size)
        cases.append(Case(suite, dtype, *shape, causal == "1", option))
    return cases
