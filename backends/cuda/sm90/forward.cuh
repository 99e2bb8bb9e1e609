// The sm_90 forward kernel: one persistent block on each multiprocessor.
//
//   warpgroup 0        claims query tiles, longest first; moves Q, K, V and O by TMA
//   warpgroups 1...    64 rows each: S = Q K, softmax, O += P V, by wgmma
//   one more, in fp8   transposes V
//
// They meet only at the rings in ForwardShared.
#pragma once

#include <numeric>

#include "cuda/common/forward_async.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/sm90/forward_consumer.cuh"
#include "cuda/sm90/forward_producer.cuh"
#include "cuda/sm90/forward_transposer.cuh"
#include "cuda/sm90/launch.hpp"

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

// Under a causal mask the last tile is the longest, so idle warpgroups belong in the first. But
// lifting is not worth moving the diagonal off the key tiles' corners.
template <class Config>
int choose_lift(const Problem& problem) {
  if (Config::kQueryTile % Config::kKeyTile == 0 || !may_be_even(problem)) return 0;
  if (problem.window_right == kUnbounded || problem.batch_invariant) return 0;
  const int rows = ceil_div(problem.queries, Config::kQueryTile) * Config::kQueryTile;
  return (rows - problem.queries) / kGroupRows * kGroupRows;
}

template <class Config>
void launch_forward(const Problem& problem, const Plan& plan, const Launch& launch) {
  const auto blocks = static_cast<int>(plan.blocks);
  const int box_keys =
      problem.is_paged() ? std::gcd(problem.paging.page_size, Config::kKeyTile) : Config::kKeyTile;
  const bool claims = Agenda::is_needed(problem, Config::kQueryTile, blocks);
  const auto map = [&](auto encode, const View& view, int size, int box_rows) {
    constexpr int kPer = Config::kPerColumn;
    const View in_columns{view.data, view.batch_stride / kPer, view.head_stride / kPer,
                          view.row_stride / kPer, 1};
    return encode(problem, in_columns, size / kPer, box_rows);
  };
  ForwardArguments arguments{
      .q = map(query_map, problem.q, problem.head_size, kGroupRows),
      .k = map(key_map, problem.k, problem.head_size, box_keys),
      .v = map(key_map, problem.v, problem.value_size, box_keys),
      .out = problem.out_type != DType::kFloat32
                 ? query_map(problem, problem.out, problem.value_size, kGroupRows)
                 : CUtensorMap{},
      .problem = TypedProblem<float>(problem),
      .schedule = {problem, Config::kQueryTile, blocks},
      .box_keys = box_keys,
      .boxes_per_tile = Config::kKeyTile / box_keys,
      .lift = choose_lift<Config>(problem),
      .agenda = claims ? Agenda(problem, Config::kQueryTile, launch.workspace) : Agenda{}};
  if (claims) open_agenda(arguments.agenda, problem, Config::kQueryTile, launch.stream);
  cuda::launch_kernel(forward_kernel<Config>, arguments,
                      {blocks, Config::kThreads, sizeof(ForwardShared<Config>), claims},
                      launch.stream);
}

template <class Element, const Tiles& kTiles>
constexpr Kernel forward(const char* name) {
  using Config = ForwardConfig<Element, kTiles>;
  constexpr int kSharedBytes = sizeof(ForwardShared<Config>);
  static_assert(kSharedBytes <= kSharedLimit);
  return {.name = name,
          .type = kDTypeOf<Element>,
          .modified = Config::kModified,
          .only_softcap = Config::kOnlySoftcap,
          .paged = true,
          .clears_unowned = true,
          .head_size = Config::kHeadSize,
          .value_size = Config::kValueSize,
          .query_tile = Config::kQueryTile,
          .key_tile = Config::kKeyTile,
          .shared_bytes = kSharedBytes,
          .blocks_per_processor = 1,
          .teraflops = Config::kTeraflops,
          .load = [] { cuda::load_kernel(forward_kernel<Config>, kSharedBytes); },
          .launch = launch_forward<Config>};
}

// A sequence of a few dozen tokens is over before that pipeline has filled. Small blocks of mma do
// better there, since all of them start at once.
template <class Element, const cuda::MmaTiles& kTiles>
constexpr Kernel forward(const char* name) {
  return cuda::async_forward<Element, kTiles>(name);
}

}  // namespace tw::sm90
