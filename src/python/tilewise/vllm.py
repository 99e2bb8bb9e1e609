"""A vLLM attention backend. Installing Tilewise registers it: pass attention_backend="TILEWISE".

A step is one call of `attention_paged`, whatever mix of prefill and decoding it holds. Every length
is read on the device, so vLLM may capture any batch in a CUDA graph. A request whose new tokens lie
in a bidirectional span, such as an image, gets a further call with a block mask.
"""

import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)

from ._append import append
from ._attention import attention_paged, attention_varlen
from ._block_mask import BlockMask
from ._inspect import explain
from ._native.abi import Unsupported
from ._vllm_spans import SpanRequest, requests_in_spans

__all__ = ["TilewiseBackend"]

_FP8_CACHES = "fp8", "fp8_e4m3"
_ENCODERS = AttentionType.ENCODER, AttentionType.ENCODER_ONLY


@dataclasses.dataclass
class TilewiseMetadata:
    num_actual_tokens: int
    max_query_len: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool
    spans: list[SpanRequest]
    causal_lengths: Tensor | None
    """With spans: each request's new tokens, or 0 if it is one of `spans`."""


class TilewiseMetadataBuilder(AttentionMetadataBuilder):  # type: ignore[misc]
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, kv_cache_spec: Any, *arguments: Any, **keywords: Any) -> None:
        super().__init__(kv_cache_spec, *arguments, **keywords)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        """Spans are found on the host, and lie in prompts alone."""
        has_spans = vllm_config.model_config.is_mm_prefix_lm
        return AttentionCGSupport.UNIFORM_BATCH if has_spans else cls._cudagraph_support

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> TilewiseMetadata:
        common = common_attn_metadata
        if not isinstance(common.causal, bool):
            raise Unsupported(
                "causal differs between requests; Tilewise takes one rule for a batch"
            )
        spans = requests_in_spans(common) if common.causal else []
        causal_lengths = common.query_start_loc.diff() if spans else None
        for request in spans:
            causal_lengths[request.index].zero_()  # type: ignore[index]
        return TilewiseMetadata(
            common.num_actual_tokens,
            common.max_query_len,
            common.query_start_loc,
            common.seq_lens,
            common.block_table_tensor,
            common.slot_mapping,
            common.causal,
            spans,
            causal_lengths,
        )


class TilewiseImpl(AttentionImpl):  # type: ignore[misc]
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.num_kv_heads = num_kv_heads or num_heads
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes)
        reach = None if sliding_window is None else sliding_window - 1
        self.window = reach, reach
        self.kv_cache_dtype = kv_cache_dtype
        self.softcap = logits_soft_cap or None
        self.attn_type = attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.sinks = sinks

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: TilewiseMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise Unsupported("output_scale is given; no backend quantises its output")
        if attn_metadata is None:  # vLLM is measuring the model's memory.
            return output.zero_()
        step = attn_metadata
        if self.alibi_slopes is not None:
            self.alibi_slopes = self.alibi_slopes.to(query.device)
        tokens = slice(step.num_actual_tokens)
        starts, longest = step.query_start_loc, step.max_query_len
        options: dict[str, Any] = {
            "scale": self.scale,
            "window": self.window,
            "softcap": self.softcap,
            "alibi_slopes": self.alibi_slopes,
            "sinks": self.sinks,
            "out": output[tokens],
        }
        if self.attn_type in _ENCODERS:
            operands = query[tokens], key[tokens], value[tokens]
            attention_varlen(*operands, starts, starts, longest, longest, **options)
            return output
        k_pages, v_pages = self._pages(kv_cache)
        spans = step.spans if step.spans and layer.use_mm_prefix else []
        options |= self._scales(layer)
        attention_paged(
            query[tokens],
            k_pages,
            v_pages,
            step.block_table,
            step.seq_lens,
            cu_seqlens_q=starts,
            max_seqlen_q=longest,
            causal=step.causal,
            q_lengths=step.causal_lengths if spans else None,
            **options,
        )
        for request in spans:
            clamps = getattr(layer, "mm_prefix_clamp_sliding_window", False)
            own = slice(request.index, request.index + 1)
            options |= {"window": None, "out": output[None, request.tokens]}
            attention_paged(
                query[None, request.tokens],
                k_pages,
                v_pages,
                step.block_table[own],
                step.seq_lens[own],
                block_mask=request.mask(self.window[0], clamps, query.device),
                **options,
            )
        return output

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.attn_type in _ENCODERS:
            return
        tokens = slice(len(slot_mapping))  # key and value may be padded beyond it.
        pages, scales = self._pages(kv_cache), self._scales(layer)
        append(key[tokens], value[tokens], *pages, slot_mapping=slot_mapping, **scales)

    def _pages(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """Views of vLLM's (blocks, Hk, block size, D + Dv), in whichever order its strides are."""
        if self.kv_cache_dtype in _FP8_CACHES:
            kv_cache = kv_cache.view(torch.float8_e4m3fn)
        pages = kv_cache.transpose(1, 2)
        return pages[..., : self.head_size], pages[..., self.head_size :]

    def _scales(self, layer: Any) -> dict[str, Any]:
        if self.kv_cache_dtype not in _FP8_CACHES:
            return {}
        return {"k_scale": layer._k_scale, "v_scale": layer._v_scale}


class TilewiseBackend(AttentionBackend):  # type: ignore[misc]
    """vLLM refuses whatever this does not declare. Latent attention is in vllm_mla.py."""

    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *_FP8_CACHES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "TILEWISE"

    @staticmethod
    def get_impl_cls() -> type[TilewiseImpl]:
        return TilewiseImpl

    @staticmethod
    def get_builder_cls() -> type[TilewiseMetadataBuilder]:
        return TilewiseMetadataBuilder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(range(8, 577, 8))

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return head_size_v in cls.get_supported_head_sizes()

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, *_ENCODERS)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls,
        head_size: int,
        dtype: torch.dtype,
        kv_cache_dtype: str | None,
        block_size: int | None,
        use_mla: bool,
        has_sink: bool,
        use_sparse: bool,
        use_mm_prefix: bool,
        *others: Any,
    ) -> str | None:
        """Asks the library itself, since the answer depends on the card and on the build."""
        stored = torch.float8_e4m3fn if kv_cache_dtype in _FP8_CACHES else dtype
        q = torch.empty(1, 1, 1, head_size, dtype=dtype, device=current_platform.device_type)
        pages = torch.empty_like(q, dtype=stored)
        mask = BlockMask.from_mask(q.new_ones(1, 1, dtype=torch.bool)) if use_mm_prefix else None
        plan = explain(q, pages, pages, page_table=[[0]], kv_lengths=[1], block_mask=mask)
        return None if plan.backend else "; ".join(f"{x}: {y}" for x, y in plan.reasons.items())
