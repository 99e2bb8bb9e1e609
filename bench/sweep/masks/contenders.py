"""Each way of computing a masked pass. Both masks are built outside the timed call."""

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

import tilewise

from ..common import Contender, Contenders
from ..training.contenders import checked
from ..training.operands import Operands
from .problems import MaskedPass


class MaskedOperands(Operands):
    def __init__(self, problem: MaskedPass, device: torch.device) -> None:
        super().__init__(problem.dense, device)
        self.mask_mod = problem.mask_mod()

    def hidden(self, rows: Tensor, keys: Tensor) -> Tensor:
        return ~self.mask_mod(None, None, rows, keys)


def absent_peers() -> list[str]:
    return []


def contenders(problem: MaskedPass, device: torch.device, backend: str) -> Contenders:
    x = MaskedOperands(problem, device)
    return {
        "tilewise": lambda: ours(x, problem, backend),
        "flex": lambda: compiled_flex(x, problem),
    }


def ours(x: MaskedOperands, problem: MaskedPass, backend: str) -> Contender:
    mask = problem.block_mask()
    call = checked(
        x,
        lambda q, k, v, _: tilewise.attention(q, k, v, block_mask=mask, backend=backend),
        packed=False,
    )
    plan = tilewise.explain(x.q, x.k, x.v, block_mask=mask, backend=backend)
    return Contender(call, {"contender": plan.backend})


def compiled_flex(x: MaskedOperands, problem: MaskedPass) -> Contender:
    """It is compiled for these shapes alone, and may keep what a second backward pass needs."""
    torch.compiler.reset()
    torch._functorch.config.donated_buffer = False
    compiled = torch.compile(flex.flex_attention, dynamic=False)
    length = problem.length
    mask = flex.create_block_mask(x.mask_mod, None, None, length, length, problem.device)

    def attention(q: Tensor, k: Tensor, v: Tensor, _: float) -> Tensor:
        out = compiled(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), block_mask=mask)
        return out.transpose(1, 2)  # type: ignore[union-attr]

    return Contender(checked(x, attention, packed=False))
