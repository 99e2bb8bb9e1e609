// The sm_75 backward kernel. K and V stay put, and there is one buffer for the rows. The product
// for dQ does not read it, so the next rows wait in registers until then:
//
//   registers                                                          | Q(i+1), dO(i+1)
//   products    S = K Q(i), dP = V dO(i), dV += P dO(i), dK += dS Q(i) | dQ(i) += dS K
#pragma once

#include "cuda/common/mma_backward.cuh"
#include "cuda/sm75/in_flight.cuh"
#include "cuda/sm75/tiles.hpp"

namespace tw::sm75 {

template <class Config>
class RowsInFlight {
 public:
  using Block = cuda::MmaBackward<Config>;

  TW_DEVICE void request(const Block& block, cuda::Step step) {
    queries_.request(block.queries(step));
    d_out_.request(block.d_out(step));
    terms_ = ptx::load_global(block.terms(step).chunk(), Terms::takes_part());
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
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerProcessor)
    backward_kernel(const __grid_constant__ cuda::MmaBackwardArguments arguments) {
  auto& shared = ptx::shared_memory<typename Config::Shared>();
  cuda::MmaBackward<Config> block(arguments, shared);

  if (!block.job().rows.empty()) {
    cuda::Step step = block.job().first_step();
    InFlight<decltype(block.keys())> keys;
    InFlight<decltype(block.keys())> values;
    RowsInFlight<Config> rows;
    keys.request(block.keys());
    values.request(block.values());
    rows.request(block, step);
    keys.store(shared.k);
    values.store(shared.v);
    rows.store(shared);
    __syncthreads();  // The first tiles are whole.
    // A count of the steps would take a register too many.
    const auto exists = [&](cuda::Step later) TW_LAMBDA {
      return later.first_row + Config::kRowTile > block.job().rows.begin;
    };
    for (; exists(step); step = block.job().after(step)) {
      block.differentiate_keys(step, 0);
      const cuda::Step next = block.job().after(step);
      rows.request(block, exists(next) ? next : step);
      __syncthreads();  // dS is whole, no warp still reads the rows, and it is this block's turn.
      block.add_d_queries(step);
      rows.store(shared);
      __syncthreads();  // The next rows are whole, and no warp still reads dS.
      block.end_turn(step);
    }
  }
  block.write_gradients();
}

template <class Element, const BackwardTiles& kTiles>
constexpr Kernel backward(const char* name) {
  using Config = cuda::MmaBackwardConfig<Element, ptx::MmaK8, kTiles>;
  static_assert(kTiles.stages == 1 && sizeof(typename Config::Shared) <= kSharedLimit);
  return cuda::mma_backward_kernel<Config, backward_kernel<Config>>(name);
}

}  // namespace tw::sm75
