"""A tiny DeepSeek, with the real one's latent sizes, through real vLLM on the CPU."""

import torch
import transformers
import vllm
from vllm.v1.attention.backends.mla.prefill import registry, selector

import tilewise.vllm_mla

PROMPTS = [list(range(3, 50)), [7, 8, 9], list(range(90, 60, -1))]


def watch(monkeypatch, name):
    calls, attend = [], getattr(tilewise.vllm_mla, name)

    def watched(q, k, v, *others, **options):
        calls.append((k.shape[-1], k.data_ptr() == v.data_ptr(), options.get("causal", False)))
        return attend(q, k, v, *others, **options)

    monkeypatch.setattr(tilewise.vllm_mla, name, watched)
    return calls


def test_deepseek_generates_the_greedy_tokens_of_eager_attention(
    tmp_path, monkeypatch, small_engine
):
    torch.manual_seed(0)
    config = transformers.DeepseekV3Config(
        vocab_size=128,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        first_k_dense_replace=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        q_lora_rank=32,
        initializer_range=0.2,
        eos_token_id=None,
    )
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager"
    ).eval()
    model.save_pretrained(tmp_path)
    expected = [
        model.generate(torch.tensor([x]), max_new_tokens=8, do_sample=False)[0, len(x) :].tolist()
        for x in PROMPTS
    ]

    # On a CPU, vLLM ignores mla_prefill_backend.
    monkeypatch.setattr(
        selector,
        "_auto_select_mla_prefill_backend",
        lambda *_: registry.MLAPrefillBackendEnum["TILEWISE"].get_class(),
    )
    decoding, prefill = (watch(monkeypatch, x) for x in ("attention_paged", "attention_varlen"))
    engine = vllm.LLM(
        str(tmp_path),
        attention_backend="TILEWISE_MLA",
        skip_tokenizer_init=True,
        max_model_len=128,
        max_num_batched_tokens=128,
        kv_cache_memory_bytes=1 << 24,
        **small_engine,
    )
    greedy = vllm.SamplingParams(temperature=0, max_tokens=8, detokenize=False)
    results = engine.generate([{"prompt_token_ids": x} for x in PROMPTS], greedy)
    assert [list(result.outputs[0].token_ids) for result in results] == expected
    assert set(decoding) == {(576, True, True)}
    assert (192, False, True) in prefill
