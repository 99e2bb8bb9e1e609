// Tile policies of the sm_90 kernels. cmake/Kernels.cmake lists which are compiled.
#pragma once

#include "cuda/mma/policy.hpp"

namespace tw::sm90 {

// The same tiles, for other modifiers.
template <class Policy>
constexpr Policy with(Policy policy, ModifierSet modifiers, int teraflops) {
  policy.modifiers = modifiers;
  policy.teraflops = teraflops;
  return policy;
}

// The same tiles, for block masks.
template <class Policy>
constexpr Policy sparse(Policy policy) {
  policy.sparse = true;
  return policy;
}

struct ForwardPolicy {
  int head_size;
  int value_size;
  ModifierSet modifiers = kPlain;
  int consumers;  // Warpgroups, with 64 query rows each.
  int key_tile;
  int stages;  // Buffers for K, and as many for V.
  int q_stages;
  bool q_in_registers = false;
  bool one_output_buffer = false;  // Whether the consumers must share the buffer that stages O.
  // Ascending key tiles let the blocks of a head share their first loads in L2. Descending ones
  // meet ALiBi's largest scores first, and so rescale less.
  Order order = Order::kDescending;
  bool speculates = false;  // Whether softmax skips the row max: see OnlineSoftmax::speculate.
  int bias_cells = 0;       // See bias_ring.cuh.
  bool sparse = false;      // Whether it is for block masks: see forward/cell_reader.cuh.
  int teraflops;            // Its rough rate on an H100, by which the planner ranks it.
};

namespace forward_policies {

// clang-format off
inline constexpr ForwardPolicy d64_short_plain{
    .head_size = 64, .value_size = 64, .consumers = 2, .key_tile = 64, .stages = 8, .q_stages = 4,
    .q_in_registers = true, .order = Order::kAscending, .speculates = true, .teraflops = 465};
inline constexpr ForwardPolicy d64_plain{
    .head_size = 64, .value_size = 64, .consumers = 3, .key_tile = 128, .stages = 4, .q_stages = 2,
    .order = Order::kAscending, .speculates = true, .teraflops = 670};
inline constexpr ForwardPolicy d64_tall_plain{
    .head_size = 64, .value_size = 64, .consumers = 4, .key_tile = 64, .stages = 6, .q_stages = 2,
    .order = Order::kAscending, .speculates = true, .teraflops = 640};
inline constexpr ForwardPolicy d96_plain{
    .head_size = 96, .value_size = 96, .consumers = 3, .key_tile = 96, .stages = 2, .q_stages = 1,
    .order = Order::kAscending, .speculates = true, .teraflops = 750};
inline constexpr ForwardPolicy d128_short_plain{
    .head_size = 128, .value_size = 128, .consumers = 2, .key_tile = 64, .stages = 4, .q_stages = 2,
    .q_in_registers = true, .order = Order::kAscending, .teraflops = 720};
inline constexpr ForwardPolicy d128_plain{
    .head_size = 128, .value_size = 128, .consumers = 2, .key_tile = 128, .stages = 2,
    .q_stages = 1, .q_in_registers = true, .order = Order::kAscending, .teraflops = 795};
inline constexpr ForwardPolicy d128_tall_plain{
    .head_size = 128, .value_size = 128, .consumers = 3, .key_tile = 64, .stages = 4, .q_stages = 1,
    .order = Order::kAscending, .speculates = true, .teraflops = 840};
inline constexpr ForwardPolicy d192_plain{
    .head_size = 192, .value_size = 128, .consumers = 2, .key_tile = 96, .stages = 2, .q_stages = 1,
    .q_in_registers = true, .order = Order::kAscending, .teraflops = 795};
inline constexpr ForwardPolicy d256_plain{
    .head_size = 256, .value_size = 256, .consumers = 2, .key_tile = 64, .stages = 2, .q_stages = 1,
    .one_output_buffer = true, .teraflops = 840};
inline constexpr ForwardPolicy d64_modified{
    .head_size = 64, .value_size = 64, .modifiers = kGeneral, .consumers = 2, .key_tile = 128,
    .stages = 4, .q_stages = 2, .teraflops = 180};
inline constexpr ForwardPolicy d128_modified{
    .head_size = 128, .value_size = 128, .modifiers = kGeneral, .consumers = 2, .key_tile = 128,
    .stages = 2, .q_stages = 2, .teraflops = 310};
inline constexpr ForwardPolicy d256_modified{
    .head_size = 256, .value_size = 256, .modifiers = kGeneral, .consumers = 2, .key_tile = 64,
    .stages = 2, .q_stages = 1, .one_output_buffer = true, .teraflops = 500};
// A softcap doubles the special-function unit's work, and a third warpgroup keeps that unit busier.
inline constexpr ForwardPolicy d128_softcap{
    .head_size = 128, .value_size = 128, .modifiers = kSoftcap, .consumers = 3, .key_tile = 64,
    .stages = 3, .q_stages = 1, .speculates = true, .teraflops = 665};
inline constexpr ForwardPolicy d64_bias{
    .head_size = 64, .value_size = 64, .modifiers = kStagedBias, .consumers = 2, .key_tile = 64,
    .stages = 4, .q_stages = 1, .q_in_registers = true, .order = Order::kAscending,
    .speculates = true, .bias_cells = 12, .teraflops = 300};
inline constexpr ForwardPolicy d128_bias{
    .head_size = 128, .value_size = 128, .modifiers = kStagedBias, .consumers = 2, .key_tile = 64,
    .stages = 3, .q_stages = 1, .q_in_registers = true, .order = Order::kAscending,
    .speculates = true, .bias_cells = 6, .teraflops = 480};

inline constexpr ForwardPolicy d64_short_softcap = with(d64_short_plain, kSoftcap, 300);
inline constexpr ForwardPolicy d64_softcap = with(d64_tall_plain, kSoftcap, 390);
inline constexpr ForwardPolicy d96_softcap = with(d96_plain, kSoftcap, 560);
inline constexpr ForwardPolicy d128_short_softcap = with(d128_short_plain, kSoftcap, 600);
inline constexpr ForwardPolicy d192_softcap = with(d192_plain, kSoftcap, 700);
inline constexpr ForwardPolicy d256_softcap = with(d256_plain, kSoftcap, 780);
inline constexpr ForwardPolicy d64_alibi = with(d64_modified, kAlibi, 390);
inline constexpr ForwardPolicy d128_alibi = with(d128_modified, kAlibi, 640);
inline constexpr ForwardPolicy d64_dropout = with(d64_modified, kDropout, 310);
inline constexpr ForwardPolicy d128_dropout = with(d128_modified, kDropout, 490);

inline constexpr ForwardPolicy d64_sparse = sparse(d64_plain);
inline constexpr ForwardPolicy d128_sparse = sparse(d128_plain);
inline constexpr ForwardPolicy d256_sparse = sparse(d256_plain);
// Modifiers need a tile's keys to be consecutive, so here it is one cell.
inline constexpr ForwardPolicy d64_sparse_modified{
    .head_size = 64, .value_size = 64, .modifiers = kGeneral, .consumers = 3, .key_tile = 64,
    .stages = 6, .q_stages = 2, .sparse = true, .teraflops = 180};
inline constexpr ForwardPolicy d128_sparse_modified{
    .head_size = 128, .value_size = 128, .modifiers = kGeneral, .consumers = 2, .key_tile = 64,
    .stages = 4, .q_stages = 1, .q_in_registers = true, .sparse = true, .teraflops = 310};
inline constexpr ForwardPolicy d256_sparse_modified = sparse(d256_modified);

// For sequences of a few dozen tokens: see forward.cuh. Their rates are fitted to those.
inline constexpr cuda::MmaForwardPolicy d64_tiny_plain{
    .head_size = 64, .warps = 2, .warp_rows = 16, .key_tile = 32, .q_in_registers = true,
    .blocks_per_sm = 8, .teraflops = 260};
inline constexpr cuda::MmaForwardPolicy d128_tiny_plain{
    .head_size = 128, .warps = 2, .warp_rows = 16, .key_tile = 32, .blocks_per_sm = 7,
    .teraflops = 340};
inline constexpr cuda::MmaForwardPolicy d64_tiny_modified{
    .head_size = 64, .modified = true, .warps = 2, .warp_rows = 16, .key_tile = 32,
    .q_in_registers = true, .blocks_per_sm = 6, .teraflops = 135};
inline constexpr cuda::MmaForwardPolicy d128_tiny_modified{
    .head_size = 128, .modified = true, .warps = 2, .warp_rows = 16, .key_tile = 32,
    .blocks_per_sm = 6, .teraflops = 180};
// clang-format on

}  // namespace forward_policies

// Key tiles descend in fp8, so that a huge score at the start of a sequence, as attention sinks
// have, cannot push the other keys' P below the range of e4m3.
namespace fp8_forward_policies {

// clang-format off
inline constexpr ForwardPolicy d64_plain{
    .head_size = 64, .value_size = 64, .consumers = 3, .key_tile = 128, .stages = 4, .q_stages = 2,
    .teraflops = 660};
inline constexpr ForwardPolicy d128_plain{
    .head_size = 128, .value_size = 128, .consumers = 2, .key_tile = 128, .stages = 4,
    .q_stages = 1, .q_in_registers = true, .teraflops = 905};
inline constexpr ForwardPolicy d256_plain{
    .head_size = 256, .value_size = 256, .consumers = 2, .key_tile = 64, .stages = 4, .q_stages = 1,
    .teraflops = 1080};
inline constexpr ForwardPolicy d128_modified{
    .head_size = 128, .value_size = 128, .modifiers = kGeneral, .consumers = 2, .key_tile = 128,
    .stages = 4, .q_stages = 2, .teraflops = 680};
inline constexpr ForwardPolicy d256_modified{
    .head_size = 256, .value_size = 256, .modifiers = kGeneral, .consumers = 2, .key_tile = 64,
    .stages = 4, .q_stages = 1, .teraflops = 845};
// clang-format on

}  // namespace fp8_forward_policies

struct ServingPolicy {
  int head_size;
  int value_size;
  bool modified = false;  // Otherwise it takes only a softcap and a tree mask.
  int consumers = 2;      // Warpgroups, with 64 GQA-packed rows each.
  int key_tile;
  int stages;                   // Buffers for K, and as many for V.
  int fp8_buffers = 0;          // If the cache is fp8: buffers in which K and V wait to be widened.
  bool q_in_registers = false;  // Widening leaves shared memory little bandwidth for reading Q.
  int teraflops;
};

// A third consumer hides more of the softmax, and spreads the gathering of keys over more rows. But
// it leaves registers only for a short key tile, whose Q K is limited by shared memory.
namespace serving_policies {

// clang-format off
inline constexpr ServingPolicy d64_tall{
    .head_size = 64, .value_size = 64, .consumers = 3, .key_tile = 96, .stages = 6,
    .teraflops = 535};
inline constexpr ServingPolicy d96_tall{
    .head_size = 96, .value_size = 96, .consumers = 3, .key_tile = 96, .stages = 3,
    .teraflops = 625};
inline constexpr ServingPolicy d128{
    .head_size = 128, .value_size = 128, .key_tile = 128, .stages = 3, .teraflops = 705};
inline constexpr ServingPolicy d128_tall{
    .head_size = 128, .value_size = 128, .consumers = 3, .key_tile = 64, .stages = 5,
    .teraflops = 670};
inline constexpr ServingPolicy d192_tall{
    .head_size = 192, .value_size = 128, .consumers = 3, .key_tile = 64, .stages = 3,
    .teraflops = 645};
inline constexpr ServingPolicy d256{
    .head_size = 256, .value_size = 256, .key_tile = 64, .stages = 2, .teraflops = 665};
inline constexpr ServingPolicy d128_modified{
    .head_size = 128, .value_size = 128, .modified = true, .key_tile = 64, .stages = 5,
    .teraflops = 400};
inline constexpr ServingPolicy d256_modified{
    .head_size = 256, .value_size = 256, .modified = true, .key_tile = 64, .stages = 2,
    .teraflops = 500};

inline constexpr ServingPolicy d64_tall_fp8{
    .head_size = 64, .value_size = 64, .consumers = 3, .key_tile = 96, .stages = 4,
    .fp8_buffers = 10, .q_in_registers = true, .teraflops = 490};
inline constexpr ServingPolicy d96_tall_fp8{
    .head_size = 96, .value_size = 96, .consumers = 3, .key_tile = 96, .stages = 2,
    .fp8_buffers = 6, .teraflops = 620};
inline constexpr ServingPolicy d128_fp8{
    .head_size = 128, .value_size = 128, .key_tile = 128, .stages = 2, .fp8_buffers = 4,
    .q_in_registers = true, .teraflops = 640};
inline constexpr ServingPolicy d128_tall_fp8{
    .head_size = 128, .value_size = 128, .consumers = 3, .key_tile = 64, .stages = 3,
    .fp8_buffers = 8, .teraflops = 615};
inline constexpr ServingPolicy d192_tall_fp8{
    .head_size = 192, .value_size = 128, .consumers = 3, .key_tile = 64, .stages = 2,
    .fp8_buffers = 6, .teraflops = 625};
inline constexpr ServingPolicy d256_fp8{
    .head_size = 256, .value_size = 256, .key_tile = 64, .stages = 2, .fp8_buffers = 2,
    .teraflops = 630};
inline constexpr ServingPolicy d128_modified_fp8{
    .head_size = 128, .value_size = 128, .modified = true, .key_tile = 64, .stages = 3,
    .fp8_buffers = 8, .teraflops = 380};
inline constexpr ServingPolicy d256_modified_fp8{
    .head_size = 256, .value_size = 256, .modified = true, .key_tile = 64, .stages = 2,
    .fp8_buffers = 2, .teraflops = 470};
// clang-format on

}  // namespace serving_policies

struct WidePolicy {
  int head_size;
  bool latent = false;  // The values are the first 512 columns of the keys.
  bool fp8 = false;
  bool modified = false;  // Otherwise it takes only a softcap and a tree mask.
  int stages;
  int teraflops;  // It only ranks these policies.
};

namespace wide_policies {

// clang-format off
inline constexpr WidePolicy d512_latent{.head_size = 512, .latent = true, .stages = 6, .teraflops = 500};
inline constexpr WidePolicy d576_latent{.head_size = 576, .latent = true, .stages = 5, .teraflops = 500};
inline constexpr WidePolicy d576_latent_fp8{
    .head_size = 576, .latent = true, .fp8 = true, .stages = 5, .teraflops = 400};
inline constexpr WidePolicy d512{.head_size = 512, .stages = 3, .teraflops = 300};
inline constexpr WidePolicy d512_fp8{.head_size = 512, .fp8 = true, .stages = 3, .teraflops = 200};
inline constexpr WidePolicy d512_modified{.head_size = 512, .modified = true, .stages = 3, .teraflops = 200};
// clang-format on

}  // namespace wide_policies

// How the two consumer warpgroups divide a block's work. Each has a file in backward/.
enum class BackwardSchedule : std::uint8_t {
  kPingPong,    // 64 keys each. They alternate at the tensor cores twice for each query tile.
  kStaggered,   // The same, but once for each query tile.
  kSeparateDq,  // The same 64 keys; one takes dV and the other dK. dQ has a kernel of its own.
};

struct BackwardPolicy {
  int head_size;
  int value_size = head_size;
  BackwardSchedule schedule;
  int query_tile = 64;
  int stages;         // Buffers for Q and dO.
  int key_slots = 2;  // Buffers for K and V. With a third, both arrive before their job starts.
  // An A operand in registers spares the bandwidth of shared memory, which limits these kernels.
  // Under kSeparateDq this also holds K there, and in the dQ kernel, dO.
  bool v_in_registers = false;
  ModifierSet modifiers = kPlain;
  int bias_cells = 0;   // See bias_ring.cuh.
  bool sparse = false;  // Whether it is for block masks.
  int teraflops;
};

// See backward/wide.cuh. Steps with no modifier take a path of their own, so it needs no plain
// form.
struct WideBackwardPolicy {
  int register_columns;  // Of each operand that a block holds: whole panels, as many as fit.
  int teraflops;
};

namespace backward_policies {

using enum BackwardSchedule;

// clang-format off
inline constexpr BackwardPolicy d64_plain{
    .head_size = 64, .schedule = kPingPong, .query_tile = 128, .stages = 3, .key_slots = 3,
    .teraflops = 590};
inline constexpr BackwardPolicy d64_short_plain{
    .head_size = 64, .schedule = kStaggered, .stages = 5, .key_slots = 3, .v_in_registers = true,
    .teraflops = 540};
inline constexpr BackwardPolicy d96_plain{
    .head_size = 96, .schedule = kStaggered, .stages = 4, .v_in_registers = true, .teraflops = 620};
inline constexpr BackwardPolicy d128_plain{
    .head_size = 128, .schedule = kStaggered, .stages = 4, .teraflops = 680};
inline constexpr BackwardPolicy d192_plain{
    .head_size = 192, .value_size = 128, .schedule = kSeparateDq, .stages = 3,
    .v_in_registers = true, .teraflops = 480};
inline constexpr BackwardPolicy d256_plain{
    .head_size = 256, .schedule = kSeparateDq, .stages = 2, .teraflops = 540};

inline constexpr BackwardPolicy d64_bias{
    .head_size = 64, .schedule = kStaggered, .stages = 4, .v_in_registers = true,
    .modifiers = kStagedBias, .bias_cells = 6, .teraflops = 380};
inline constexpr BackwardPolicy d128_bias{
    .head_size = 128, .schedule = kPingPong, .stages = 3, .modifiers = kStagedBias, .bias_cells = 3,
    .teraflops = 520};
inline constexpr BackwardPolicy d128_dropout{
    .head_size = 128, .schedule = kPingPong, .stages = 3, .modifiers = kDropout, .teraflops = 520};
inline constexpr BackwardPolicy d128_modified = with(d128_dropout, kGeneral, 400);

inline constexpr WideBackwardPolicy d512_modified{.register_columns = 192, .teraflops = 360};
// clang-format on

// See backward/tiny.cuh. Each warp has 16 of the keys, and computes the terms of 16 rows.
constexpr cuda::MmaBackwardPolicy tiny(int head_size, int keys, ModifierSet modifiers,
                                       int blocks_per_sm, int teraflops) {
  return {.head_size = head_size,
          .modified = modifiers.is_general(),
          .has_all_keys = true,
          .warps = keys / 16,
          .warp_keys = 16,
          .query_tile = keys,
          .stages = 1,
          .blocks_per_sm = blocks_per_sm,
          .teraflops = teraflops};
}

inline constexpr auto d64_tiny_plain = tiny(64, 32, kPlain, 6, 120);
inline constexpr auto d64_tiny_tall_plain = tiny(64, 64, kPlain, 3, 200);
inline constexpr auto d128_tiny_plain = tiny(128, 32, kPlain, 4, 115);
inline constexpr auto d128_tiny_tall_plain = tiny(128, 64, kPlain, 2, 215);
inline constexpr auto d64_tiny_modified = tiny(64, 32, kGeneral, 5, 90);
inline constexpr auto d64_tiny_tall_modified = tiny(64, 64, kGeneral, 2, 145);
inline constexpr auto d128_tiny_modified = tiny(128, 32, kGeneral, 4, 110);
inline constexpr auto d128_tiny_tall_modified = tiny(128, 64, kGeneral, 2, 185);

inline constexpr BackwardPolicy d64_softcap = with(d64_short_plain, kSoftcap, 480);
inline constexpr BackwardPolicy d96_softcap = with(d96_plain, kSoftcap, 580);
inline constexpr BackwardPolicy d128_softcap = with(d128_plain, kSoftcap, 640);
inline constexpr BackwardPolicy d192_softcap = with(d192_plain, kSoftcap, 420);
inline constexpr BackwardPolicy d256_softcap = with(d256_plain, kSoftcap, 500);
inline constexpr BackwardPolicy d64_dropout = with(d64_short_plain, kDropout, 380);
inline constexpr BackwardPolicy d64_modified = with(d64_short_plain, kGeneral, 280);
inline constexpr BackwardPolicy d256_modified = with(d256_plain, kGeneral, 400);

inline constexpr BackwardPolicy d64_sparse = sparse(d64_short_plain);
inline constexpr BackwardPolicy d128_sparse = sparse(d128_plain);
inline constexpr BackwardPolicy d256_sparse = sparse(d256_plain);
inline constexpr BackwardPolicy d64_sparse_modified = sparse(d64_modified);
inline constexpr BackwardPolicy d128_sparse_modified = sparse(d128_modified);
inline constexpr BackwardPolicy d256_sparse_modified = sparse(d256_modified);

}  // namespace backward_policies
}  // namespace tw::sm90
