"""What lets vLLM's CUDA wheel run on a CPU: a platform that honours the chosen attention backend,
and the bookkeeping that a CPU build of vLLM has as compiled operators. Sampling is greedy only."""

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class StandInPlatform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # On x86, vLLM would demand Triton.

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        reasons = selected_backend.get_class().validate_configuration(
            device_capability=None, **attn_selector_config._asdict()
        )
        if reasons:
            raise ValueError(f"{selected_backend.name} refuses this model: {reasons}")
        return selected_backend.get_path()

    @classmethod
    def import_kernels(cls):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        for function in OPERATORS:
            setattr(torch.ops._C, f"{function.__name__}_cpu", function)


def requests(indices, starts):
    """For each request: its place in the batch, its index in vLLM's tables, and its tokens."""
    starts = starts.tolist()
    return [(i, index, slice(*starts[i : i + 2])) for i, index in enumerate(indices.tolist())]


def gather_block_table(table, output, indices, block_counts, padded_requests):
    for row, index in enumerate(indices.tolist()):
        output[row, : block_counts[index]] = table[index, : block_counts[index]]


def compute_slot_mapping(table, slots, indices, starts, positions, block_size, enabled, padding):
    slots.fill_(padding)
    for _, index, tokens in requests(indices, starts) if enabled else ():
        keys = positions[tokens]
        slots[tokens] = table[index, keys // block_size] * block_size + keys % block_size


def prepare_prefill_inputs(input_ids, following, indices, starts, all_ids, prompts, computed):
    for _, index, tokens in requests(indices, starts):
        if computed[index] < prompts[index]:
            end = computed[index] + tokens.stop - tokens.start
            input_ids[tokens] = all_ids[index, computed[index] : end]
            if end < prompts[index]:
                following[..., index] = all_ids[index, end]


def prepare_pos_seq_lens(indices, starts, computed, positions, lengths):
    lengths.zero_()
    for i, index, tokens in requests(indices, starts):
        lengths[i] = computed[index] + tokens.stop - tokens.start
        positions[tokens] = torch.arange(computed[index], lengths[i])


def combine_sampled_and_draft_tokens(input_ids, indices, sampled, starts, lengths, prompts, *_):
    for i, index, tokens in requests(indices, starts):
        if lengths[i] > prompts[index]:
            input_ids[tokens.stop - 1] = sampled[index]
    return starts[1 : len(indices) + 1].long() - 1


def post_update(indices, computed, last, counts, sampled, sizes, rejected, starts, all_ids, totals):
    for i, index, tokens in requests(indices, starts):
        computed[index] += tokens.stop - tokens.start
        if sizes[i]:
            last[index] = all_ids[index, totals[index]] = sampled[i, 0]
            totals[index] += 1


def gumbel_sample(logits, *_):
    return logits.argmax(-1)


OPERATORS = (
    gather_block_table,
    compute_slot_mapping,
    prepare_prefill_inputs,
    prepare_pos_seq_lens,
    combine_sampled_and_draft_tokens,
    post_update,
    gumbel_sample,
)
