// The sm_90 forward kernel: FlashAttention-3's warp specialisation, with TMA and wgmma, in one
// persistent block on each SM.
//
//   warpgroup 0        producer: runs the tile scheduler, and moves Q, K, V and O by TMA
//   warpgroups 1...    consumers, in ping-pong: S = Q K, softmax, O += P V, for 64 rows each
//   one more, in fp8   transposes V in shared memory
//
// They meet only at the pipelines in ForwardShared. Short sequences have the kernel of
// light/forward.cuh.
#pragma once

#include <numeric>

#include "cuda/mma/forward_async.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/sm90/forward/consumer.cuh"
#include "cuda/sm90/forward/producer.cuh"
#include "cuda/sm90/forward/transposer.cuh"
#include "cuda/sm90/light/forward.cuh"
#include "cuda/tma/tensor_map.hpp"

namespace tw::sm90 {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    forward_kernel(const __grid_constant__ ForwardArguments arguments) {
  auto& shared = ptx::shared_memory<ForwardShared<Config>>();

  const int warp = cuda::uniform(static_cast<int>(threadIdx.x / cuda::kWarpSize));
  if (warp == 0 && ptx::elect_one()) shared.init_barriers();
  if (warp == 1 && ptx::elect_one()) {
    ptx::prefetch_tensor_map(arguments.q);
    ptx::prefetch_tensor_map(arguments.k);
    ptx::prefetch_tensor_map(arguments.v);
  }
  __syncthreads();  // The barriers exist.

  if (warp < kGroupWarps) {
    ptx::shrink_registers<Config::kProducerRegisters>();
    Producer<Config>(arguments, shared).run(warp);
  } else if (!Config::kFp8 || warp / kGroupWarps <= Config::kConsumers) {
    ptx::grow_registers<Config::kConsumerRegisters>();
    Consumer<Config>(arguments, shared, warp / kGroupWarps - 1).run();
  } else if constexpr (Config::kFp8) {
    ptx::shrink_registers<Config::kTransposerRegisters>();
    transpose_values(shared, warp % kGroupWarps);
  }
}

// Under a causal mask the last query tile is the longest, so idle warpgroups belong in the first:
// all tiles are shifted up by whole warpgroups. But that is not worth moving the diagonal off the
// corners of the key tiles, and a staged bias has no rows above its first.
template <class Config>
inline constexpr bool kShiftsRows =
    Config::kBiasCells == 0 &&
    (Config::kKeyTile == kGroupRows || Config::kQueryTile % Config::kKeyTile != 0);

template <class Config>
int choose_row_shift(const Problem& problem) {
  if (!kShiftsRows<Config> || !problem.may_be_even()) return 0;
  if (problem.window_right == kUnbounded || problem.batch_invariant || problem.cells) return 0;
  const int rows = ceil_div(problem.queries, Config::kQueryTile) * Config::kQueryTile;
  return (rows - problem.queries) / kGroupRows * kGroupRows;
}

template <class Config>
void launch_forward(const Problem& problem, const Launch& launch, const LaunchContext& context) {
  constexpr int kRun = Config::kSparse ? kCellSide : Config::kKeyTile;  // Of consecutive keys.
  const int box_keys = problem.is_paged() ? std::gcd(problem.paging.page_size, kRun) : kRun;
  const TileQueue queue = TileQueue::of(problem, launch, context.workspace);
  const ForwardArguments arguments{
      .q = query_map(problem, problem.q, problem.type, problem.head_size, kGroupRows),
      .k = key_map(problem, problem.k, problem.head_size, box_keys),
      .v = key_map(problem, problem.v, problem.value_size, box_keys),
      .out = problem.out_type != DType::kFloat32
                 ? query_map(problem, problem.out, problem.out_type, problem.value_size, kGroupRows)
                 : CUtensorMap{},
      .problem = cuda::with_key_mask_apart(problem),
      .scheduler = TileQueue::scheduler(problem, launch),
      .box_keys = box_keys,
      .boxes_per_tile = Config::kKeyTile / box_keys,
      .row_shift = queue.omits_padding ? 0 : choose_row_shift<Config>(problem),
      .kept_keys = {problem, context.workspace},
      .queue = queue,
      .heads = Divisor(problem.heads),
      .padding_parts = Divisor(problem.queries / (2 * Config::kQueryTile))};
  cuda::launch_kernel(forward_kernel<Config>, arguments,
                      {.blocks = launch.blocks,
                       .threads = Config::kThreads,
                       .shared_bytes = sizeof(ForwardShared<Config>),
                       .overlaps = TileQueue::is_needed(problem, launch) ||
                                   cuda::KeptKeysTable::is_needed(problem)},
                      context.stream);
}

template <class Config>
inline constexpr Stage kForward{
    .enqueue = launch_forward<Config>,
    .load = [] { cuda::load_kernel(forward_kernel<Config>, sizeof(ForwardShared<Config>)); }};

template <class Element, const ForwardPolicy& kPolicy>
constexpr Kernel forward(const char* name) {
  using Config = ForwardConfig<Element, kPolicy>;
  static_assert(sizeof(ForwardShared<Config>) <= kSharedLimit);
  return {.name = name,
          .type = kDTypeOf<Element>,
          .features = kPrefill | kKeyMasks | kSameTypeCache | kPagedCache |
                      (Config::kSparse ? kBlockMasks | kOnlyBlockMasks : 0),
          .modifiers = kPolicy.modifiers,
          .head_size = Config::kHeadSize,
          .value_size = Config::kValueSize,
          .query_tile = Config::kQueryTile,
          .key_tile = Config::kKeyTile,
          .shared_bytes = sizeof(ForwardShared<Config>),
          .teraflops = kPolicy.teraflops,
          .page_multiple = 16,
          .shift_rows = kShiftsRows<Config> ? kGroupRows : 0,
          .overheads = {.call = (kPolicy.modifiers.is_general() ? 9 : 7) +
                                Config::kValueSize / 36.F + (Config::kConsumers > 2 ? 0.7F : 0),
                        .tile = Config::kConsumers / 2.F},
          .persistent = true,
          .clears_unowned_rows = true,
          .stages = kStagesOf<cuda::kFindKeptKeys, kPrepareTileQueue, kForward<Config>>,
          .workspace_bytes = TileQueue::bytes};
}

// A sequence of a few dozen tokens is over before those pipelines fill. Small mma.sync blocks do
// better there, since all of them start at once.
template <class Element, const cuda::MmaForwardPolicy& kPolicy>
constexpr Kernel forward(const char* name) {
  Kernel kernel = cuda::async_forward<Element, kPolicy>(name);
  kernel.overheads = {.call = 4.4F + kPolicy.head_size / 72.F, .tile = 2.9F};
  return kernel;
}

}  // namespace tw::sm90
