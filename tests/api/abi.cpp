// The binary interface. Programs already compiled depend on every number here, so lines are only
// ever added.

#include <tilewise/dlpack.h>

#include <cstddef>
#include <cstring>

#include "api/call.hpp"
#include "catch.hpp"

#define FIELD(type, name, offset, bytes) \
  static_assert(offsetof(type, name) == (offset) && sizeof(type::name) == (bytes))

FIELD(tw_device, type, 0, 4);
FIELD(tw_device, index, 4, 4);
static_assert(sizeof(tw_device) == 8);
FIELD(tw_context_options, size, 0, 8);
FIELD(tw_context_options, device, 8, 8);
FIELD(tw_context_options, threads, 16, 4);
FIELD(tw_context_options, shared_memory_limit, 20, 4);
FIELD(tw_context_options, should_stop, 24, 8);
FIELD(tw_context_options, should_stop_data, 32, 8);
FIELD(tw_tensor, data, 0, 8);
FIELD(tw_tensor, device, 8, 8);
FIELD(tw_tensor, dtype, 16, 4);
FIELD(tw_tensor, rank, 20, 4);
FIELD(tw_tensor, shape, 24, 32);
FIELD(tw_tensor, strides, 56, 32);
static_assert(sizeof(tw_tensor) == 88);
FIELD(tw_attention_args, size, 0, 8);
FIELD(tw_attention_args, q, 8, 88);
FIELD(tw_attention_args, k, 96, 88);
FIELD(tw_attention_args, v, 184, 88);
FIELD(tw_attention_args, out, 272, 88);
FIELD(tw_attention_args, lse, 360, 88);
FIELD(tw_attention_args, backend, 448, 8);
FIELD(tw_attention_args, flags, 456, 8);
FIELD(tw_attention_args, scale, 464, 8);
FIELD(tw_attention_args, window_left, 472, 8);
FIELD(tw_attention_args, window_right, 480, 8);
FIELD(tw_attention_args, q_offset, 488, 8);
FIELD(tw_attention_args, q_offsets, 496, 88);
FIELD(tw_attention_args, q_lengths, 584, 88);
FIELD(tw_attention_args, kv_starts, 672, 88);
FIELD(tw_attention_args, kv_lengths, 760, 88);
FIELD(tw_attention_args, softcap, 848, 8);
FIELD(tw_attention_args, alibi_slopes, 856, 88);
FIELD(tw_attention_args, sinks, 944, 88);
FIELD(tw_attention_args, bias, 1032, 88);
FIELD(tw_attention_args, mask, 1120, 88);
FIELD(tw_attention_args, dropout, 1208, 8);
FIELD(tw_attention_args, seed, 1216, 8);
FIELD(tw_attention_args, device_seed, 1224, 88);
FIELD(tw_attention_args, cu_seqlens_q, 1312, 88);
FIELD(tw_attention_args, cu_seqlens_k, 1400, 88);
FIELD(tw_attention_args, max_seqlen_q, 1488, 8);
FIELD(tw_attention_args, max_seqlen_k, 1496, 8);
FIELD(tw_attention_args, page_table, 1504, 88);
FIELD(tw_attention_args, q_scale, 1592, 88);
FIELD(tw_attention_args, k_scale, 1680, 88);
FIELD(tw_attention_args, v_scale, 1768, 88);
FIELD(tw_attention_args, block_mask, 1856, 88);
FIELD(tw_attention_args, block_mask_queries, 1944, 8);
FIELD(tw_attention_args, block_mask_keys, 1952, 8);
FIELD(tw_attention_args, tree_mask, 1960, 88);
FIELD(tw_attention_args, indices, 2048, 88);
FIELD(tw_block_mask_args, size, 0, 8);
FIELD(tw_block_mask_args, block_mask, 8, 88);
FIELD(tw_block_mask_args, queries, 96, 8);
FIELD(tw_block_mask_args, keys, 104, 8);
FIELD(tw_block_mask_args, flags, 112, 8);
FIELD(tw_block_mask_args, mask, 120, 88);
FIELD(tw_block_mask_args, q_segments, 208, 88);
FIELD(tw_block_mask_args, kv_segments, 296, 88);
FIELD(tw_block_mask_args, starts, 384, 88);
FIELD(tw_block_mask_args, ends, 472, 88);
FIELD(tw_block_mask_args, blocks, 560, 88);
FIELD(tw_block_mask_args, block_rows, 648, 8);
FIELD(tw_block_mask_args, block_keys, 656, 8);
FIELD(tw_block_mask_args, first_row, 664, 8);
FIELD(tw_block_mask_args, row_count, 672, 8);
FIELD(tw_gradients, size, 0, 8);
FIELD(tw_gradients, d_out, 8, 88);
FIELD(tw_gradients, d_q, 96, 88);
FIELD(tw_gradients, d_k, 184, 88);
FIELD(tw_gradients, d_v, 272, 88);
FIELD(tw_gradients, d_lse, 360, 88);
FIELD(tw_gradients, d_bias, 448, 88);
FIELD(tw_gradients, d_sinks, 536, 88);
FIELD(tw_append_args, size, 0, 8);
FIELD(tw_append_args, k, 8, 88);
FIELD(tw_append_args, v, 96, 88);
FIELD(tw_append_args, k_cache, 184, 88);
FIELD(tw_append_args, v_cache, 272, 88);
FIELD(tw_append_args, kv_lengths, 360, 88);
FIELD(tw_append_args, flags, 448, 8);
FIELD(tw_append_args, page_table, 456, 88);
FIELD(tw_append_args, cu_seqlens, 544, 88);
FIELD(tw_append_args, max_seqlen, 632, 8);
FIELD(tw_append_args, k_scale, 640, 88);
FIELD(tw_append_args, v_scale, 728, 88);
FIELD(tw_append_args, slot_mapping, 816, 88);
FIELD(tw_merge_args, size, 0, 8);
FIELD(tw_merge_args, count, 8, 8);
// NOLINTBEGIN(bugprone-sizeof-expression): the size of a pointer is what is meant.
FIELD(tw_merge_args, outs, 16, 8);
FIELD(tw_merge_args, lses, 24, 8);
FIELD(tw_merge_args, out, 32, 88);
FIELD(tw_merge_args, lse, 120, 88);
FIELD(tw_merge_gradients, size, 0, 8);
FIELD(tw_merge_gradients, d_out, 8, 88);
FIELD(tw_merge_gradients, d_outs, 96, 8);
FIELD(tw_merge_gradients, d_lses, 104, 8);
// NOLINTEND(bugprone-sizeof-expression)
FIELD(tw_merge_gradients, d_lse, 112, 88);
FIELD(tw_option, name, 0, 8);
FIELD(tw_option, type, 8, 8);
FIELD(tw_option, offset, 16, 8);
FIELD(tw_option, flag, 24, 8);
FIELD(tw_option, dtype, 32, 4);
FIELD(tw_plan, size, 0, 8);
FIELD(tw_plan, workspace_bytes, 8, 8);
FIELD(tw_plan, backend, 16, 8);
FIELD(tw_plan, kernel, 24, 8);
FIELD(tw_plan, launch_count, 32, 8);
FIELD(tw_launch, size, 0, 8);
FIELD(tw_launch, name, 8, 8);
FIELD(tw_launch, blocks, 16, 8);
FIELD(tw_launch, min_queries, 24, 8);
FIELD(tw_launch, max_queries, 32, 8);
FIELD(tw_launch, packed_rows, 40, 8);
FIELD(tw_launch, kv_splits, 48, 8);
FIELD(tw_launch, workspace_offset, 56, 8);
FIELD(tw_launch, workspace_bytes, 64, 8);
FIELD(tw_layout, size, 0, 8);
FIELD(tw_layout, head_size_multiple, 8, 8);
FIELD(tw_layout, row_alignment, 16, 8);

