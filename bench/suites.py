"""The benchmark cases, for both harnesses. suites.csv lists them, and this says what a row means.

A suite whose name starts with "cpu" runs there, and one whose name starts with "decode" is counted
in bytes of the cache. One whose name ends in "backward" times that pass. Options are joined by "-".
"""

import csv
import dataclasses
from pathlib import Path

WINDOW_KEYS = 1024
"""How many keys a query sees with the option "window", its own included."""

SOFTCAP = 30.0
DROPOUT = 0.1

PAGE_SIZE = 16
"""With the option "paged". The pages lie in a random order."""

SEQUENCES_PER_PREFILL = 32
"""With the option "mixed", the first sequences are prefilled, and the others have one query."""

ELEMENT_BYTES = {"fp8": 1, "fp16": 2, "bf16": 2, "fp32": 4}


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
        length = self.queries if self.queries == self.keys else f"{self.queries}x{self.keys}"
        parts = [self.suite, self.type, f"b{self.batch}_s{length}_h{self.heads}_d{self.head_size}"]
        return "/".join([*parts, "causal" if self.causal else "full", *filter(None, [self.option])])

    def has(self, option: str) -> bool:
        return option in self.option.split("-")

    @property
    def on_cpu(self) -> bool:
        return self.suite.startswith("cpu")

    @property
    def backward(self) -> bool:
        return self.suite.endswith("backward")

    @property
    def decodes(self) -> bool:
        return self.suite.startswith("decode")

    @property
    def kv_type(self) -> str:
        return "fp8" if self.has("fp8") else self.type

    @property
    def fp8_operands(self) -> str:
        return "qkv" if self.type == "fp8" else "kv" if self.has("fp8") else ""

    # Each of the next four is 0 if the case lacks the option.

    @property
    def window(self) -> int:
        return WINDOW_KEYS * self.has("window")

    @property
    def softcap(self) -> float:
        return SOFTCAP * self.has("softcap")

    @property
    def dropout(self) -> float:
        return DROPOUT * self.has("dropout")

    @property
    def page_size(self) -> int:
        return PAGE_SIZE * self.has("paged")

    @property
    def kv_lengths(self) -> list[int]:
        """With "uneven", the nth longest has 1/n of the keys, and the order is scrambled."""
        if not self.has("uneven"):
            return [self.keys] * self.batch
        return [self.keys // (7 * b % self.batch + 1) for b in range(self.batch)]

    @property
    def prefills(self) -> int:
        return -(-self.batch // SEQUENCES_PER_PREFILL) if self.has("mixed") else self.batch

    @property
    def q_lengths(self) -> list[int]:
        lengths = enumerate(self.kv_lengths)
        return [min(self.queries, keys) if b < self.prefills else 1 for b, keys in lengths]

    @property
    def flops(self) -> float:
        """Two GEMMs forward and five backward. A causal mask takes away a triangle."""
        pairs = zip(self.q_lengths, self.kv_lengths, strict=True)
        scores = sum(queries * (keys - self.causal * queries / 2) for queries, keys in pairs)
        if self.has("window"):
            scores = self.batch * self.queries * WINDOW_KEYS * (1 - WINDOW_KEYS / (2 * self.keys))
        gemms = 5.0 if self.backward else 2.0
        return gemms * self.heads * scores * (self.head_size + self.value_size)

    @property
    def kv_elements(self) -> int:
        return sum(self.kv_lengths) * self.kv_heads * (self.head_size + self.value_size)

    @property
    def bytes(self) -> int:
        """Each input read once, and the output written once."""
        size = ELEMENT_BYTES[self.type]
        row = self.head_size * size + self.value_size * max(size, 2)
        total = sum(self.q_lengths) * self.heads * row
        total += self.kv_elements * ELEMENT_BYTES[self.kv_type]
        if self.has("bias"):
            total += self.batch * self.heads * self.queries * self.keys * size
        return 2 * total if self.backward else total  # Each tensor has a gradient too.


def load() -> list[Case]:
    with Path(__file__).with_name("suites.csv").open(newline="") as file:
        _, *rows = csv.reader(file)
    cases = []
    for suite, dtype, *numbers, causal, option in rows:
        batch, queries, keys, heads, kv_heads, head_size, value_size = map(int, numbers)
        shape = (batch, queries, keys, heads, kv_heads, head_size, value_size)
        cases.append(Case(suite, dtype, *shape, causal == "1", option))
    return cases
