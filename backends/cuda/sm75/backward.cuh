// FlashAttention-2's backward pass with register double buffering, for sm_75. K and V stay in
// shared memory, beside one buffer for Q and dO. The GEMM for dQ does not read that buffer, so the
// next Q and dO wait in registers until then:
//
//   registers                                                          | Q(i+1), dO(i+1)
//   GEMMs       S = K Q(i), dP = V dO(i), dV += P dO(i), dK += dS Q(i) | dQ(i) += dS K
#pragma once

#include "cuda/mma/backward.cuh"
#include "cuda/sm75/in_flight.cuh"
#include "cuda/sm75/policies.hpp"

namespace tw::sm75 {

template <class Config>
class RowsInFlight {
 public:
  using Block = cuda::MmaBackward<Config>;

  TW_DEVICE void request(const Block& block, HeadTile at) {
    queries_.request(block.queries(at));
    d_out_.request(block.d_out(at));
    terms_ = ptx::load_global(block.terms(at).chunk(), Terms::takes_part());
  }

  TW_DEVICE void store(typename Config::Shared& shared) const {
    queries_.store(shared.q[0]);
    d_out_.store(shared.d_out[0]);
    if (Terms::takes_part()) ptx::store_shared(Terms::destination(shared.terms[0]), terms_);
  }

 private:
  using Terms = cuda::TermSource<typename Config::Shared::Terms>;

  InFlight<typename Block::RowSource> queries_;
  InFlight<typename Block::RowSource> d_out_;
  uint4 terms_;
};

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSm)
    backward_kernel(const __grid_constant__ cuda::MmaBackwardArguments arguments) {
  auto& shared = ptx::shared_memory<typename Config::Shared>();
  cuda::MmaBackward<Config> block(arguments, shared);

  if (block.job().walk.count() > 0) {
    HeadTile at = block.job().walk.first();
    InFlight<decltype(block.keys())> keys;
    InFlight<decltype(block.keys())> values;
    RowsInFlight<Config> rows;
    keys.request(block.keys());
    values.request(block.values());
    rows.request(block, at);
    keys.store(shared.k);
    values.store(shared.v);
    rows.store(shared);
    __syncthreads();                      // The first tiles have landed.
    const auto& walk = block.job().walk;  // A count of the tiles would take a register too many.
    for (; walk.contains(at); at = walk.after(at)) {
      block.dkdv_gemms(at, 0);
      const HeadTile next = walk.after(at);
      rows.request(block, walk.contains(next) ? next : at);
      __syncthreads();  // dS is stored, no warp still reads Q or dO, and the semaphore is held.
      block.dq_gemm(at);
      rows.store(shared);
      __syncthreads();  // The next Q and dO have landed, and no warp still reads dS.
      block.release_semaphore(at);
    }
  }
  block.write_gradients();
}

template <class Element, const BackwardPolicy& kPolicy>
constexpr Kernel backward(const char* name) {
  using Config = cuda::MmaBackwardConfig<Element, ptx::MmaK8, kPolicy>;
  static_assert(kPolicy.stages == 1 && sizeof(typename Config::Shared) <= kSharedLimit);
  return cuda::mma_backward_kernel<Config, backward_kernel<Config>>(name);
}

}  // namespace tw::sm75