static_assert(TW_OK == 0 && TW_INVALID_ARGUMENT == 1 && TW_UNSUPPORTED == 2 &&
              TW_WORKSPACE_TOO_SMALL == 3 && TW_DEVICE_ERROR == 4 && TW_OUT_OF_MEMORY == 5 &&
              TW_INTERNAL_ERROR == 6 && TW_INTERRUPTED == 7);
static_assert(TW_MAX_PARTS >= 16);
static_assert(TW_CPU == 0 && TW_CUDA == 1 && TW_HIP == 2);
static_assert(TW_ABSENT == 0 && TW_FLOAT16 == 1 && TW_BFLOAT16 == 2 && TW_FLOAT32 == 3 &&
              TW_FLOAT64 == 4 && TW_FLOAT8_E4M3 == 5 && TW_INT32 == 6 && TW_INT64 == 7 &&
              TW_BOOL == 8);
static_assert(TW_CAUSAL == 1 && TW_HAS_SCALE == 2 && TW_HAS_WINDOW_LEFT == 4 &&
              TW_HAS_WINDOW_RIGHT == 8 && TW_HAS_Q_OFFSET == 16 && TW_DETERMINISTIC == 32 &&
              TW_BATCH_INVARIANT == 64 && TW_CHECK_LENGTHS == 128);

