// Tile policies of the sm_90 kernels. cmake/Kernels.cmake lists which are compiled.
#pragma once

#include "cuda/mma/policy.hpp"

namespace tw::sm90 {

struct ForwardPolicy {
  int head_size;
  int value_size;
  Features scores = kPlainScores;  // Or kSoftcapScores alone, or kAnyScores.
  int consumers;                   // Warpgroups, with 64 query rows each.
  int key_tile;
  int stages;  // Buffers for K, and as many for V.
  int q_stages;
  bool q_in_registers = false;
  bool one_output_buffer = false;  // Whether the consumers must share the buffer that stages O.
  // Ascending key tiles let the blocks of a head share their first loads in L2. Descending ones
  // meet ALiBi's largest scores first, and so rescale less.
  Order order = Order::kDescending;
  bool speculates = false;  // Whether softmax skips the row max: see OnlineSoftmax::speculate.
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
inline constexpr ForwardPolicy d128_plain{
    .head_size = 128, .value_size = 128, .consumers = 2, .key_tile = 128, .stages = 2,
    .q_stages = 1, .q_in_registers = true, .order = Order::kAscending, .teraflops = 795};
inline constexpr ForwardPolicy d192_plain{
    .head_size = 192, .value_size = 128, .consumers = 2, .key_tile = 96, .stages = 2, .q_stages = 1,
    .q_in_registers = true, .order = Order::kAscending, .teraflops = 795};
inline constexpr ForwardPolicy d256_plain{
    .head_size = 256, .value_size = 256, .consumers = 2, .key_tile = 64, .stages = 2, .q_stages = 1,
    .one_output_buffer = true, .teraflops = 840};
inline constexpr ForwardPolicy d64_modified{
    .head_size = 64, .value_size = 64, .scores = kAnyScores, .consumers = 2, .key_tile = 128,
    .stages = 4, .q_stages = 2, .teraflops = 350};
inline constexpr ForwardPolicy d128_modified{
    .head_size = 128, .value_size = 128, .scores = kAnyScores, .consumers = 2, .key_tile = 128,
    .stages = 2, .q_stages = 2, .teraflops = 550};
inline constexpr ForwardPolicy d256_modified{
    .head_size = 256, .value_size = 256, .scores = kAnyScores, .consumers = 2, .key_tile = 64,
    .stages = 2, .q_stages = 1, .one_output_buffer = true, .teraflops = 700};
// A softcap doubles the special-function unit's work, and a third warpgroup keeps that unit busier.
inline constexpr ForwardPolicy d128_softcap{
    .head_size = 128, .value_size = 128, .scores = kSoftcapScores, .consumers = 3, .key_tile = 64,
    .stages = 3, .q_stages = 1, .speculates = true, .teraflops = 665};

// For sequences of a few dozen tokens: see forward.cuh.
inline constexpr cuda::MmaForwardPolicy d64_tiny_plain{
    .head_size = 64, .warps = 2, .warp_rows = 16, .key_tile = 32, .q_in_registers = true,
    .blocks_per_sm = 8, .teraflops = 240};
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
    .head_size = 128, .value_size = 128, .scores = kAnyScores, .consumers = 2, .key_tile = 128,
    .stages = 4, .q_stages = 2, .teraflops = 680};
inline constexpr ForwardPolicy d256_modified{
    .head_size = 256, .value_size = 256, .scores = kAnyScores, .consumers = 2, .key_tile = 64,
    .stages = 4, .q_stages = 1, .teraflops = 845};
// clang-format on

}  // namespace fp8_forward_policies

struct ServingPolicy {
  int head_size;
  int value_size;
  bool modified = false;  // Otherwise the only modifier that it takes is a softcap.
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

// How the two consumer warpgroups divide a block's work. Each has a file in backward/.
enum class BackwardSchedule : std::uint8_t {
  kPingPong,    // 64 keys each. They alternate at the tensor cores twice for each query tile.
  kStaggered,   // The same, but once for each query tile.
  kSharedKeys,  // The same 64 keys, and half of the columns of dK and dV each.
  kSeparateDq,  // The same 64 keys; one takes dV and the other dK. dQ has a kernel of its own.
};

struct BackwardPolicy {
  int head_size;
  bool modified = false;
  BackwardSchedule schedule;
  int query_tile;
  int key_tile;
  int stages;     // Buffers for Q and dO.
  int key_slots;  // Buffers that K and V share. With a third, both arrive before their job starts.
  int teraflops;
};

namespace backward_policies {

// clang-format off
inline constexpr BackwardPolicy d64_plain{
    .head_size = 64, .schedule = BackwardSchedule::kPingPong, .query_tile = 128, .key_tile = 128,
    .stages = 3, .key_slots = 3, .teraflops = 590};
inline constexpr BackwardPolicy d128_plain{
    .head_size = 128, .schedule = BackwardSchedule::kStaggered, .query_tile = 64, .key_tile = 128,
    .stages = 4, .key_slots = 2, .teraflops = 680};
inline constexpr BackwardPolicy d256_plain{
    .head_size = 256, .schedule = BackwardSchedule::kSeparateDq, .query_tile = 64, .key_tile = 64,
    .stages = 2, .key_slots = 2, .teraflops = 540};
inline constexpr BackwardPolicy d64_modified{
    .head_size = 64, .modified = true, .schedule = BackwardSchedule::kPingPong, .query_tile = 128,
    .key_tile = 128, .stages = 3, .key_slots = 3, .teraflops = 300};
inline constexpr BackwardPolicy d128_modified{
    .head_size = 128, .modified = true, .schedule = BackwardSchedule::kPingPong, .query_tile = 64,
    .key_tile = 128, .stages = 3, .key_slots = 2, .teraflops = 450};
inline constexpr BackwardPolicy d256_modified{
    .head_size = 256, .modified = true, .schedule = BackwardSchedule::kSharedKeys, .query_tile = 64,
    .key_tile = 64, .stages = 2, .key_slots = 2, .teraflops = 350};
// clang-format on

}  // namespace backward_policies
}  // namespace tw::sm90
