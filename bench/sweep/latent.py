"""Latent (MLA) decoding, top-k prefill and decoding at head size 512, beside FlashMLA.

FlashMLA is vLLM's build of it, which loads with no more of vLLM.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import accuracy
import torch
from torch import Tensor

import tilewise

from .common import Case, Contender, Contenders

VALUE_SIZE = 512
PAGE_SIZE = 64  # The only one that FlashMLA takes.


@dataclasses.dataclass(frozen=True)
class Step:
    batch: int
    tokens: int
    keys: int
    heads: int
    top_k: int = 0
    kv_heads: int = 0
    """If not 0, keys and values are apart, and both have 512 columns."""

    @property
    def head_size(self) -> int:
        return VALUE_SIZE if self.kv_heads else 576

    def __str__(self) -> str:
        form = f"{self.kv_heads} KV heads of 512" if self.kv_heads else "latent"
        choice = f", top {self.top_k}" if self.top_k else ""
        return f"{self.heads} heads, {form}, {self.batch} x {self.tokens} over {self.keys}{choice}"

    def case(self) -> Case:
        rows, both = self.batch * self.tokens * self.heads, self.head_size + VALUE_SIZE
        cached = self.batch * self.keys * (self.kv_heads * both or self.head_size)
        return {
            "type": "bf16",
            "batch": self.batch,
            "queries": self.tokens,
            "keys": self.keys,
            "heads": self.heads,
            "kv_heads": self.kv_heads or 1,
            "head_size": self.head_size,
            "value_size": VALUE_SIZE,
            "causal": not self.top_k,
            "pass": "forward",
            "flops": 2 * rows * (self.top_k or self.keys) * both,
            "bytes": 2 * (cached + rows * both),
        }


PROBLEMS = [
    *(
        Step(batch, tokens, keys, heads)
        for (batch, keys), heads, tokens in itertools.product(
            [(1, 32768), (8, 2048), (32, 8192), (128, 4096)], [16, 64, 128], [1, 4]
        )
    ),
    *(Step(1, 2048, keys, heads, top_k=2048) for keys in (8192, 65536) for heads in (64, 128)),
    *(Step(batch, 1, 8192, 32, kv_heads=4) for batch in (4, 32)),
]


def _flash_mla() -> Any:
    return torch.ops._flashmla_C


def absent_peers() -> list[str]:
    is_loaded = hasattr(_flash_mla(), "dense_decode_fwd")
    return [] if is_loaded else ["FlashMLA; name its library with --flashmla"]


class Inputs:
    def __init__(self, step: Step, device: torch.device) -> None:
        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=torch.bfloat16, device=device)

        torch.manual_seed(0)
        self.step, self.scale = step, step.head_size**-0.5
        pages = step.batch * step.keys // PAGE_SIZE
        self.q = normal(step.batch, step.tokens, step.heads, step.head_size)
        self.k = normal(pages, PAGE_SIZE, step.kv_heads or 1, step.head_size)
        self.v = normal(*self.k.shape) if step.kv_heads else self.k[..., :VALUE_SIZE]
        self.table = torch.randperm(pages, device=device).int().view(step.batch, -1)
        self.lengths = self.table.new_full((step.batch,), step.keys)
        self.indices = torch.randint(step.keys, (1, step.tokens, step.top_k), device=device).int()

    def checked(self, call: Callable[[], Tensor], facts: dict[str, Any]) -> Contender:
        """The gate looks at the last token, which sees every key or its whole list."""
        if self.step.top_k:
            k, v = (x.flatten(0, 1)[self.indices[0, -1]] for x in (self.k, self.v))
        else:
            k, v = (x[self.table[-1]].flatten(0, 1) for x in (self.k, self.v))
        q = self.q[-1, -1].double().view(k.shape[1], -1, k.shape[2])
        weights = (q @ k.double().permute(1, 2, 0) * self.scale).softmax(-1)
        exact = (weights @ v.double().transpose(0, 1)).flatten(0, 1)
        error = accuracy.check(call()[-1, -1], exact, self.q.dtype)
        return Contender(call, facts | {"error": error})

    def ours(self, backend: str) -> Contender:
        operands = [self.q, self.k, self.v]
        options: dict[str, Any] = {"backend": backend}
        if self.step.top_k:
            operands[1:] = (x.flatten(0, 1)[None] for x in operands[1:])
            options["indices"] = self.indices
        else:
            options |= {"page_table": self.table, "kv_lengths": self.lengths, "causal": True}
        plan = tilewise.explain(*operands, **options)
        attend: Any = tilewise.attention if self.step.top_k else tilewise.attention_paged
        facts = {"contender": plan.backend, "kernel": plan.kernel}
        return self.checked(lambda: attend(*operands, **options), facts)

    def flash_mla(self) -> Contender:
        """Its schedule is made once, outside the timing, as an engine shares one between layers."""
        if absent_peers() or self.step.kv_heads:
            raise RuntimeError("FlashMLA is absent, or these keys are not latent")
        if self.step.top_k:
            lists = (
                self.q[0],
                self.k.flatten(0, 1),
                self.indices[0, :, None],
                self.scale,
                VALUE_SIZE,
            )
            return self.checked(
                lambda: _flash_mla().sparse_prefill_fwd(*lists, None, None, None)[0][None], {}
            )
        step = self.q, self.k, VALUE_SIZE, self.lengths, self.table, self.scale, True
        schedule = _flash_mla().dense_decode_fwd(*step, None, None, None)[2:]
        return self.checked(lambda: _flash_mla().dense_decode_fwd(*step, *schedule, None)[0], {})


def contenders(step: Step, device: torch.device, backend: str) -> Contenders:
    inputs = Inputs(step, device)
    return {"tilewise": lambda: inputs.ours(backend), "flashmla": inputs.flash_mla}
