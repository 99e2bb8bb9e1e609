"""A step's tensors, and the check of a result against fp64."""

import itertools

import accuracy
import layouts
import torch
from torch import Tensor

from .problems import Step


class Operands:
    """Normal random bf16 values, in pages that lie in a random order."""

    def __init__(self, step: Step, device: torch.device) -> None:
        self.step, model = step, step.model
        generator = torch.Generator(device).manual_seed(0)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)

        pages = torch.tensor([-(-keys // step.page_size) for keys in step.kv_lengths])
        count, widest = int(pages.sum()), int(pages.max())
        self.page_table = torch.zeros(len(pages), widest, dtype=torch.int32, device=device)
        order = torch.randperm(count, generator=generator, device=device)
        self.page_table[(torch.arange(widest) < pages[:, None]).to(device)] = order.int()
        if step.shared_pages:
            self.page_table[1:] = self.page_table[0]
        self.starts = [0, *itertools.accumulate(step.q_lengths)]
        self.cu_seqlens_q = torch.tensor(self.starts, dtype=torch.int32, device=device)
        self.kv_lengths = torch.tensor(step.kv_lengths, dtype=torch.int32, device=device)

        self.q = step.spread * normal(self.starts[-1], model.heads, model.head_size)
        self.k = normal(count, step.page_size, model.kv_heads, model.head_size)
        self.v = normal(count, step.page_size, model.kv_heads, model.value_size)
        self.sinks = normal(model.heads).float() if model.sinks else None
        self.scales: dict[str, Tensor] = {}
        if step.fp8_cache:
            self.scales = {f"{n}_scale": layouts.fp8_scale(getattr(self, n)) for n in "kv"}
            self.k = layouts.quantised(self.k, self.scales["k_scale"])
            self.v = layouts.quantised(self.v, self.scales["v_scale"])

    def check(self, out: Tensor, q: Tensor, q_scale: Tensor | None = None) -> None:
        """Holds some rows of some sequences to the gate, given the queries that `out` came from."""
        step = self.step
        last = len(step.q_lengths) - 1
        found, exact = [], []
        for batch in sorted({0, last // 2, last, step.kv_lengths.index(max(step.kv_lengths))}):
            queries = step.q_lengths[batch]
            rows = torch.linspace(0, queries - 1, min(queries, 8), device=q.device).long()
            picked = q[self.starts[batch] : self.starts[batch + 1]].double()[rows]
            exact.append(self._exact(batch, rows, picked if q_scale is None else picked * q_scale))
            found.append(out[self.starts[batch] + rows])
        accuracy.check(torch.cat(found), torch.cat(exact), q.dtype)

    def _gathered(self, name: str, batch: int) -> Tensor:
        cache: Tensor = getattr(self, name)
        keys = self.step.kv_lengths[batch]
        pages = self.page_table[batch, : -(-keys // self.step.page_size)]
        rows = cache.view(torch.uint8)[pages].view(cache.dtype).flatten(0, 1)[:keys]
        return rows.double() * self.scales.get(f"{name}_scale", 1)

    def _exact(self, batch: int, rows: Tensor, q: Tensor) -> Tensor:
        model, keys = self.step.model, self.step.kv_lengths[batch]
        q = torch.unflatten(q, 1, (model.kv_heads, -1)) * model.head_size**-0.5
        scores = torch.einsum("ikgd,jkd->kgij", q, self._gathered("k", batch))
        if model.softcap:
            scores = model.softcap * torch.tanh(scores / model.softcap)
        positions = rows + keys - self.step.q_lengths[batch]
        behind = positions[:, None] - torch.arange(keys, device=q.device)
        scores.masked_fill_((behind < 0) | (behind >= (model.window or keys)), -torch.inf)
        lse = scores.logsumexp(-1, keepdim=True)
        if self.sinks is not None:
            lse = lse.logaddexp(self.sinks.double().view(model.kv_heads, -1, 1, 1))
        out = torch.einsum("kgij,jkd->ikgd", (scores - lse).exp(), self._gathered("v", batch))
        return out.flatten(1, 2)
