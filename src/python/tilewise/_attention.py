"""Dense attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar, overload

from ._call import Call, Options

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
    return_lse: bool = False,
    backend: str = "auto",
) -> Array | tuple[Array, Array]:
    """softmax(scale * q k^T) v, exactly, and in memory linear in the lengths.

    Takes PyTorch tensors or NumPy arrays and returns the same kind. On a GPU the work is enqueued
    on the current stream. A row that sees no key gives 0.

    Args:
        q: (B, Sq, H, D).
        k: (B, Sk, Hk, D). Hk divides H.
        v: (B, Sk, Hk, Dv).
        causal: Hide keys after the query's position.
        window: (left, right), how many keys are seen on each side of it. None leaves a side open.
        scale: D ** -0.5 by default.
        q_offset: The position of query row 0, for all sequences or (B,) for each. By default the
            last query lines up with the last key; 0 gives PyTorch's top-left rule.
        q_lengths: (B,). Later rows are empty.
        kv_starts: (B,). The first key in use.
        kv_lengths: (B,). One past the last key in use.
        out_dtype: q's type, or float32.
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
        return_lse: Also return the log of each row's denominator, (B, H, Sq).
        backend: "auto", or one of `backends()`, which runs or refuses but never falls back.

    Returns:
        out (B, Sq, H, Dv), or (out, lse).

    Raises:
        ValueError, TypeError: An argument is malformed.
        Unsupported: No backend takes the problem.
    """
    # fmt: off
    call = Call(q, k, v, Options(
        causal, window, scale, q_offset, q_lengths, kv_starts, kv_lengths, out_dtype, softcap,
        alibi_slopes, sinks, bias, mask, dropout, seed, deterministic, batch_invariant, return_lse,
        backend,
    ))
    # fmt: on
    out = call.allocate("out", call.out_shape, call.out_dtype)
    lse = call.allocate("lse", call.lse_shape, call.lse_dtype) if return_lse else None
    call.run()
    if call.out_shape[3] != call.value_size:
        out = out[..., : call.value_size].contiguous()
    result: Array | tuple[Array, Array] = (out, lse) if return_lse else out  # type: ignore[assignment]
    return result
