"""The forms in which Tilewise is given a dense 16-bit batch: packed, paged and quantised."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from suites import Case
from torch import Tensor

import tilewise


class Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    keywords: dict[str, Any]

    def run(self, **options: Any) -> Tensor:
        function: Any = tilewise.attention
        if "page_table" in self.keywords:
            function = tilewise.attention_paged
        elif "cu_seqlens_k" in self.keywords:
            function = tilewise.attention_varlen
        out: Tensor = function(self.q, self.k, self.v, **self.keywords, **options)
        return out


def _integers(values: Sequence[int], like: Tensor) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=like.device)


def in_use(lengths: Sequence[int], rows: int, like: Tensor) -> Tensor:
    """(B, rows), true where a sequence has the row."""
    return torch.arange(rows, device=like.device) < _integers(lengths, like)[:, None]


def packed(x: Tensor, lengths: Sequence[int]) -> Tensor:
    return x[in_use(lengths, x.shape[1], x)]


def padded(x: Tensor, lengths: Sequence[int], rows: int) -> Tensor:
    """The inverse of `packed`, with zeros."""
    result = x.new_zeros(len(lengths), rows, *x.shape[1:])
    result[in_use(lengths, rows, x)] = x
    return result


def fp8_scale(x: Tensor) -> Tensor:
    least, most = x.aminmax()
    return torch.maximum(-least, most).float() / torch.finfo(torch.float8_e4m3fn).max


def quantised(x: Tensor, scale: Tensor) -> Tensor:
    return (x / scale).to(torch.float8_e4m3fn)


def dense(case: Case, q: Tensor, k: Tensor, v: Tensor) -> Call:
    keywords = {}
    if min(case.q_lengths) < case.queries:
        keywords["q_lengths"] = _integers(case.q_lengths, q)
    if min(case.kv_lengths) < case.keys:
        keywords["kv_lengths"] = _integers(case.kv_lengths, q)
    return Call(q, k, v, keywords)


def as_the_case_says(case: Case, q: Tensor, k: Tensor, v: Tensor) -> Call:
    keywords = dense(case, q, k, v).keywords

    def pack(side: str, lengths: list[int], *tensors: Tensor) -> list[Tensor]:
        keywords[f"cu_seqlens_{side}"] = _integers([0, *itertools.accumulate(lengths)], q)
        keywords[f"max_seqlen_{side}"] = max(lengths)
        return [packed(x, lengths) for x in tensors]

    scales = {n: fp8_scale(x) for n, x in (("q", q), ("k", k), ("v", v)) if n in case.fp8_operands}
    if case.has("packed") or case.has("mixed"):
        keywords.pop("q_lengths", None)
        (q,) = pack("q", case.q_lengths, q)
    if case.has("packed"):
        keywords.pop("kv_lengths", None)
        k, v = pack("k", case.kv_lengths, k, v)
    if case.has("paged"):
        pages = case.batch * case.keys // case.page_size
        order = torch.randperm(pages, generator=torch.Generator().manual_seed(0)).to(k.device)
        k, v = (x.view(pages, case.page_size, *x.shape[2:])[order] for x in (k, v))
        keywords["page_table"] = order.argsort().int().view(case.batch, -1)
        keywords["kv_lengths"] = _integers(case.kv_lengths, q)
    q, k, v = (
        quantised(x, scales[name]) if name in scales else x
        for name, x in (("q", q), ("k", k), ("v", v))
    )
    return Call(q, k, v, keywords | {f"{name}_scale": x for name, x in scales.items()})


def separated(case: Case, mixed: Call) -> list[Call]:
    """A mixed batch as one call for its prefills, and one for its decoding steps."""
    count = case.prefills
    prefills, steps = mixed.q.tensor_split([count * case.queries])
    parts = (
        (prefills.view(count, -1, *steps.shape[1:]), slice(count)),
        (steps[:, None], slice(count, None)),
    )
    names = "page_table", "kv_lengths"
    return [
        Call(q, mixed.k, mixed.v, {name: mixed.keywords[name][sequences] for name in names})
        for q, sequences in parts
    ]
