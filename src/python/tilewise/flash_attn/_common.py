"""Translates flash-attn's arguments and results, for versions 2 and 3."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._attention import attention, attention_paged, attention_varlen
from .._frameworks import torch_tensors
from .._keywords import DENSE, array, expect_axes, real


def expect_tensors(**optional: Any) -> None:
    for name, x in optional.items():
        if x is not None:
            array(torch_tensors, name, x)


def unbind(name: str, packed: Tensor, rank: int) -> Sequence[Tensor]:
    """Splits "qkv" or "kv", which has one slice for each letter of its name."""
    if not isinstance(packed, Tensor):
        raise TypeError(f"{name} is a {type(packed).__name__}; expected {torch_tensors.kind}")
    if packed.ndim != rank or packed.shape[-3] != len(name):
        rows = "B, S" if rank == 5 else "T"
        expected = f"({rows}, {len(name)}, H, D)"
        raise ValueError(f"{name} has shape {tuple(packed.shape)}; expected {expected}")
    return packed.unbind(-3)


def score_options(
    scale: float | None,
    causal: bool,
    window: Sequence[Any],
    softcap: float,
    alibi_slopes: Tensor | None = None,
) -> dict[str, Any]:
    """As keywords of tilewise.attention. flash-attn spells "none" as -1 or 0."""
    if window is None or len(window) != 2 or window[0] is None or window[1] is None:
        raise ValueError(f"window_size is {window!r}; expected (left, right), with -1 for no bound")
    left, right = window
    options: dict[str, Any] = {
        "causal": bool(causal),
        "window": (int(left) if left >= 0 else None, int(right) if right >= 0 else None),
    }
    if scale is not None:
        options["scale"] = torch_tensors.unwrapped(scale)
    if type(softcap) is not float:
        softcap = real("softcap", torch_tensors.unwrapped(softcap))
    if not softcap <= 0:
        options["softcap"] = softcap
    if alibi_slopes is not None:
        options["alibi_slopes"] = array(torch_tensors, "alibi_slopes", alibi_slopes).detach()
    return options


def read_packing(cu_q: Tensor, cu_k: Tensor, max_q: Any, max_k: Any) -> tuple[Any, ...]:
    expect_tensors(cu_seqlens_q=cu_q, cu_seqlens_k=cu_k)
    return cu_q, cu_k, torch_tensors.unwrapped(max_q), torch_tensors.unwrapped(max_k)


def as_packed(name: str, x: Tensor) -> tuple[Tensor, Tensor, int]:
    """A dense batch as a packed one, with its cu_seqlens and max_seqlen."""
    expect_axes(torch_tensors, name, x, DENSE)
    starts = torch.arange(len(x) + 1, dtype=torch.int32, device=x.device) * x.shape[1]
    return x.flatten(0, 1), starts, x.shape[1]


def as_dense(result: Any, rows: Sequence[int]) -> Any:
    """The out, or (out, lse), of queries that went through `as_packed`. `rows` is (B, Sq)."""
    if isinstance(result, Tensor):
        return torch.unflatten(result, 0, rows)
    return as_dense(result[0], rows), result[1].unflatten(1, rows).transpose(0, 1)


def without_autocast(q: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Keeps autocast from changing a 16-bit q's type. flash-attn ignores autocast, so its callers
    pick a type by hand and expect it back. An fp32 q, which flash-attn refuses, is still cast."""
    is_narrow = array(torch_tensors, "q", q).dtype in (torch.float16, torch.bfloat16)
    if is_narrow and torch._C._is_any_autocast_enabled() and not q.is_meta:
        device = q.device.type
        if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != q.dtype:
            return torch.autocast(device, q.dtype)
    return contextlib.nullcontext()


def attend(
    q: Tensor, k: Tensor, v: Tensor, packing: tuple[Any, ...], table: Tensor | None, options: Any
) -> Any:
    """Dense without `packing`. With a page table, cu_seqlens_k only gives the lengths."""
    with without_autocast(q):
        if not packing:
            return attention(q, k, v, **options)
        if table is None:
            return attention_varlen(q, k, v, *packing, **options)
        cu_q, cu_k, max_q, _ = packing
        options = {"kv_lengths": cu_k.diff(), **options}
        return attention_paged(q, k, v, table, cu_seqlens_q=cu_q, max_seqlen_q=max_q, **options)


def lse_of_version_2(lse: Tensor) -> Tensor:
    """FlashAttention-2 gives +inf for a row that sees no key."""
    return lse.masked_fill(lse == -math.inf, math.inf)
