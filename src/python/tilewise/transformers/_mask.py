"""The mask that a model hands to its layers: eager attention's, without its Sq x Sk elements."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from .._block_mask import from_strips
from .._frameworks import torch_tensors
from .._native.block_mask import CELL
from .._pytorch.mask_mods import rows_in_a_strip
from ._tracing import Band, Conditions, trace, trace_indices
from ._visibility import Visibility

aten = torch.ops.aten


@dataclasses.dataclass
class _Storage:
    """What a mask shares with its aliases."""

    values: Tensor | None = None
    exposed: bool = False
    """`values` has been viewed or written to, so it may no longer match the description."""
    memo: dict[str, Any] = dataclasses.field(default_factory=dict)
    calls: dict[Any, Any] = dataclasses.field(default_factory=dict)
    """See _repeats. Masks that are only the same window share these."""


@functools.lru_cache(maxsize=16)
def _calls_under(window: Visibility) -> dict[Any, Any]:
    return {}


class LazyMask(Tensor):
    """The additive (B, 1, Sq, Sk) mask of eager attention, stored as the fields of a `Visibility`.

    Every operator sees the true values, so a model may do with it what it likes. Detaching, copying
    and moving keep the description, as checkpointing and offloading need. Anything else builds the
    values from it. torch.compile traces the fields, so the mask also crosses graph boundaries.
    """

    like: Tensor  # Gives the type and device, and torch.compile needs at least one inner tensor.
    shared: _Storage
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, like: Tensor, shape: Any, *fields: Any) -> Any:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)

    def __init__(self, like: Tensor, shape: Any, *fields: Any) -> None:
        self.like, self.shared = like, _Storage()
        vars(self).update(zip(Visibility._fields, fields, strict=True))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyMask(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    @property
    def exposed(self) -> bool:
        return self.shared.exposed

    @property
    def exposed_values(self) -> Tensor | None:
        return self.shared.values

    def __tensor_flatten__(self) -> tuple[list[str], dict[str, Any]]:
        # max_seqlen changes from batch to batch, and each value would be compiled anew.
        fields = _description(self).updated(max_seqlen=None)._asdict()
        tensors = [name for name, x in fields.items() if isinstance(x, Tensor)]
        constants = {name: x for name, x in fields.items() if name not in tensors}
        return ["like", *tensors, *["exposed_values"] * self.exposed], constants

    @staticmethod
    def __tensor_unflatten__(tensors: Any, constants: Any, shape: Any, strides: Any) -> LazyMask:
        fields = {**tensors, **constants}
        mask = LazyMask(fields["like"], shape, *(fields[name] for name in Visibility._fields))
        if "exposed_values" in fields:
            mask.shared = _Storage(fields["exposed_values"], exposed=True)
        return mask

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        mask = args[0]
        if isinstance(mask, LazyMask) and not mask.exposed:
            if op in (aten.detach.default, aten.alias.default):
                alias = LazyMask(mask.like, mask.shape, *_description(mask))
                alias.shared = mask.shared
                return alias
            if op in (aten.clone.default, aten._to_copy.default):
                like = op(mask.like, **{**kwargs, "memory_format": None})
                if like.is_floating_point():
                    fields = tree_map_only(Tensor, lambda x: x.to(like.device), _description(mask))
                    return LazyMask(like, mask.shape, *fields)

        exposes = any(argument.alias_info is not None for argument in op._schema.arguments)
        args, kwargs = tree_map_only(cls, lambda x: _values(x, exposes), (args, kwargs))
        return op(*args, **kwargs)


def _description(mask: Tensor) -> Visibility:
    return Visibility(*(getattr(mask, name) for name in Visibility._fields))


def _values(mask: LazyMask, expose: bool) -> Tensor:
    shared, values = mask.shared, mask.shared.values
    if values is None:
        batch_size, _, q_length, kv_length = mask.shape
        visible = _description(mask).dense(batch_size, q_length, kv_length, mask.device)
        values = torch.where(
            visible, mask.like.new_zeros(()), torch.finfo(mask.dtype).min
        ).contiguous()
    if expose or type(values) is Tensor:  # A tracer's stand-in must not outlive its subgraph.
        shared.values = values
    shared.exposed |= expose
    return values


def read(mask: Tensor, q: Tensor, k: Tensor) -> tuple[Visibility, Tensor | None, dict[str, Any]]:
    """Any mask as a visibility and a bias, for q and k of (B, H, S, D). The dictionary is for
    results that every layer with this mask can share."""
    if isinstance(mask, LazyMask):
        visibility, memo = None, {}
        if torch.compiler.is_compiling():
            # For a graph's input, torch.compile would read the attributes as they were on entry.
            current = mask.detach()
            if isinstance(current, LazyMask) and not current.exposed:
                visibility = _description(current)
        elif not mask.shared.exposed:
            memo = mask.shared.memo
            visibility = memo.get("visibility") or memo.setdefault("visibility", _description(mask))
        if visibility is not None:
            batch_size, _, q_length, _ = q.shape
            if mask.shape == (batch_size, 1, q_length, k.shape[2]):
                return visibility, None, memo
            if visibility.hides_nothing():  # Eager attention would have got None.
                return visibility, None, {}
        mask = mask.view(mask.shape)  # An ordinary tensor.
    if mask.dtype == torch.bool:
        return Visibility(pairs=mask), None, {}
    return Visibility(), mask, {}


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
    use_vmap: bool = False,
    allow_is_causal_skip: bool = True,
    **unused: Any,
) -> Tensor:
    """The function of Transformers' AttentionMaskInterface."""
    like = torch.empty((), dtype=dtype, device=device)
    shape = batch_size, 1, q_length, kv_length
    # generate() makes a static cache's masks here and passes them to a compiled decoding step,
    # which must get the same kinds of field each time.
    is_traced = not torch_tensors.may_synchronise(like) and is_tracing(
        like
    )  # The first is quicker.
    may_synchronise = not is_traced and (q_length > 1 or allow_is_causal_skip)
    if may_synchronise:
        q_offset = int(q_offset)
        if (
            attention_mask is not None
            and attention_mask.shape[-1] >= kv_offset + kv_length
            and attention_mask.all()
        ):
            attention_mask = None

    visibility = _window(mask_function, is_traced)
    # use_vmap marks a function from outside masking_utils, which could fail the compiler's tracing.
    if visibility is None and not (use_vmap and is_traced):
        queries = torch.arange(q_length, device=device)[None] + q_offset
        keys = torch.arange(kv_offset, kv_offset + kv_length, device=device)[None]
        if (conditions := trace(mask_function, batch_size, queries, keys)) is not None:
            aligned = isinstance(q_offset, int) and q_offset == kv_offset and q_length == kv_length
            visibility = _express(conditions, batch_size, queries, keys, aligned)
    if visibility is None:

        def evaluate(first: int, rows: int) -> Any:
            sizes = batch_size, rows, kv_length, q_offset + first, kv_offset
            return masking_utils.sdpa_mask(
                *sizes, mask_function, allow_is_causal_skip=False, use_vmap=use_vmap, device=device
            )

        visibility = _evaluated(evaluate, like, shape, may_synchronise)

    if attention_mask is not None:
        real = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        real = real[:, kv_offset : kv_offset + kv_length].bool().expand(batch_size, -1)
        if visibility.real_keys is not None:
            real = real & visibility.real_keys
        # The copy keeps the mask as it was made, should the caller reuse its buffer.
        visibility = visibility.updated(real_keys=real.clone(memory_format=torch.contiguous_format))

    offset = q_offset - kv_offset
    constant = isinstance(offset, int) and (q_length > 1 or allow_is_causal_skip)
    is_unbounded = visibility.left is None and visibility.right is None
    if is_unbounded or (constant and offset == kv_length - q_length):
        pass
    elif constant and offset == 0:
        visibility = visibility.updated(q_offset=0)
    else:
        offsets = torch.zeros(batch_size, dtype=torch.int32, device=device) + offset
        visibility = visibility.updated(q_offset=offsets.int())

    if may_synchronise:
        real, unseen = visibility.real_keys, int(offset) + q_length
        if real is not None and visibility.right == 0 and unseen < kv_length:
            real[:, unseen:] = real[:, unseen - 1, None]  # A static cache's free slots.
        visibility = visibility.summarised()
    mask = LazyMask(like, shape, *visibility)
    if not is_traced:
        mask.shared.memo["visibility"] = visibility
        if visibility.is_only_a_window() and not isinstance(visibility.q_offset, Tensor):
            mask.shared.calls = _calls_under(visibility)
    return mask


