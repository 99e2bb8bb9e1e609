"""flash_attn_with_kvcache, for versions 2 and 3: rotate, append to the cache, then attend."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._append import append
from .._attention import attention, attention_paged
from .._frameworks import torch_tensors
from .._keywords import DENSE, PACKED, expect_axes, integer
from . import _chunks, _common, _rotary


class Cache(NamedTuple):
    k: Tensor
    v: Tensor
    seqlens: int | Tensor | None  # Before the append.
    batch_idx: Tensor | None
    leftpad: Tensor | None
    page_table: Tensor | None


class NewTokens(NamedTuple):
    k: Tensor | None
    v: Tensor | None
    cu_seqlens: Tensor | None = None


class Rotary(NamedTuple):
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    seqlens: Tensor | None = None  # Each sequence's first position, if not the cache's length.


@torch.no_grad()
def append_and_attend(
    q: Tensor,
    cache: Cache,
    new: NewTokens,
    rotary: Rotary,
    options: dict[str, Any],
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    chunk: int = 0,
) -> Any:
    """`options` are keywords of tilewise.attention, and `chunk` is attention_chunk."""
    _expect_arguments(q, cache, new, rotary, cu_seqlens_q)
    batch = len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    k_cache, v_cache, table = cache.k, cache.v, cache.page_table
    # A dense cache is also a paged one, with one page for each sequence.
    if cache.batch_idx is not None:
        table = cache.batch_idx[:, None]
    elif table is None and (cu_seqlens_q is not None or chunk):
        table = torch.arange(batch, dtype=torch.int32, device=q.device)[:, None]
    elif table is None:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]

    capacity = k_cache.shape[1] * (1 if table is None else table.shape[-1])
    most = capacity - (new.k.shape[1] if new.k is not None and new.cu_seqlens is None else 0)
    # Without causality, a window or chunks, flash-attn puts each query at the first one's position.
    queries_advance = options["causal"] or options["window"] != (None, None) or chunk > 0
    if rotary.cos is not None and rotary.sin is not None:
        _expect_tables(rotary.cos, rotary.sin, capacity, q.shape[-1])
        if rotary.seqlens is None and cu_seqlens_q is None:
            most = min(most, len(rotary.cos) - (q.shape[1] if queries_advance else 1))
    lengths = _read_lengths(capacity if cache.seqlens is None else cache.seqlens, q, batch, most)

    if new.k is not None and new.v is not None:
        k = new.k
        if rotary.cos is not None and rotary.sin is not None:
            tables = rotary.cos, rotary.sin, rotary.interleaved
            first = lengths if rotary.seqlens is None else rotary.seqlens
            q_positions = _rotary.positions(q, first, cu_seqlens_q, queries_advance)
            q = _rotary.rotate_at(q, q_positions, *tables)
            k = _rotary.rotate_at(k, _rotary.positions(k, first, new.cu_seqlens), *tables)
        where: dict[str, Any] = {"page_table": table}
        if new.cu_seqlens is None:
            lengths = lengths + k.shape[1]
        else:
            lengths = lengths + new.cu_seqlens.diff()
            where.update(cu_seqlens=new.cu_seqlens, max_seqlen=min(len(k), capacity))
        if k.dtype != k_cache.dtype:  # Quantised on the way in.
            where.update(k_scale=options.get("k_scale"), v_scale=options.get("v_scale"))
        append(k, new.v, k_cache, v_cache, lengths, **where)

    if chunk and table is not None:
        pages = cache._replace(seqlens=lengths, page_table=table)
        return _attend_in_chunks(chunk, q, cu_seqlens_q, max_seqlen_q, pages, options)
    needs_padding = q.shape[-1] % 8 or v_cache.shape[-1] % 8
    if cache.batch_idx is not None and needs_padding and cu_seqlens_q is None:
        # GPU kernels need these head sizes padded, and pages are never copied, so gather the rows.
        k_cache, v_cache, table = k_cache[cache.batch_idx], v_cache[cache.batch_idx], None
    options = {**options, "kv_starts": cache.leftpad}
    with _common.without_autocast(q):
        if table is None:
            return attention(q, k_cache, v_cache, kv_lengths=lengths, **options)
        options.update(cu_seqlens_q=cu_seqlens_q, max_seqlen_q=max_seqlen_q)
        return attention_paged(q, k_cache, v_cache, table, lengths, **options)


def _attend_in_chunks(
    size: int, q: Tensor, cu_seqlens_q: Any, max_seqlen_q: Any, cache: Any, options: dict[str, Any]
) -> Any:
    """Each chunk gets its sequence's row of the page table, and its own range of the keys."""
    if cu_seqlens_q is None:
        result = _attend_in_chunks(size, *_common.as_packed("q", q), cache, options)
        return _common.as_dense(result, q.shape[:2])
    max_seqlen_q = integer(torch_tensors, "max_seqlen_q", max_seqlen_q)
    first = torch.zeros_like(cache.seqlens) if cache.leftpad is None else cache.leftpad
    chunks = _chunks.cut(size, cu_seqlens_q, max_seqlen_q, cache.seqlens - first, options)
    bounds = first[:, None] + chunks.keys
    with _common.without_autocast(q):
        return attention_paged(
            q,
            cache.k,
            cache.v,
            cache.page_table.repeat_interleave(bounds.shape[1] - 1, 0),
            bounds[:, 1:].flatten(),
            kv_starts=bounds[:, :-1].flatten(),
            cu_seqlens_q=chunks.cu_seqlens_q,
            max_seqlen_q=max_seqlen_q,
            **chunks.options,
        )


