"""Writes new keys and values into a cache."""

from collections.abc import Sequence
from typing import TypeVar

from ._frameworks import framework_of
from ._keywords import (
    DENSE,
    PACKED,
    PAGED,
    expect_axes,
    expect_no_gradient,
    flag,
    integers,
    read_packing,
    read_scales,
)
from ._native.append import CACHES, write
from ._native.framework import Given

Array = TypeVar("Array")


def append(
    k: Array,
    v: Array | None,
    k_cache: Array,
    v_cache: Array | None,
    kv_lengths: Array | Sequence[int] | None = None,
    *,
    slot_mapping: Array | Sequence[int] | None = None,
    page_table: Array | Sequence[Sequence[int]] | None = None,
    cu_seqlens: Array | Sequence[int] | None = None,
    max_seqlen: int | None = None,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    check_lengths: bool = False,
) -> None:
    """Makes k and v the last keys and values of each sequence in a cache, in place.

    Args:
        k: (B, S, Hk, D), or (T, Hk, D) with cu_seqlens or slot_mapping.
        v: Likewise, with Dv. None for a latent cache, whose values are part of its keys.
        k_cache: (B, Sk, Hk, D), or (N, page_size, Hk, D) with page_table or slot_mapping. Of k's
            type, or float8_e4m3fn.
        v_cache: Likewise, with Dv. None if v is.
        kv_lengths: (B,). They already count the new tokens, so attention takes the same array.
        slot_mapping: (T,), in place of kv_lengths, page_table and cu_seqlens. A token goes to row
            slot % page_size of page slot // page_size. One with a negative slot is skipped.
        page_table: As for `attention_paged`.
        cu_seqlens: (B + 1,). Sequence b adds rows cu_seqlens[b] to cu_seqlens[b + 1] - 1.
        max_seqlen: No sequence adds more.
        k_scale: As for `attention`. An fp8 cache stores k / k_scale, saturating at 448.
        v_scale: Likewise.
        check_lengths: On a GPU, wait for the stream and report a bad length or page number. Its
            tokens are otherwise dropped. The CPU always reports it.
    """
    framework = framework_of("k", k)
    packed = cu_seqlens is not None or max_seqlen is not None
    given: Given = {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache}
    if v is None and v_cache is None:
        del given["v"], given["v_cache"]
    operands = list(given.values())
    by_slot = slot_mapping is not None
    token_axes = PACKED if packed or by_slot else DENSE
    cache_axes = PAGED if page_table is not None or by_slot else DENSE
    for name, operand in given.items():
        expect_axes(framework, name, operand, cache_axes if name in CACHES else token_axes, "k")
        expect_no_gradient(framework, name, operand, "append under torch.no_grad()")
    if by_slot:  # An array keeps its type, since engines use int64.
        is_array = isinstance(slot_mapping, framework.array_type)
        given["slot_mapping"] = (
            slot_mapping if is_array else integers(framework, k, "slot_mapping", slot_mapping)
        )
    if kv_lengths is not None or not by_slot:
        given["kv_lengths"] = integers(framework, k, "kv_lengths", kv_lengths)
    if page_table is not None:
        given["page_table"] = integers(framework, k, "page_table", page_table)
    if packed:
        given |= read_packing(framework, k, "", cu_seqlens, max_seqlen)
    given |= read_scales(framework, k, k_scale=k_scale, v_scale=v_scale)
    if flag("check_lengths", check_lengths):
        given["check_lengths"] = True

    if framework.runs_directly(*operands):
        write(framework, given)
    else:
        from . import ops

        ops.append(given)
