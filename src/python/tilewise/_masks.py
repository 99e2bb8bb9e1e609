"""The mask that a Transformers model hands to its layers, without its Sq x Sk elements.

Transformers describes a mask by a function of (batch, head, query, key), composed from a few named
parts. The mask carries its meaning as `tilewise_options`: an option for each part if all have one,
and otherwise a boolean mask.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils


class _LazyMask(Tensor):
    """The additive mask of eager attention, which is what a model expects under a name that it does
    not know. Some compute with it, or edit it: then it is built, and is an ordinary mask."""

    build: Callable[[], Tensor]
    tilewise_options: dict[str, Any] | None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def built(mask: _LazyMask) -> Tensor:
            mask.tilewise_options = None
            return mask.build()

        args, kwargs = tree_map_only(cls, built, (args, kwargs or {}))
        return op(*args, **kwargs)


def dense(mask: Tensor) -> Tensor:
    return mask.build() if isinstance(mask, _LazyMask) else mask


def _meaning(function: Any) -> dict[str, Any] | None:
    """As options, or None if some part has no option."""
    if function is masking_utils.causal_mask_function:
        return {"causal": True}
    if function is masking_utils.bidirectional_mask_function:
        return {}
    if torch.compiler.is_compiling() or function.__module__ != masking_utils.__name__:
        return None
    closure = inspect.getclosurevars(function).nonlocals
    match function.__qualname__.partition(".")[0]:
        case "sliding_window_overlay":
            return {"window": (closure["sliding_window"] - 1, None)}
        case "sliding_window_bidirectional_overlay":
            return {"window": (closure["sliding_window"],) * 2}
        case "packed_sequence_mask_function":
            return {"packing": _packing(closure["packed_sequence_mask"])}
        case "remap_positions_for_packed_sequence":  # Within a document, distances stay the same.
            return _meaning(closure["mask_function"])
        case "and_masks":
            meaning: dict[str, Any] = {}
            for part in map(_meaning, closure["mask_functions"]):
                if part is None or part.keys() & meaning.keys():
                    return None
                meaning.update(part)
            return meaning
    return None


def _packing(documents: Tensor) -> tuple[Tensor, int]:
    """From each token's document, (B, S), the cu_seqlens and max_seqlen of the flattened batch."""
    opens = documents.diff(prepend=documents[:, :1] - 1).flatten()
    starts = torch.cat([opens, opens.new_ones(1)]).nonzero()[:, 0].int()
    return starts, int(starts.diff().max())


def _padding(real: Tensor, may_synchronise: bool) -> dict[str, Any]:
    """From which keys are real, (B, Sk). Lengths let a kernel skip padding; holes need the mask."""
    if may_synchronise:
        if real.all():
            return {}
        starts = real.int().argmax(1).int()
        ends = starts + real.sum(1, dtype=torch.int32)
        key = torch.arange(real.shape[1], device=real.device)
        if torch.equal(real, (key >= starts[:, None]) & (key < ends[:, None])):
            return {"kv_starts": starts, "kv_lengths": ends}
    return {"mask": real[:, None, None, :]}


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: Any = "cpu",
    **kwargs: Any,
) -> Tensor:
    if isinstance(q_offset, Tensor):
        q_offset = q_offset.clone()  # A static cache advances its own in place.

    def visible() -> Tensor:
        sizes = batch_size, q_length, kv_length, q_offset, kv_offset
        mask: Tensor = masking_utils.sdpa_mask(
            *sizes,
            mask_function=mask_function,
            attention_mask=attention_mask,
            allow_is_causal_skip=False,
            use_vmap=kwargs.get("use_vmap", False),
            device=device,
        )
        return mask

    def additive() -> Tensor:
        zero = torch.zeros((), dtype=dtype, device=device)
        return torch.where(visible(), zero, torch.finfo(dtype).min)

    # generate() makes a static cache's masks here, and passes them to a compiled decoding step,
    # which should see the same kinds of argument every time.
    compiled = torch.compiler.is_compiling() or (
        q_length == 1 and not kwargs.get("allow_is_causal_skip", True)
    )
    options = _meaning(mask_function)
    if options is None:
        options = {"mask": visible()}
    else:
        options["q_offset"] = q_offset - kv_offset
        if compiled or isinstance(q_offset, Tensor):
            zeros = torch.zeros(batch_size, dtype=torch.int32, device=device)
            options["q_offset"] = (zeros + options["q_offset"]).int()
        if attention_mask is not None:
            real = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
            options.update(_padding(real[:, kv_offset : kv_offset + kv_length], not compiled))

    mask: Any
    if compiled:
        mask = additive()  # One row, or else left out of the graph unless it is used.
    else:
        shape = batch_size, 1, q_length, kv_length
        mask = Tensor._make_wrapper_subclass(_LazyMask, shape, dtype=dtype, device=device)
        mask.build = functools.cache(additive)
    mask.tilewise_options = options
    return mask  # type: ignore[no-any-return]
