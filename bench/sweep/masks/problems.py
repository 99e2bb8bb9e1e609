"""Each kind of mask at both head sizes. The lengths rotate from 4k to 32k."""

import dataclasses
import functools

import torch

import tilewise

from ..common import Case
from ..models import Model
from ..training.problems import Pass
from .kinds import KINDS, MaskMod

LENGTHS = 4096, 8192, 16384, 32768


@dataclasses.dataclass(frozen=True)
class MaskedPass:
    kind: str
    dense: Pass
    """The same with nothing hidden."""
    device: str = "cuda"

    @property
    def length(self) -> int:
        return self.dense.lengths[0]

    def mask_mod(self) -> MaskMod:
        return KINDS[self.kind](self.length, torch.device(self.device))

    def block_mask(self) -> tilewise.BlockMask:
        sizes = None, None, self.length, self.length
        return tilewise.BlockMask.from_mask_mod(self.mask_mod(), *sizes, self.device)

    @functools.cached_property
    def density(self) -> float:
        return self.block_mask().density

    def case(self) -> Case:
        return self.dense.case() | {"flops": round(self.density * self.dense.operations)}

    def __str__(self) -> str:
        return str(self.dense).replace("full", f"{self.kind}, {self.density:.1%} dense")


def _passes(kind: str, size: int, length: int) -> list[MaskedPass]:
    model, lengths = Model("16 heads", 16, 16, size, size), (length,) * (max(LENGTHS) // length)
    return [MaskedPass(kind, Pass(model, lengths, False, backward)) for backward in (False, True)]


PROBLEMS = [
    problem
    for n, kind in enumerate(KINDS)
    for size, shift in ((64, 0), (128, 2))
    for problem in _passes(kind, size, LENGTHS[(n + shift) % len(LENGTHS)])
]
