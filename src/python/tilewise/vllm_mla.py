"""vLLM's backends for multi-head latent attention (MLA), which installing Tilewise registers.

vLLM decodes over the latent cache, with the projections absorbed into q: that is TILEWISE_MLA. It
prefills over expanded keys and values, through a backend that it chooses apart: that is TILEWISE.
"""

import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from ._append import append
from ._attention import attention_paged, attention_varlen
from ._native.abi import Unsupported
from .vllm import _FP8_CACHES

__all__ = ["TilewiseMLABackend", "TilewiseMLAPrefill"]

_DTYPES = [torch.float16, torch.bfloat16, torch.float32]


@dataclasses.dataclass
class TilewiseDecodeMetadata(MLACommonDecodeMetadata):  # type: ignore[misc]
    query_start_loc: Tensor
    max_query_len: int


class TilewiseMLAMetadataBuilder(MLACommonMetadataBuilder):  # type: ignore[misc]
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        query_start_loc_cpu: Tensor,
        query_start_loc_device: Tensor,
        dcp_tot_seq_lens_device: Tensor | None,
        **_: Any,
    ) -> TilewiseDecodeMetadata:
        longest = int(query_start_loc_cpu.diff().max())
        common = block_table_tensor, seq_lens_device, dcp_tot_seq_lens_device
        return TilewiseDecodeMetadata(*common, query_start_loc_device, longest)


class TilewiseMLAImpl(MLACommonImpl):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.supports_quant_query_input = False  # An fp8 cache goes with 16-bit queries.
        for name in ("alibi_slopes", "sliding_window", "logits_soft_cap"):
            if keywords.get(name):
                raise Unsupported(f"{name} is given; vLLM's MLA prefill has no place for it")

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        step, pages = attn_metadata.decode, self._pages(cache)
        scale = layer._k_scale if self.kv_cache_dtype in _FP8_CACHES else None
        out = attention_paged(
            torch.cat(q, -1) if isinstance(q, tuple) else q,
            pages,
            pages[..., : self.kv_lora_rank],
            step.block_table,
            step.seq_lens,
            cu_seqlens_q=step.query_start_loc,
            max_seqlen_q=step.max_query_len,
            causal=True,
            scale=self.scale,
            k_scale=scale,
            v_scale=scale,
        )
        return out, None

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel() == 0:  # vLLM is measuring the model's memory.
            return
        slots, pages = slot_mapping.flatten(), self._pages(kv_cache)
        scale = k_scale if kv_cache_dtype in _FP8_CACHES and not skip_scale else None
        rows = torch.cat([kv_c_normed[: len(slots), None], k_pe[: len(slots)]], -1)
        append(rows, None, pages, None, slot_mapping=slots, k_scale=scale)

    def _pages(self, cache: Tensor) -> Tensor:
        """vLLM's (blocks, block size, D), with an axis for the one KV head."""
        is_fp8 = self.kv_cache_dtype in _FP8_CACHES
        return (cache.view(torch.float8_e4m3fn) if is_fp8 else cache).unsqueeze(2)


class TilewiseMLABackend(MLACommonBackend):  # type: ignore[misc]
    supported_dtypes: ClassVar = _DTYPES
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *_FP8_CACHES]

    @staticmethod
    def get_name() -> str:
        return "TILEWISE_MLA"

    @staticmethod
    def get_impl_cls() -> type[TilewiseMLAImpl]:
        return TilewiseMLAImpl

    @staticmethod
    def get_builder_cls() -> type[TilewiseMLAMetadataBuilder]:
        return TilewiseMLAMetadataBuilder


class TilewiseMLAPrefill(MLAPrefillBackend):  # type: ignore[misc]
    supported_dtypes: ClassVar = _DTYPES

    @staticmethod
    def get_name() -> str:
        return "TILEWISE"

    def supports_out(self) -> bool:
        return True

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:
        if output_scale is not None:
            raise Unsupported("output_scale is given; no backend quantises its output")
        starts, longest = (
            self._prefill_metadata.query_start_loc,
            self._prefill_metadata.max_query_len,
        )
        return attention_varlen(
            q,
            k,
            v,
            starts,
            starts,
            longest,
            longest,
            causal=True,
            scale=self.scale,
            return_lse=return_softmax_lse,
            out=out,
        )

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> Any:
        return attention_varlen(
            q,
            k,
            v,
            chunk.query_start_loc,
            chunk.cu_seq_lens,
            chunk.max_query_len,
            chunk.max_seq_len,
            scale=self.scale,
            return_lse=True,
            out=out,
        )
