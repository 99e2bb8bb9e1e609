"""Real vLLM on the CPU, with Tilewise found through its entry point."""

import pytest
import torch
import transformers
import vllm

import tilewise.vllm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 16
PREFIX = "Attention lets each token of a sequence look at the tokens before it. " * 4
PROMPTS = ["The capital of France is", PREFIX + "Its cost grows with", "One, two, three,"]
SAME_PREFIX = PREFIX + "It was first used for"


def greedy_with_eager_attention(prompts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, attn_implementation="eager", dtype=torch.float32
    )
    for prompt in prompts:
        inputs = tokenizer(prompt, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
        yield tokens[0, inputs.input_ids.shape[1] :].tolist()


@pytest.fixture
def steps(monkeypatch):
    """The (queries, keys) of each sequence, for each call of attention."""
    seen, attend = [], tilewise.vllm.attention_paged

    def watched(q, k, v, table, lengths, *, cu_seqlens_q, **options):
        seen.append(list(zip(cu_seqlens_q.diff().tolist(), lengths.tolist(), strict=True)))
        return attend(q, k, v, table, lengths, cu_seqlens_q=cu_seqlens_q, **options)

    monkeypatch.setattr(tilewise.vllm, "attention_paged", watched)
    return seen


def test_vllm_generates_the_greedy_text_of_eager_attention(steps, small_engine):
    engine = vllm.LLM(
        MODEL,
        attention_backend="TILEWISE",
        max_model_len=256,
        max_num_batched_tokens=24,
        kv_cache_memory_bytes=1 << 27,
        **small_engine,
    )
    steps.clear()
    greedy = vllm.SamplingParams(temperature=0, max_tokens=NEW_TOKENS)
    results = engine.generate(PROMPTS, greedy) + engine.generate([SAME_PREFIX], greedy)
    found = [list(result.outputs[0].token_ids) for result in results]
    assert found == list(greedy_with_eager_attention([*PROMPTS, SAME_PREFIX]))

    assert any(1 < queries < keys for step in steps for queries, keys in step), "no chunked prefill"
    assert any(min(step)[0] == 1 < max(step)[0] for step in steps), "no mixed batch"
    assert results[-1].num_cached_tokens >= 48, "no hit in the prefix cache"
