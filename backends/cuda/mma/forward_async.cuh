// FlashAttention-2's forward pass with cp.async: the kernel of sm_80, and of sm_90 for the shortest
// sequences. K and V have one buffer each, and one is filled while the tensor cores read the other:
//
//   copies   V(j)       | K(j-1)
//   GEMMs    S = Q K(j) | softmax, O += P V(j)
//
// That leaves shared memory for a second block on the SM, whose GEMMs run under this one's softmax.
#pragma once

#include "cuda/mma/async_copies.cuh"
#include "cuda/mma/forward.cuh"

namespace tw::cuda {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSm)
    forward_kernel(const __grid_constant__ MmaArguments arguments) {
  auto& shared = ptx::shared_memory<typename Config::Shared>();
  MmaForward<Config> block(arguments, shared);
  if (block.is_idle()) return;

  if (block.has_keys()) {
    auto queries = block.queries();
    auto keys = block.keys();
    auto values = block.values();
    start_copy(shared.q, queries);
    start_copy(shared.k, keys);
    start_copy(shared.v, values);
    finish_copies<1>();  // Q and K have landed.
    block.take_queries();
    for (;; block.advance()) {
      block.qk_gemm();
      finish_copies<0>();  // V has landed, and no warp still reads K.
      if (!block.is_last_tile()) start_copy(shared.k, block.next(keys));

      block.softmax_step();
      block.pv_gemm();
      if (block.is_last_tile()) break;
      finish_copies<0>();  // K has landed, and no warp still reads V.
      start_copy(shared.v, block.next(values));
    }
  }
  block.write_output();
}

template <class Element, const MmaForwardPolicy& kPolicy>
constexpr Kernel async_forward(const char* name) {
  using Config = MmaConfig<Element, ptx::MmaK16, kPolicy>;
  return mma_kernel<Config, forward_kernel<Config>>(name);
}

}  // namespace tw::cuda
