"""A pass's tensors, and the check of a result against fp64."""

import itertools

import accuracy
import layouts
import torch
from torch import Tensor

from .problems import SOFTCAP, Pass


class Operands:
    """Normal random bf16 values, as a padded (B, S, H, D) batch whose first sequence is whole.

    The gate looks at some rows of that sequence, in the last group of heads. To keep that linear in
    the length, gradients are checked for a d_out that is zero in every other row.
    """

    def __init__(self, problem: Pass, device: torch.device) -> None:
        self.problem, model = problem, problem.model
        generator = torch.Generator(device).manual_seed(0)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)

        batch, longest = len(problem.lengths), problem.lengths[0]
        self.q = problem.spread * normal(batch, longest, model.heads, model.head_size)
        self.k = normal(batch, longest, model.kv_heads, model.head_size)
        self.v = normal(batch, longest, model.kv_heads, model.value_size)
        self.real = layouts.in_use(problem.lengths, longest, self.q)
        self.d_out = normal(batch, longest, model.heads, model.value_size)
        self.d_out *= self.real[..., None, None]
        starts = [0, *itertools.accumulate(problem.lengths)]
        self.starts = torch.tensor(starts, dtype=torch.int32, device=device)
        self.bias = normal(model.heads, longest, longest) if "bias" in problem.options else None
        slopes = 2 ** -torch.linspace(1, 8, model.heads, device=device)
        self.slopes = slopes if "alibi" in problem.options else None

        self._rows = torch.linspace(0, longest - 1, min(longest, 64), device=device).long()
        self._heads = slice(-model.heads // model.kv_heads, None)

    def sparse_d_out(self) -> Tensor:
        d_out = torch.zeros_like(self.d_out)
        d_out[0, self._rows] = self.d_out[0, self._rows]
        return d_out

    def check(self, results: tuple[Tensor, ...]) -> None:
        """Takes out, or the three gradients for `sparse_d_out`. They may be packed."""
        longest = self.problem.lengths[0]
        first, *others = (x[0] if x.ndim == 4 else x[:longest] for x in results)
        found = first[self._rows, self._heads], *(x[:, -1] for x in others)
        sample = self.q[0, self._rows, self._heads], self.k[0, :, -1], self.v[0, :, -1]
        leaves = [x.double().requires_grad_() for x in sample]
        exact: tuple[Tensor, ...] = (self._exact(*leaves),)
        if self.problem.backward:
            exact = torch.autograd.grad(exact, leaves, self.d_out[0, self._rows, self._heads])
        for x, y in zip(found, exact, strict=True):
            accuracy.check(x.detach(), y.detach(), torch.bfloat16)

    def _exact(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        problem = self.problem
        scores = torch.einsum("ihd,jd->hij", q, k) * problem.model.head_size**-0.5
        keys = torch.arange(len(k), device=k.device)
        behind = self._rows[:, None] - keys
        if "softcap" in problem.options:
            scores = SOFTCAP * torch.tanh(scores / SOFTCAP)
        if self.slopes is not None:
            scores = scores - self.slopes[self._heads, None, None] * behind.abs()
        if self.bias is not None:
            scores = scores + self.bias[self._heads, self._rows]
        scores = scores.masked_fill(self.hidden(self._rows[:, None], keys), -torch.inf)
        return torch.einsum("hij,jd->ihd", scores.softmax(-1), v)

    def hidden(self, rows: Tensor, keys: Tensor) -> Tensor:
        behind, problem = rows - keys, self.problem
        return (behind.abs() >= (problem.window or len(keys))) | (problem.causal & (behind < 0))