TEST_CASE("A shorter, older struct means zeros for the rest") {
  const std::size_t size =
      GENERATE(offsetof(tw_attention_args, lse), offsetof(tw_attention_args, softcap));
  Call call;
  call.args.size = size;
  // An allocation of just that size, so that ASan sees any read past it.
  std::vector<std::size_t> old(size / sizeof(std::size_t));
  std::memcpy(old.data(), &call.args, size);
  const auto* args = reinterpret_cast<const tw_attention_args*>(old.data());
  CHECK(tw_attention_forward(call.context.get(), args, nullptr, 0, nullptr) == TW_OK);
  CHECK(call.out_is_right());
  CHECK(call.untouched() == (size == offsetof(tw_attention_args, lse) ? 24 : 0));

  tw_plan plan{offsetof(tw_plan, backend), 99, "mine", "mine"};
  CHECK(tw_attention_forward_plan(call.context.get(), args, &plan) == TW_OK);
  CHECK(plan.workspace_bytes == 0);
  CHECK(std::string(plan.backend) == "mine");

  const tw_context_options options{.size = offsetof(tw_context_options, threads), .threads = -1};
  CHECK(tilewise::Context(options).device_name() == "CPU");
}

TEST_CASE("tw_gradients may be shorter, or longer with zeros, like tw_attention_args") {
  Call call;
  call.differentiate();
  call.gradients.size = offsetof(tw_gradients, d_lse);
  std::vector<std::size_t> old(call.gradients.size / sizeof(std::size_t));
  std::memcpy(old.data(), &call.gradients, call.gradients.size);
  std::vector<std::byte> workspace(call.planned_bytes());
  CHECK(tw_attention_backward(call.context.get(), &call.args,
                              reinterpret_cast<const tw_gradients*>(old.data()), workspace.data(),
                              workspace.size(), nullptr) == TW_OK);
  CHECK(call.untouched() == 19);

  struct {
    tw_gradients gradients;
    std::int64_t addition;
  } newer{call.gradients, GENERATE(0, 1)};
  newer.gradients.size = sizeof newer;
  CHECK(tw_attention_backward(call.context.get(), &call.args, &newer.gradients, workspace.data(),
                              workspace.size(),
                              nullptr) == (newer.addition == 0 ? TW_OK : TW_UNSUPPORTED));
}

TEST_CASE("A longer, newer struct works unless it asks for something new") {
  Call call;
  struct {
    tw_attention_args args;
    std::int64_t addition;
  } newer{call.args, GENERATE(0, 1)};
  newer.args.size = sizeof newer;
  const tw_status status =
      tw_attention_forward(call.context.get(), &newer.args, nullptr, 0, nullptr);
  CHECK(status == (newer.addition == 0 ? TW_OK : TW_UNSUPPORTED));
  CHECK(call.out_is_right() == (newer.addition == 0));
}

TEST_CASE("Planning needs no memory") {
  Call call;
  for (tw_tensor* tensor : {&call.args.q, &call.args.k, &call.args.v, &call.args.out})
    tensor->data = nullptr;
  CHECK(call.context.plan(call.args.q, call.args.k, call.args.v, call.args.out).backend ==
        "kokkos");
}

TEST_CASE("DLPack tensors convert") {
  Call call;
  std::array<std::int64_t, 4> shape{2, 3, 4, 8};
  DLTensor source{call.outputs.data(), {kDLCPU, 0}, 4, {kDLFloat, 32, 1}, shape.data(), nullptr,
                  sizeof(float)};
  call.args.out.data = &call.outputs[1];
  const tw_tensor converted = tw_tensor_from_dlpack(&source);
  CHECK(std::memcmp(&converted, &call.args.out, sizeof converted) == 0);

  source.dtype = {kDLUInt, 8, 1};
  call.args.out = tw_tensor_from_dlpack(&source);
  CHECK(call.run() == TW_INVALID_ARGUMENT);
  CHECK(std::string(tw_last_error()) == "out has dtype -1; expected a tw_dtype");
}
