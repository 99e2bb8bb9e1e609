// FlashAttention-2's forward pass with register double buffering, for sm_75. Turing has no cp.async
// and only 64 KB of shared memory, so a tile is loaded into registers before one GEMM, and stored
// to shared memory after it:
//
//   registers   V(j)       | K(j-1)
//   GEMMs       S = Q K(j) | softmax, O += P V(j)
//
// K and V alternate in the same registers. Each load stands before a barrier, because ptxas would
// otherwise save registers by sinking it to its store.
#pragma once

#include "cuda/mma/forward.cuh"
#include "cuda/sm75/in_flight.cuh"
#include "cuda/sm75/policies.hpp"

namespace tw::sm75 {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSm)
    forward_kernel(const __grid_constant__ cuda::MmaArguments arguments) {
  auto& shared = ptx::shared_memory<typename Config::Shared>();
  cuda::MmaForward<Config> block(arguments, shared);
  if (block.is_idle()) return;

  if (block.has_keys()) {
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
    __syncthreads();  // Q and K have landed.
    block.take_queries();
    for (;; block.advance()) {
      block.qk_gemm();
      next.store(shared.v);
      if (!block.is_last_tile()) next.request(block.next(keys));
      __syncthreads();  // V has landed, and no warp still reads K.

      block.softmax_step();
      block.pv_gemm();
      if (block.is_last_tile()) break;
      next.store(shared.k);
      next.request(block.next(values));
      __syncthreads();  // K has landed, and no warp still reads V.
    }
  }
  block.write_output();
}

template <class Element, const ForwardPolicy& kPolicy>
constexpr Kernel forward(const char* name) {
  using Config = cuda::MmaConfig<Element, ptx::MmaK8, kPolicy>;
  static_assert(sizeof(typename Config::Shared) <= kSharedLimit);
  return cuda::mma_kernel<Config, forward_kernel<Config>>(name);
}

}  // namespace tw::sm75