def _expect_arguments(
    q: Tensor, cache: Cache, new: NewTokens, rotary: Rotary, cu_seqlens_q: Tensor | None
) -> None:
    if (new.k is None) != (new.v is None) or (rotary.cos is None) != (rotary.sin is None):
        raise ValueError("k goes with v, and rotary_cos with rotary_sin; expected both or neither")
    if new.k is not None and cache.seqlens is None:
        raise ValueError("k is given but cache_seqlens is not; expected where to write it")
    if new.k is None and rotary.cos is not None:
        raise ValueError("rotary_cos is given but k is not; expected new keys to rotate")
    expect_axes(torch_tensors, "q", q, DENSE if cu_seqlens_q is None else PACKED)
    expect_axes(torch_tensors, "k_cache", cache.k, DENSE)
    expect_axes(torch_tensors, "v_cache", cache.v, DENSE)
    if new.k is not None:
        expect_axes(torch_tensors, "k", new.k, DENSE if new.cu_seqlens is None else PACKED)
    _common.expect_tensors(
        rotary_cos=rotary.cos,
        rotary_sin=rotary.sin,
        rotary_seqlens=rotary.seqlens,
        cache_batch_idx=cache.batch_idx,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k_new=new.cu_seqlens,
    )


def _expect_tables(cos: Tensor, sin: Tensor, capacity: int, size: int) -> None:
    if cos.shape != sin.shape or cos.ndim != 2 or len(cos) < capacity or 2 * cos.shape[1] > size:
        raise ValueError(
            f"rotary_cos and rotary_sin have shapes {tuple(cos.shape)} and {tuple(sin.shape)}; "
            f"expected both to be (at least {capacity}, at most {size // 2})"
        )


def _read_lengths(cache_seqlens: Any, q: Tensor, batch: int, most: int) -> Tensor:
    """As a tensor, (B,). The values are checked unless that would synchronise a GPU."""
    if not isinstance(cache_seqlens, Tensor):
        lengths = [integer(torch_tensors, "cache_seqlens", cache_seqlens)]
    elif cache_seqlens.shape != (batch,):
        raise ValueError(
            f"cache_seqlens has shape {tuple(cache_seqlens.shape)}; expected (B) = ({batch})"
        )
    elif cache_seqlens.is_cpu and not torch.compiler.is_compiling():
        lengths = cache_seqlens.tolist()
    else:
        lengths = []
    if not all(0 <= length <= most for length in lengths):
        raise ValueError(f"cache_seqlens is {cache_seqlens}; expected 0 to {most}")
    if isinstance(cache_seqlens, Tensor):
        return cache_seqlens
    return torch.full((batch,), cache_seqlens, dtype=torch.int32, device=q.device)
