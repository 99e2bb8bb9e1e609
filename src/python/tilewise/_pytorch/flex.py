"""torch.nn.attention.flex_attention.flex_attention, on Tilewise, and with no compiler."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from .._attention import attention
from .._block_mask import BlockMask, from_strips
from .._frameworks import torch_tensors
from .._keywords import expect_axes
from .._native.abi import Unsupported
from . import captures, fallback, interception, mask_mods
from .heads_first import attention_heads_first


class _Converted(NamedTuple):
    mask: BlockMask
    steps: list[Any]
    """The mask_mod's program, with the call's batch and heads, and the state of the lists."""
    copies: list[Tensor]


_converted: weakref.WeakKeyDictionary[Any, _Converted] = weakref.WeakKeyDictionary()


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """PyTorch's flex_attention: heads before rows.

    A call goes to PyTorch, with one RuntimeWarning for each cause, if it has a score_mod, asks for
    max_scores, has PyTorch's BlockMask under torch.compile, or is one that `sdpa` would hand over.

    Args:
        query: (B, H, L, E).
        key: (B or 1, Hk, S, E).
        value: (B or 1, Hk, S, Ev).
        block_mask: PyTorch's BlockMask, or Tilewise's. PyTorch's is converted on first use, and
            again whenever its mask_mod or a tensor that this has captured has changed.
        kernel_options: Hints to PyTorch's compiler, which change no result.
    """
    for name, x in (("query", query), ("key", key), ("value", value)):
        expect_axes(torch_tensors, name, x, ("B", "H", "S", "D"), "query")
    reason = _reason_to_hand_over(query, key, value, score_mod, block_mask, return_aux)
    if reason is not None:
        if isinstance(block_mask, BlockMask):
            raise Unsupported(f"{reason}, and PyTorch does not take Tilewise's BlockMask")
        fallback.warn_once(reason)
        arguments = score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options
        return flex.flex_attention(query, key, value, *arguments, return_aux=return_aux)
    if return_lse and return_aux is not None:
        raise ValueError("return_lse and return_aux are both given; expected at most one")
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise ValueError(
            f"query and key have {query.shape[1]} and {key.shape[1]} heads; expected as many, or "
            "enable_gqa=True"
        )
    if key.shape[0] == value.shape[0] == 1 != query.shape[0]:
        key, value = (x.expand(query.shape[0], -1, -1, -1) for x in (key, value))

    def attend(mask: BlockMask | None) -> Any:
        if return_lse or (return_aux is not None and return_aux.lse):
            q, k, v = (x.transpose(1, 2) for x in (query, key, value))
            return attention(q, k, v, scale=scale, block_mask=mask, return_lse=True)
        return attention_heads_first(query, key, value, scale=scale, block_mask=mask), None

    if block_mask is None or isinstance(block_mask, BlockMask):
        out, lse = attend(block_mask)
    else:
        out, lse = _with_converted(block_mask, query, attend)
    out = out.transpose(1, 2)
    if return_aux is not None:
        return out, flex.AuxOutput(lse=lse)
    return (out, lse) if return_lse else out


def _reason_to_hand_over(
    q: Tensor, k: Tensor, v: Tensor, score_mod: Any, block_mask: Any, return_aux: Any
) -> str | None:
    if score_mod is not None and score_mod is not flex._identity:
        return "a score_mod needs a compiler; attention() has bias, softcap and alibi_slopes"
    if return_aux is not None and return_aux.max_scores:
        return "max_scores is asked for, and Tilewise never finds a row's exact maximum"
    if k.dtype != q.dtype:
        return "key and query differ in type"
    if torch.compiler.is_compiling() and isinstance(block_mask, flex.BlockMask):
        return "under torch.compile, convert the mask with tilewise.BlockMask.from_flex"
    return interception.reason(q, k, v, None) or fallback.refusal(q, k, v, block_mask is not None)


def _with_converted(blocks: Any, query: Tensor, attend: Callable[[BlockMask], Any]) -> Any:
    """The last conversion is used at once, while the device checks that it still holds. If it does
    not, that result is dropped."""
    batch, heads = query.shape[:2]

    def convert() -> BlockMask:
        return from_strips(*mask_mods.strips_of_blocks(blocks, batch, heads))

    # Each replay of a graph must evaluate the mask_mod anew.
    if not isinstance(blocks, flex.BlockMask) or not torch_tensors.may_synchronise(query):
        return attend(convert())
    lists = (
        blocks.kv_num_blocks,
        blocks.kv_indices,
        blocks.full_kv_num_blocks,
        blocks.full_kv_indices,
    )
    program = captures.Program(blocks.mask_mod, blocks.kv_indices.device)
    steps, watched = (
        [*program.steps, batch, heads, blocks.seq_lengths, blocks.BLOCK_SIZE],
        program.captured,
    )
    for x in lists:
        if x is not None and x.is_inference():  # It has no version.
            watched.append(x)
            steps.append(x.shape)
        elif x is not None:
            steps.append(
                (weakref.ref(x.untyped_storage()), x.storage_offset(), x.shape, x._version)
            )

    last = _converted.get(blocks)
    if last is not None and last.steps == steps:
        all_were_equal = captures.start_comparing(watched, last.copies)
        result = attend(last.mask)
        if all_were_equal():
            return result
    with torch.inference_mode(False):  # A later call may have to save the mask for its gradients.
        last = _converted[blocks] = _Converted(
            convert(), steps, [x.detach().clone() for x in watched]
        )
    return attend(last.mask)
