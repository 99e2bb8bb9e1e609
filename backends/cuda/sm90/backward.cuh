// The sm_90 backward kernel: one persistent block on each multiprocessor.
//
//   warpgroup 0       claims key tiles; loads by TMA; adds dQ to its sums by bulk reduction
//   warpgroups 1, 2   the five products, by wgmma
//
// They meet only at the rings in BackwardShared.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/sm90/backward_consumer.cuh"
#include "cuda/sm90/backward_producer.cuh"
#include "cuda/sm90/launch.hpp"

namespace tw::sm90 {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    backward_kernel(const __grid_constant__ BackwardArguments arguments) {
  auto& shared = ptx::shared_memory<BackwardShared<Config>>();
  const int warp = cuda::uniform(static_cast<int>(threadIdx.x / cuda::kWarpSize));
  if (warp == 0 && ptx::elect_one()) shared.init_barriers();
  __syncthreads();  // The barriers exist.

  if (warp < kGroupWarps) {
    ptx::shrink_registers<40>();
    BackwardProducer<Config>(arguments, shared).run(warp);
  } else {
    ptx::grow_registers<232>();
    BackwardConsumer<Config>(arguments, shared, warp / kGroupWarps - 1).run();
  }
}

template <class Config>
void launch_backward(const Problem& problem, const Plan& plan, const Launch& launch) {
  const cuda::Backward pass(problem, *plan.kernel, launch.workspace, cuda::Summing::kBulk);
  BackwardArguments arguments{.pass = pass,
                              .schedule = {problem, Config::kKeyTile, launch.device.processors}};
  // A map cannot be empty, and with no rows or no keys nothing is loaded.
  if (problem.batch != 0 && problem.queries != 0 && problem.keys != 0) {
    arguments.q = query_map(problem, problem.q, problem.head_size, Config::kRowTile);
    arguments.k = key_map(problem, problem.k, problem.head_size, Config::kKeyTile);
    arguments.v = key_map(problem, problem.v, problem.value_size, Config::kKeyTile);
    arguments.d_out = query_map(problem, problem.d.out, problem.value_size, Config::kRowTile);
  }
  cuda::open_backward(pass, launch.stream);
  cuda::launch_kernel(backward_kernel<Config>, arguments,
                      {plan.blocks, Config::kThreads, sizeof(BackwardShared<Config>)},
                      launch.stream);
  cuda::close_backward(pass, launch.stream);
}

template <class Element, const BackwardTiles& kTiles>
constexpr Kernel backward(const char* name) {
  using Config = BackwardConfig<Element, kTiles>;
  constexpr int kSharedBytes = sizeof(BackwardShared<Config>);
  static_assert(kSharedBytes <= kSharedLimit);
  return {.name = name,
          .pass = Pass::kBackward,
          .type = kDTypeOf<Element>,
          .modified = Config::kModified,
          .clears_unowned = true,
          .head_size = Config::kHeadSize,
          .value_size = Config::kHeadSize,
          .query_tile = Config::kRowTile,
          .key_tile = Config::kKeyTile,
          .shared_bytes = kSharedBytes,
          .blocks_per_processor = 1,
          .teraflops = Config::kTeraflops,
          .load = [] { cuda::load_kernel(backward_kernel<Config>, kSharedBytes); },
          .launch = launch_backward<Config>};
}

}  // namespace tw::sm90
