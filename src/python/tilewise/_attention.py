"""Attention over dense batches, packed batches and paged caches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar, overload

from ._frameworks import framework_of
from ._keywords import (
    DENSE,
    PACKED,
    PAGED,
    expect_operands,
    flag,
    integers,
    read_options,
    read_packing,
)
from ._native.call import forward
from ._native.framework import Framework, Given

if TYPE_CHECKING:
    from typing_extensions import Unpack

Array = TypeVar("Array")


class Keywords(TypedDict, total=False):
    causal: bool
    window: tuple[int | None, int | None] | None
    scale: float | None
    q_offset: Any
    q_lengths: Any
    kv_starts: Any
    kv_lengths: Any
    out_dtype: Any
    softcap: float | None
    alibi_slopes: Any
    sinks: Any
    bias: Any
    mask: Any
    dropout: float
    seed: Any
    deterministic: bool
    batch_invariant: bool
    backend: str
    q_scale: Any
    k_scale: Any
    v_scale: Any
    check_lengths: bool


@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: Literal[False] = False, **options: Unpack[Keywords]
) -> Array: ...
@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: Literal[True], **options: Unpack[Keywords]
) -> tuple[Array, Array]: ...
@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: bool, **options: Unpack[Keywords]
) -> Array | tuple[Array, Array]: ...


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    scale: float | None = None,
    q_scale: float | Array | None = None,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    q_offset: int | Array | Sequence[int] | None = None,
    q_lengths: Array | Sequence[int] | None = None,
    kv_starts: Array | Sequence[int] | None = None,
    kv_lengths: Array | Sequence[int] | None = None,
    out_dtype: Any = None,
    softcap: float | None = None,
    alibi_slopes: Array | Sequence[float] | None = None,
    sinks: Array | Sequence[float] | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    deterministic: bool = False,
    batch_invariant: bool = False,
    check_lengths: bool = False,
    return_lse: bool = False,
    backend: str = "auto",
) -> Array | tuple[Array, Array]:
    """softmax(scale * q k^T) v, exactly, and in memory linear in the lengths.

    Takes PyTorch tensors or NumPy arrays and returns the same kind. On a GPU the work is enqueued
    on the current stream. A row that sees no key gives 0. Gradients flow from out and lse to q, k,
    v, bias and sinks, unless k is fp8.

    Args:
        q: (B, Sq, H, D).
        k: (B, Sk, Hk, D). Hk divides H. Of q's type, or float8_e4m3fn under a 16-bit q.
        v: (B, Sk, Hk, Dv), of k's type.
        causal: Hide keys after the query's position.
        window: (left, right), how many keys are seen on each side of it. None leaves a side open.
        scale: D ** -0.5 by default.
        q_scale: What an fp8 q is multiplied by: a number, or an array that broadcasts to (B, Hk).
        k_scale: Likewise.
        v_scale: Likewise.
        q_offset: The position of query row 0, for all sequences or (B,) for each. By default the
            last query lines up with the last key; 0 gives PyTorch's top-left rule.
        q_lengths: (B,). Later rows are empty.
        kv_starts: (B,). The first key in use.
        kv_lengths: (B,). One past the last key in use.
        out_dtype: q's type (bfloat16 if that is fp8), or float32.
        softcap: Scores become softcap * tanh(score / softcap).
        alibi_slopes: (H,) or (B, H). Scores lose slope * |position - key|.
        sinks: (H,). One more logit in each denominator, with no value.
        bias: Added to the scores. Has q's type or float32, and broadcasts to (B, H, Sq, Sk).
        mask: Boolean, and broadcasts likewise. True keeps the key.
        dropout: The probability of dropping a weight.
        seed: For dropout: an integer, or an int64 array on q's device. By default it is drawn
            afresh, for tensors from PyTorch's generator.
        deterministic: Bitwise repeatable gradients. The forward pass always is.
        batch_invariant: A sequence's bits depend on no other sequence, nor on Sk's capacity.
        check_lengths: On a GPU, wait for the stream and report a bad length or page number. It
            is otherwise clamped. The CPU always reports it.
        return_lse: Also return the log of each row's denominator, (B, H, Sq).
        backend: "auto", or one of `backends()`, which runs or refuses but never falls back.

    Returns:
        out (B, Sq, H, Dv), or (out, lse).

    Raises:
        ValueError, TypeError: An argument is malformed.
        Unsupported: No backend takes the problem.
    """
    framework = framework_of("q", q)
    expect_operands(framework, q, k, v, DENSE, DENSE)
    direct = framework.runs_directly(q, k, v, bias, sinks, mask)
    if not direct:
        q, k, v, bias = framework.autocast(q, k, v, bias)
    # fmt: off
    given = read_options(
        framework, q, causal, window, scale, q_offset, q_lengths, kv_starts, kv_lengths, out_dtype,
        softcap, alibi_slopes, sinks, bias, mask, dropout, seed, deterministic, batch_invariant,
        backend, q_scale, k_scale, v_scale, check_lengths,
    )
    # fmt: on
    result: Array | tuple[Array, Array] = _run(framework, direct, q, k, v, given, return_lse)
    return result


def attention_varlen(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array | Sequence[int],
    cu_seqlens_k: Array | Sequence[int],
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    return_lse: bool = False,
    **options: Unpack[Keywords],
) -> Any:
    """`attention` for sequences of different lengths, laid end to end without padding.

    Args:
        q: (Tq, H, D).
        k: (Tk, Hk, D).
        v: (Tk, Hk, Dv).
        cu_seqlens_q: (B + 1,). Sequence b is rows cu_seqlens_q[b] to cu_seqlens_q[b + 1] - 1.
        cu_seqlens_k: Likewise.
        max_seqlen_q: No sequence has more queries.
        max_seqlen_k: No sequence has more keys.
        options: Those of `attention`, but for bias and mask. Positions count from the start of
            each sequence.

    Returns:
        out (Tq, H, Dv), or (out, lse) with lse (H, Tq). A row that belongs to no sequence has out
        0, lse -inf and gradients 0.
    """
    framework = framework_of("q", q)
    expect_operands(framework, q, k, v, PACKED, PACKED)
    places = read_packing(framework, q, "_q", cu_seqlens_q, max_seqlen_q)
    places |= read_packing(framework, q, "_k", cu_seqlens_k, max_seqlen_k)
    return _run(framework, *prepare(framework, q, k, v, places, options), return_lse)


def attention_paged(
    q: Array,
    k_pages: Array,
    v_pages: Array,
    page_table: Array | Sequence[Sequence[int]],
    kv_lengths: Array | Sequence[int],
    *,
    cu_seqlens_q: Array | Sequence[int] | None = None,
    max_seqlen_q: int | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """`attention` to a paged cache, which is never copied or padded. There is no backward pass.

    Args:
        q: (B, Sq, H, D), or (Tq, H, D) with cu_seqlens_q. Packed, it can mix prefill chunks with
            decoding steps.
        k_pages: (N, page_size, Hk, D), with any page size.
        v_pages: (N, page_size, Hk, Dv).
        page_table: (B, max_pages). Key j of sequence b is row j % page_size of the page
            page_table[b, j // page_size]. Entries past a sequence's length do not matter.
        kv_lengths: (B,). How many keys each sequence has, those of its queries included.
        cu_seqlens_q: As for `attention_varlen`.
        max_seqlen_q: Likewise.
        options: Those of `attention`, where Sk is max_pages * page_size.

    Returns:
        out, shaped like q but for Dv, or (out, lse).
    """
    framework = framework_of("q", q)
    packed = cu_seqlens_q is not None or max_seqlen_q is not None
    expect_operands(framework, q, k_pages, v_pages, PACKED if packed else DENSE, PAGED)
    places = {
        "page_table": integers(framework, q, "page_table", page_table),
        "kv_lengths": integers(framework, q, "kv_lengths", kv_lengths),
    }
    if packed:
        places |= read_packing(framework, q, "_q", cu_seqlens_q, max_seqlen_q)
    return _run(framework, *prepare(framework, q, k_pages, v_pages, places, options), return_lse)


def prepare(
    framework: Framework, q: Any, k: Any, v: Any, places: Given, options: Any
) -> tuple[bool, Any, Any, Any, Given]:
    """Whether the call runs directly, and its arguments. `places` say where the rows lie."""
    bias = options.get("bias")
    direct = framework.runs_directly(q, k, v, bias, options.get("sinks"), options.get("mask"))
    if not direct:
        q, k, v, options["bias"] = framework.autocast(q, k, v, bias, "page_table" in places)
    return direct, q, k, v, read_options(framework, q, **options) | places


def _run(
    framework: Framework, direct: bool, q: Any, k: Any, v: Any, given: Given, return_lse: Any
) -> Any:
    with_lse = return_lse is not False and flag("return_lse", return_lse)
    if direct:
        results = forward(framework, q, k, v, given, with_lse)
    else:
        from . import ops

        results = ops.attention(q, k, v, given)
    return results if with_lse else results[0]
