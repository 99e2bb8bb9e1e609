// The sm_80 backward kernel. K and V stay put, while cp.async brings the rows a step ahead:
//
//   copies     Q(i+1), dO(i+1)
//   products   S = K Q(i), dP = V dO(i), dV += P dO(i), dK += dS Q(i) | dQ(i) += dS K
#pragma once

#include "cuda/common/async_copies.cuh"
#include "cuda/common/mma_backward.cuh"
#include "cuda/sm80/tiles.hpp"

namespace tw::sm80 {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerProcessor)
    backward_kernel(const __grid_constant__ cuda::MmaBackwardArguments arguments) {
  auto& shared = ptx::shared_memory<typename Config::Shared>();
  cuda::MmaBackward<Config> block(arguments, shared);
  const auto start_rows = [&](cuda::Step step, int stage) TW_LAMBDA {
    if (const auto terms = block.terms(step); terms.takes_part())
      ptx::copy_async(terms.destination(shared.terms[stage]), terms.chunk(), true);
    cuda::start_copy(shared.q[stage], block.queries(step));
    cuda::start_copy(shared.d_out[stage], block.d_out(step));
  };

  if (int steps = block.job().steps(); steps > 0) {
    cuda::Step step = block.job().first_step();
    cuda::start_copy(shared.k, block.keys());
    cuda::start_copy(shared.v, block.values());
    start_rows(step, steps % 2);
    cuda::finish_copies<0>();  // The first tiles are whole.
    for (; steps > 0; --steps, step = block.job().after(step)) {
      if (steps > 1) start_rows(block.job().after(step), (steps - 1) % 2);
      block.differentiate_keys(step, steps % 2);
      __syncthreads();  // dS is whole, and it is this block's turn.
      block.add_d_queries(step);
      cuda::finish_copies<0>();  // The next rows are whole, and no warp still reads dS.
      block.end_turn(step);
    }
  }
  block.write_gradients();
}

template <class Element, const BackwardTiles& kTiles>
constexpr Kernel backward(const char* name) {
  using Config = cuda::MmaBackwardConfig<Element, ptx::MmaK16, kTiles>;
  static_assert(kTiles.stages == 2 && sizeof(typename Config::Shared) <= kSharedLimit);
  return cuda::mma_backward_kernel<Config, backward_kernel<Config>>(name);
}

}  // namespace tw::sm80
