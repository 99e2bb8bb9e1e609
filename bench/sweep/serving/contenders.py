"""Each way of computing a step."""

import functools
from typing import Any

import layouts
import torch
from torch import Tensor

import tilewise

from ..common import Contender, Contenders
from .operands import Operands
from .problems import Step


def has_flash_attention_3() -> bool:
    return hasattr(torch.ops._vllm_fa3_C, "fwd")


def absent_peers() -> list[str]:
    return [] if has_flash_attention_3() else ["vLLM's FlashAttention-3: see --fa3"]


def contenders(step: Step, device: torch.device, backend: str) -> Contenders:
    x = Operands(step, device)
    found: Contenders = {"tilewise": lambda: ours(x, backend)}
    if has_flash_attention_3():
        found["fa3"] = lambda: flash_attention_3(x, scheduled_ahead=False)
        found["fa3_scheduled_ahead"] = lambda: flash_attention_3(x, scheduled_ahead=True)
    return found


def ours(x: Operands, backend: str) -> Contender:
    model = x.step.model
    options: dict[str, Any] = {
        "page_table": x.page_table,
        "kv_lengths": x.kv_lengths,
        "cu_seqlens_q": x.cu_seqlens_q,
        "max_seqlen_q": max(x.step.q_lengths),
        "causal": True,
        "window": (model.window - 1, 0) if model.window else None,
        "softcap": model.softcap,
        "sinks": x.sinks,
        "backend": backend,
        **x.scales,
    }
    call = functools.partial(tilewise.attention_paged, x.q, x.k, x.v, **options)
    x.check(call(), x.q)
    plan = tilewise.explain(x.q, x.k, x.v, **options)
    return Contender(call, {"contender": plan.backend, "kernel": plan.kernel})


def flash_attention_3(x: Operands, *, scheduled_ahead: bool) -> Contender:
    """vLLM's build.

    It is spared what vLLM does outside the call. So over an fp8 cache, where it needs fp8 queries,
    they are quantised here. And if `scheduled_ahead`, its tile scheduler runs here, as vLLM runs it
    once for all layers.
    """
    operators: Any = torch.ops._vllm_fa3_C
    step, model = x.step, x.step.model
    batch, q, q_scale = len(step.q_lengths), x.q, None
    descales = dict.fromkeys(("q_descale", "k_descale", "v_descale"))
    if step.fp8_cache:
        q_scale = layouts.fp8_scale(q)
        q = layouts.quantised(q, q_scale)
        for name, scale in zip(descales, (q_scale, *x.scales.values()), strict=True):
            descales[name] = scale.expand(batch, model.kv_heads)
    shared = {
        **dict.fromkeys(("cu_seqlens_k", "cu_seqlens_k_new", "seqused_q", "leftpad_k", "pack_gqa")),
        "cu_seqlens_q": x.cu_seqlens_q,
        "seqused_k": x.kv_lengths,
        "max_seqlen_q": max(step.q_lengths),
        "max_seqlen_k": max(step.kv_lengths),
        "is_causal": True,
        "window_size_left": model.window - 1 if model.window else -1,
        "window_size_right": 0 if model.window else -1,
        "num_splits": 0,
        "sm_margin": 0,
    }
    schedule = None
    if scheduled_ahead:
        schedule = operators.get_scheduler_metadata(
            batch_size=batch,
            num_heads=model.heads,
            num_heads_k=model.kv_heads,
            headdim=model.head_size,
            headdim_v=model.value_size,
            qkv_dtype=q.dtype,
            page_size=step.page_size,
            max_seqlen_k_new=0,
            has_softcap=model.softcap is not None,
            **shared,
        )
    absent = "k_new v_new q_v out kv_batch_idx rotary_cos rotary_sin seqlens_rotary"
    arguments = {
        **dict.fromkeys([*absent.split(), "cp_tot_seqused_k"]),
        **shared,
        **descales,
        "page_table": x.page_table,
        "softmax_scale": model.head_size**-0.5,
        "softcap": model.softcap or 0.0,
        "is_rotary_interleaved": True,
        "scheduler_metadata": schedule,
        "s_aux": None if x.sinks is None else x.sinks.bfloat16(),
        "cp_world_size": 1,
        "cp_rank": 0,
    }

    def call() -> Tensor:
        out: Tensor = operators.fwd(q, x.k, x.v, **arguments)[0]
        return out

    call()
    x.check(call(), q, q_scale)  # The second call finds the schedule as a replay would.
    return Contender(call)
