"""Counts the calls that patch() takes, and those that it hands back to PyTorch."""

import dataclasses
from collections import Counter

from . import fallback


@dataclasses.dataclass(eq=False)
class Report:
    taken: Counter[str] = dataclasses.field(default_factory=Counter)
    """How many forward calls ran on Tilewise, for each of PyTorch's operators."""
    handed_back: Counter[str] = dataclasses.field(default_factory=Counter)
    """How many ran on PyTorch's kernels, for each reason."""

    def __str__(self) -> str:
        lines = [f"Tilewise took {self.taken.total()} attention calls"]
        lines += [f"{count:8}  {operator}" for operator, count in self.taken.most_common()]
        lines += [f"and handed {self.handed_back.total()} back to PyTorch"]
        lines += [f"{count:8}  {reason}" for reason, count in self.handed_back.most_common()]
        return "\n".join(lines)


# One for each patch() that has not been removed.
active: list[Report] = []


def took(operator: str) -> None:
    for report in active:
        report.taken[operator] += 1


def handed_back(reason: str) -> None:
    for report in active:
        report.handed_back[reason] += 1
    fallback.warn_once(reason)
