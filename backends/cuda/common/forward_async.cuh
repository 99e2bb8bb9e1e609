// The forward kernel of sm_80, and of sm_90 for the shortest sequences.
//
// cp.async fills each buffer while the tensor cores read the other:
//
//   copies     V(j)      | K(j-1)
//   products   S = Q K(j) | softmax, O += P V(j)
//
// One buffer of each is enough for that, which leaves room for a second block on the
// multiprocessor; its products then run during this one's softmax.
#pragma once

#include "cuda/common/async_copies.cuh"
#include "cuda/common/mma_forward.cuh"

namespace tw::cuda {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerProcessor)
    forward_kernel(const __grid_constant__ MmaArguments arguments) {
  auto& shared = ptx::shared_memory<typename Config::Shared>();
  MmaForward<Config> block(arguments, shared);
  if (block.is_idle()) return;

  if (int tiles = block.key_tiles(); tiles > 0) {
    auto queries = block.queries();
    auto keys = block.keys();
    auto values = block.values();
    start_copy(shared.q, queries);
    start_copy(shared.k, keys);
    start_copy(shared.v, values);
    finish_copies<1>();  // Q and K are whole.
    block.take_queries();
    for (;;) {
      block.multiply_keys();
      finish_copies<0>();  // V is whole, and no warp still reads K.
      if (--tiles > 0) start_copy(shared.k, keys);

      block.weigh();
      block.accumulate_values();
      if (tiles == 0) break;
      finish_copies<0>();  // K is whole, and no warp still reads V.
      start_copy(shared.v, values);
    }
  }
  block.write_output();
}

template <class Element, const MmaTiles& kTiles>
constexpr Kernel async_forward(const char* name) {
  using Config = MmaConfig<Element, ptx::MmaK16, kTiles>;
  return mma_kernel<Config, forward_kernel<Config>>(name);
}

}  // namespace tw::cuda
