// The sm_90 backward kernel: one persistent block on each multiprocessor.
//
//   warpgroup 0       claims key tiles; loads by TMA; adds dQ to its sums by bulk reduction
//   warpgroups 1, 2   the five products, by wgmma
//
// They meet only at the rings in BackwardShared. Under a policy that does not sum dQ, the consumers
// are those of backward_key_consumer.cuh, and the kernel of backward_queries.cuh runs first.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/sm90/backward_consumer.cuh"
#include "cuda/sm90/backward_key_consumer.cuh"
#include "cuda/sm90/backward_producer.cuh"
#include "cuda/sm90/backward_queries.cuh"
#include "cuda/sm90/launch.hpp"

namespace tw::sm90 {

template <class Shared, class Producer, class Consumer, class Arguments>
TW_DEVICE void take_roles(const Arguments& arguments) {
  auto& shared = ptx::shared_memory<Shared>();
  const int warp = cuda::uniform(static_cast<int>(threadIdx.x / cuda::kWarpSize));
  if (warp == 0 && ptx::elect_one()) shared.init_barriers();
  __syncthreads();  // The barriers exist.

  if (warp < kGroupWarps) {
    ptx::shrink_registers<40>();
    Producer(arguments, shared).run(warp);
  } else {
    ptx::grow_registers<232>();
    Consumer(arguments, shared, warp / kGroupWarps - 1).run();
  }
}

template <class Config>
__global__ void __launch_bounds__(kBackwardThreads, 1)
    backward_kernel(const __grid_constant__ BackwardArguments arguments) {
  if constexpr (Config::kSumsQueries) ptx::start_next_grid();
  using Consumer =
      std::conditional_t<Config::kSumsQueries, BackwardConsumer<Config>, KeyConsumer<Config>>;
  take_roles<BackwardShared<Config>, BackwardProducer<Config>, Consumer>(arguments);
  // It fills the query kernel's last wave, and needs nothing of it. What comes next in the stream
  // does.
  if (!Config::kSumsQueries && threadIdx.x == 0) ptx::wait_for_previous_grid();
}

template <class Config>
__global__ void __launch_bounds__(kBackwardThreads, 1)
    query_kernel(const __grid_constant__ QueryArguments arguments) {
  ptx::start_next_grid();
  take_roles<QueryShared<Config>, QueryProducer<Config>, QueryConsumer<Config>>(arguments);
}

template <class Arguments>
void set_maps(Arguments& arguments, int row_tile, int key_tile) {
  const Problem& problem = arguments.pass.problem;
  // A map cannot be empty, and with no rows or no keys nothing is loaded.
  if (problem.batch == 0 || problem.queries == 0 || problem.keys == 0) return;
  arguments.q = query_map(problem, problem.q, problem.head_size, row_tile);
  arguments.k = key_map(problem, problem.k, problem.head_size, key_tile);
  arguments.v = key_map(problem, problem.v, problem.value_size, key_tile);
  arguments.d_out = query_map(problem, problem.d.out, problem.value_size, row_tile);
}

template <class Config>
void launch_backward(const Problem& problem, const Plan& plan, const Launch& launch) {
  const int workers = launch.device.processors;
  const cuda::Backward pass(problem, *plan.kernel, launch.workspace,
                            Config::kSumsQueries ? cuda::Summing::kBulk : cuda::Summing::kNone);
  BackwardArguments keys{.pass = pass, .schedule = {problem, Config::kKeyTile, workers}};
  set_maps(keys, Config::kRowTile, Config::kKeyTile);
  cuda::Grid grid{plan.blocks, kBackwardThreads, sizeof(BackwardShared<Config>)};
  if constexpr (Config::kSumsQueries) {
    cuda::open_backward(pass, launch.stream);
  } else {
    QueryArguments queries{.pass = pass, .schedule = {problem, kQueryJobRows, workers}};
    set_maps(queries, kQueryJobRows, Config::kKeyTile);
    const auto blocks = smaller<std::int64_t>(queries.schedule.size(), workers);
    cuda::open_backward(pass, launch.stream);
    cuda::launch_kernel(query_kernel<Config>, queries,
                        {blocks, kBackwardThreads, sizeof(QueryShared<Config>)}, launch.stream);
    grid.overlaps = blocks > 0;
  }
  cuda::launch_kernel(backward_kernel<Config>, keys, grid, launch.stream);
  cuda::close_backward(pass, launch.stream);
}

template <class Config>
void load_backward() {
  cuda::load_kernel(backward_kernel<Config>, sizeof(BackwardShared<Config>));
  if constexpr (!Config::kSumsQueries) {
    static_assert(sizeof(QueryShared<Config>) <= sizeof(BackwardShared<Config>));
    cuda::load_kernel(query_kernel<Config>, sizeof(QueryShared<Config>));
  }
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
          .load = load_backward<Config>,
          .launch = launch_backward<Config>};
}

}  // namespace tw::sm90