def _evaluated(
    evaluate: Callable[[int, int], Tensor], like: Tensor, shape: Any, may_synchronise: bool
) -> Visibility:
    """A mask such as an image overlay, from evaluate(first row, rows). A decoding step's booleans
    are few, and in a graph there is no knowing how many patterns a block mask would need."""
    batch_size, _, q_length, kv_length = shape
    if not may_synchronise or q_length < CELL:
        return Visibility(pairs=evaluate(0, q_length))

    def strips() -> Iterator[dict[str, Any]]:
        height = rows_in_a_strip(batch_size, kv_length)
        for first in range(0, q_length, height):
            rows = min(height, q_length - first)
            yield {"mask": evaluate(first, rows), "first_row": first, "row_count": rows}

    return Visibility(blocks=from_strips(like, shape, strips).buffer)


def _window(mask_function: Any, is_traced: bool) -> Visibility | None:
    """What the function means if that is only a window, which takes no launch to find out."""
    if mask_function is masking_utils.causal_mask_function:
        return Visibility(right=0)
    if mask_function is masking_utils.bidirectional_mask_function:
        return Visibility()
    conditions = None if is_traced else trace_indices(mask_function)
    return None if conditions is None else _narrowest(conditions)


def _narrowest(conditions: Conditions) -> Visibility | None:
    """The window that is within every band. None if a side is negative."""
    lefts = [band.left for band in conditions.bands if band.left is not None]
    rights = [band.right for band in conditions.bands if band.right is not None]
    if any(side < 0 for side in lefts + rights):
        return None
    return Visibility(min(lefts) if lefts else None, min(rights) if rights else None)


