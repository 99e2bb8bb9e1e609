// The sm_90 backward kernel: FlashAttention-3's warp specialisation, with TMA and wgmma, in one
// persistent block on each SM.
//
//   warpgroup 0       producer: takes key tiles, loads by TMA, and adds to dQ by bulk reduction
//   warpgroups 1, 2   consumers: the five GEMMs, by one of the three BackwardSchedules
//
// They meet only at the pipelines in BackwardShared. Under kSeparateDq, the kernel of dq_kernel.cuh
// runs first. Head sizes over 256 have the kernels of backward/wide.cuh, short sequences that of
// light/backward.cuh, and a few dozen keys those of backward/tiny.cuh.
#pragma once

#include "cuda/backward/stages.hpp"
#include "cuda/runtime/launch.cuh"
#include "cuda/sm90/backward/dkdv_consumer.cuh"
#include "cuda/sm90/backward/dq_kernel.cuh"
#include "cuda/sm90/backward/ping_pong_consumer.cuh"
#include "cuda/sm90/backward/producer.cuh"
#include "cuda/sm90/backward/roles.cuh"
#include "cuda/sm90/backward/staggered_consumer.cuh"
#include "cuda/sm90/backward/tiny.cuh"
#include "cuda/sm90/backward/wide.cuh"
#include "cuda/sm90/light/backward.cuh"

namespace tw::sm90 {

template <class Config, BackwardSchedule kSchedule = Config::kSchedule>
using BackwardConsumer =
    std::conditional_t<kSchedule == BackwardSchedule::kPingPong, PingPongConsumer<Config>,
                       std::conditional_t<kSchedule == BackwardSchedule::kStaggered,
                                          StaggeredConsumer<Config>, DkDvConsumer<Config>>>;

template <class Config>
__global__ void __launch_bounds__(kBackwardThreads, 1)
    backward_kernel(const __grid_constant__ BackwardArguments arguments) {
  take_roles<BackwardShared<Config>, BackwardProducer<Config>, BackwardConsumer<Config>,
             Config::kProducerRegisters>(arguments);
  // This kernel overlaps the dQ kernel's last wave, and needs nothing of it. But the next kernel in
  // the stream takes this one's end for the end of both.
  if (!Config::kReducesDq && threadIdx.x == 0) ptx::wait_for_previous_grid();
}

template <class Config>
__global__ void __launch_bounds__(kBackwardThreads, 1)
    dq_kernel(const __grid_constant__ DqArguments arguments) {
  take_roles<DqShared<Config>, DqProducer<Config>, DqConsumer<Config>>(arguments);
}

inline std::int64_t dq_blocks(const Problem& problem, const Launch& launch) {
  return smaller<std::int64_t>(QueryScheduler<unsigned>::count(problem, kDqJobRows),
                               launch.workers);
}

template <class Config>
void launch_dq(const Problem& problem, const Launch& launch, const LaunchContext& context) {
  static_assert(sizeof(DqShared<Config>) <= kSharedLimit);
  DqArguments arguments{.pass = {problem, launch, context, Config::kDqReduction},
                        .scheduler = query_scheduler(problem, launch, kDqJobRows)};
  set_maps(arguments, kDqJobRows, Config::kKeyTile);
  cuda::launch_kernel(dq_kernel<Config>, arguments,
                      {.blocks = launch.blocks,
                       .threads = kBackwardThreads,
                       .shared_bytes = sizeof(DqShared<Config>),
                       .overlaps = true},
                      context.stream);
}

template <class Config>
void launch_backward(const Problem& problem, const Launch& launch, const LaunchContext& context) {
  const Divisor kv_heads(problem.kv_heads);
  const int key_tiles = ceil_div(problem.keys, Config::kKeyTile);
  const int query_tiles = ceil_div(problem.queries, Config::kQueryTile);
  BackwardArguments arguments{
      .pass = cuda::Backward(problem, launch, context, Config::kDqReduction).writing_partials(),
      .scheduler = key_scheduler(problem, launch, Config::kKeyTile),
      .padded = {
          {problem.d.k, kv_heads, problem.keys, key_tiles, problem.head_size},
          {problem.d.v, kv_heads, problem.keys, key_tiles, problem.value_size},
          {problem.d.q, Divisor(problem.heads), problem.queries, query_tiles, problem.head_size}}};
  if (cuda::BiasTiling(problem, launch).in_main_kernel)
    arguments.key_bias_parts = arguments.pass.workspace.bias_partials();
  set_maps(arguments, Config::kQueryTile, Config::kKeyTile);
  cuda::launch_kernel(backward_kernel<Config>, arguments,
                      {.blocks = launch.blocks,
                       .threads = kBackwardThreads,
                       .shared_bytes = sizeof(BackwardShared<Config>),
                       .overlaps = Config::kReducesDq || dq_blocks(problem, launch) > 0},
                      context.stream);
}

template <class Config>
inline constexpr Stage kDq{
    .name = "backward_dq", .blocks = dq_blocks, .enqueue = launch_dq<Config>, .load = [] {
      cuda::load_kernel(dq_kernel<Config>, sizeof(DqShared<Config>));
    }};

template <class Config>
inline constexpr Stage kBackward{
    .enqueue = launch_backward<Config>,
    .load = [] { cuda::load_kernel(backward_kernel<Config>, sizeof(BackwardShared<Config>)); }};

template <class Config>
constexpr std::span<const Stage* const> backward_stages() {
  if constexpr (Config::kReducesDq) {
    return cuda::kBackwardStages<Config::kDqReduction, kBackward<Config>>;
  } else {
    return cuda::kBackwardStages<Config::kDqReduction, kDq<Config>, kBackward<Config>>;
  }
}

template <class Element, const BackwardPolicy& kPolicy>
constexpr Kernel backward(const char* name) {
  using Config = BackwardConfig<Element, kPolicy>;
  static_assert(sizeof(BackwardShared<Config>) <= kSharedLimit);
  return {.name = name,
          .pass = Pass::kBackward,
          .type = kDTypeOf<Element>,
          .features = kPrefill | kSplitQ | kKeyMasks | kSameTypeCache |
                      (Config::kSparse ? kBlockMasks | kOnlyBlockMasks : 0) |
                      (Config::kListsTiles ? kListsKeyTiles : 0),
          .modifiers = Config::kModifiers,
          .head_size = Config::kHeadSize,
          .value_size = Config::kValueSize,
          .query_tile = Config::kQueryTile,
          .key_tile = Config::kKeyTile,
          .shared_bytes = sizeof(BackwardShared<Config>),
          .teraflops = kPolicy.teraflops,
          .overheads = Config::kReducesDq ? Overheads{.call = 10, .splitting = 2, .dq_sum = 4.5F}
                                          : Overheads{.call = 18, .dq_tile = 3},
          .persistent = true,
          .clears_unowned_rows = true,
          .stages = backward_stages<Config>(),
          .workspace_bytes = cuda::backward_workspace_bytes<Config::kDqReduction>};
}

}  // namespace tw::sm90
