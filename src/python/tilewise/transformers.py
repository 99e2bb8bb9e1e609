"""Hugging Face Transformers 5: after `register()`, pass attn_implementation="tilewise"."""

from typing import Any

import torch
import transformers
from torch import Tensor

from ._attention import attention, attention_varlen
from ._masks import dense, make_mask
from ._native.abi import Unsupported
from ._pytorch import fallback as _fallback

__all__ = ["register"]


def register() -> None:
    """Makes "tilewise" a name that any model's attn_implementation can take."""
    transformers.AttentionInterface.register("tilewise", _attend)
    # Without a mask function of the same name, layers would never hear of padding.
    transformers.AttentionMaskInterface.register("tilewise", make_mask)


def _visibility(module: Any, q: Tensor, mask: Tensor | None, kwargs: Any) -> dict[str, Any]:
    """Which keys each query sees. A mask has the last word, as it does for eager attention."""
    meaning = getattr(mask, "tilewise_options", None)
    if meaning is not None:
        return dict(meaning)
    if mask is not None:
        mask = dense(mask)
        if mask.dtype == torch.bool:
            return {"mask": mask}
        return {"bias": mask if mask.dtype == q.dtype else mask.float()}

    causal = kwargs.get("is_causal")
    causal = getattr(module, "is_causal", False) if causal is None else causal
    options: dict[str, Any] = {"causal": True, "q_offset": 0} if causal and q.shape[1] > 1 else {}
    window = kwargs.get("sliding_window")
    if window is not None:
        options["window"] = window if isinstance(window, tuple) else (window - 1, window - 1)
    return options


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    if kwargs.get("block_indices") is not None:
        raise Unsupported("block_indices: no backend takes block-sparse attention")
    if type(kwargs.get("cache")).__name__ == "PagedAttentionCache":
        raise Unsupported("cache: continuous batching takes only Transformers' own attention")
    # Learned queries may serve the whole batch, and adapters may leave q and k in float32.
    q, k, v = (
        x.transpose(1, 2).expand(len(value), -1, -1, -1).to(value.dtype)
        for x in (query, key, value)
    )
    options = _visibility(module, q, attention_mask, kwargs)
    for ours, theirs in (
        ("scale", "scaling"),
        ("softcap",) * 2,
        ("sinks", "s_aux"),
        ("sinks",) * 2,
    ):
        if kwargs.get(theirs) is not None:
            options[ours] = kwargs[theirs]
    if kwargs.get("dropout"):
        options["dropout"] = kwargs["dropout"]
    if kwargs.get("position_bias") is not None:
        bias = kwargs["position_bias"] + options.get("bias", 0)
        options["bias"] = bias if bias.dtype == q.dtype else bias.float()

    packing = options.pop("packing", None)
    padded = "kv_lengths" in options
    if kwargs.get("cu_seq_lens_q") is not None and q.shape[1] == k.shape[1] and not padded:
        packing = kwargs["cu_seq_lens_q"], int(kwargs.get("max_length_q") or q.shape[1])
    modified = any(name in options for name in ("mask", "bias", "softcap", "dropout"))
    falls_back = _fallback.is_needed(q, k, v, modified, options.get("bias"), options.get("sinks"))
    sinks_vary = "sinks" in options and options["sinks"].ndim == 4
    if packing is not None:
        starts, longest = packing
        if not (falls_back or sinks_vary or "bias" in options or "mask" in options):
            options.pop("q_offset", None)
            q, k, v = (x.flatten(0, 1) for x in (q, k, v))
            out = attention_varlen(q, k, v, starts, starts, longest, longest, **options)
            return out.unflatten(0, (len(value), -1)), None
        tokens = torch.arange(len(q) * q.shape[1], device=q.device).view(len(q), 1, -1)
        documents = torch.bucketize(tokens, starts, right=True)
        together = documents[..., None] == documents[..., None, :]
        if "mask" in options:
            # Offsets that stop short leave out padding, and so do not count these tokens.
            together = options["mask"] & (together | (starts[-1] != tokens.numel()))
        options["mask"] = together
    if falls_back:
        return _fallback.attention(q, k, v, **options), None
    function: Any = _with_a_sink_for_each_row if sinks_vary else attention
    return function(q, k, v, **options), None


def _with_a_sink_for_each_row(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, **options: Any
) -> Tensor:
    """`sinks` is (B, H, Sq, 1). A sink only takes its share of the row's weight."""
    out, lse = attention(q, k, v, return_lse=True, **options)
    kept: Tensor = out * (lse[..., None] - sinks).sigmoid().transpose(1, 2)
    return kept.to(out.dtype)