def _express(
    conditions: Conditions, batch_size: int, queries: Tensor, keys: Tensor, aligned: bool
) -> Visibility | None:
    """None if it takes a condition for each pair. `aligned` says that query i is key i."""
    # A packed batch's causality and window are stated on position_ids, not on the indices.
    remapped = [x for x in conditions.bands if x.of_query is not queries or x.of_key is not keys]
    starts = None
    if remapped or conditions.equal:
        opens = _openings(conditions, remapped, batch_size, keys) if aligned else None
        if opens is None:
            return None
        if is_tracing(opens) or opens.any():
            opens = torch.nn.functional.pad(opens, (1, 0), value=True).flatten()
            starts = torch.nn.functional.pad(opens, (0, 1), value=True).nonzero()[:, 0].int()

    real = None
    for allowed in conditions.keys:
        real = allowed.expand(batch_size, -1) & (True if real is None else real)
    window = _narrowest(conditions)
    return None if window is None else window.updated(real_keys=real, cu_seqlens=starts)


def _openings(
    conditions: Conditions, remapped: list[Band], batch_size: int, keys: Tensor
) -> Tensor | None:
    """Whether each token after a row's first opens a document. None if there are no documents that
    would express these labels and positions."""
    # Equal labels are documents if each label is one run, as it is if labels never decrease. Within
    # a document, positions that count up by one are as far apart as the indices are.
    opens = torch.zeros((batch_size, keys.shape[1] - 1), dtype=torch.bool, device=keys.device)
    checks = []
    for of_query, of_key in reversed(conditions.equal):  # Transformers adds the documents last.
        step = of_key.long().diff()
        checks += [of_query == of_key, opens | (step >= 0)]
        opens = opens | (step != 0)
    for band in remapped:
        checks += [band.of_query == band.of_key, opens | (band.of_key.long().diff() == 1)]
    valid = torch.stack([check.all() for check in checks]).all()
    if is_tracing(valid):
        torch._assert_async(valid, 'Tilewise cannot compile this mask; use "sdpa" for this model')
    elif not valid:
        return None
    return opens
