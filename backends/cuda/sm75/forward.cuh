// The sm_75 forward kernel. Turing cannot copy to shared memory in the background, and has only
// 64 KB of it. So registers are the second buffer: a tile is requested before one product, and
// stored after it.
//
//   registers   V(j)       | K(j-1)
//   products    S = Q K(j) | softmax, O += P V(j)
//
// K and V take turns in the same registers. Each request stands before a barrier, because ptxas
// would otherwise save registers by sinking the loads to their stores.
#pragma once

#include "cuda/common/mma_forward.cuh"
#include "cuda/sm75/in_flight.cuh"
#include "cuda/sm75/tiles.hpp"

namespace tw::sm75 {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerProcessor)
    forward_kernel(const __grid_constant__ cuda::MmaArguments arguments) {
  auto& shared = ptx::shared_memory<typename Config::Shared>();
  cuda::MmaForward<Config> block(arguments, shared);
  if (block.is_idle()) return;

  if (int tiles = block.key_tiles(); tiles > 0) {
    auto queries = block.queries();
    auto keys = block.keys();
    auto values = block.values();
    InFlight<decltype(queries)> first;
    InFlight<decltype(keys)> next;
    first.request(queries);
    next.request(keys);
    first.store(shared.q);
    next.store(shared.k);
    next.request(values);
    __syncthreads();  // Q and K are whole.
    block.take_queries();
    for (;;) {
      block.multiply_keys();
      next.store(shared.v);
      if (--tiles > 0) next.request(keys);
      __syncthreads();  // V is whole, and no warp still reads K.

      block.weigh();
      block.accumulate_values();
      if (tiles == 0) break;
      next.store(shared.k);
      next.request(values);
      __syncthreads();  // K is whole, and no warp still reads V.
    }
  }
  block.write_output();
}

template <class Element, const Tiles& kTiles>
constexpr Kernel forward(const char* name) {
  using Config = cuda::MmaConfig<Element, ptx::MmaK8, kTiles>;
  static_assert(sizeof(typename Config::Shared) <= kSharedLimit);
  return cuda::mma_kernel<Config, forward_kernel<Config>>(name);
}

}  // namespace tw::sm75
