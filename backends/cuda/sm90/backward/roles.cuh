// How every sm_90 backward kernel starts: its tensor maps, and the roles of its warpgroups.
#pragma once

#include "cuda/ptx/tma.cuh"
#include "cuda/sm90/backward/state.cuh"
#include "cuda/tma/tensor_map.hpp"

namespace tw::sm90 {

template <class Arguments>
void set_maps(Arguments& arguments, int query_tile, int key_tile) {
  const Problem& problem = arguments.pass.problem;
  // A map cannot be empty, and with no rows or no keys nothing is loaded.
  if (problem.batch == 0 || problem.queries == 0 || problem.keys == 0) return;
  arguments.has_maps = true;
  arguments.q = query_map(problem, problem.q, problem.type, problem.head_size, query_tile);
  arguments.k = key_map(problem, problem.k, problem.head_size, key_tile);
  arguments.v = key_map(problem, problem.v, problem.value_size, key_tile);
  arguments.d_out = query_map(problem, problem.d.out, problem.type, problem.value_size, query_tile);
}

template <class Shared, class Producer, class Consumer, int kProducerRegisters = 40,
          class Arguments>
TW_DEVICE void take_roles(const Arguments& arguments) {
  constexpr int kConsumerRegisters = (3 * 168 - kProducerRegisters) / 2;  // All start with 168.
  auto& shared = ptx::shared_memory<Shared>();
  const int warp = cuda::uniform(static_cast<int>(threadIdx.x / cuda::kWarpSize));
  if (warp == 0 && ptx::elect_one()) shared.init_barriers();
  if (warp == 1 && arguments.has_maps && ptx::elect_one()) {
    ptx::prefetch_tensor_map(arguments.v);
    ptx::prefetch_tensor_map(arguments.k);
    ptx::prefetch_tensor_map(arguments.q);
    ptx::prefetch_tensor_map(arguments.d_out);
  }
  __syncthreads();  // The barriers exist.

  if (warp < kGroupWarps) {
    ptx::shrink_registers<kProducerRegisters>();
    Producer(arguments, shared).run(warp);
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    Consumer(arguments, shared, warp / kGroupWarps - 1).run();
  }
}

}  // namespace tw::sm90
