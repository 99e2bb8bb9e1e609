// The backward pass of sequences with a few dozen keys, which is over before the other kernels'
// pipelines fill. A small mma.sync block has all the keys of one KV head. So it computes its rows'
// terms and writes their dQ itself, and the whole pass is one launch with no workspace. Nothing is
// double-buffered, since an SM holds several such blocks.
#pragma once

#include "cuda/backward/strip_terms.cuh"
#include "cuda/mma/async_copies.cuh"
#include "cuda/mma/backward.cuh"

namespace tw::sm90 {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSm)
    tiny_backward_kernel(const __grid_constant__ cuda::MmaBackwardArguments arguments) {
  using Element = typename Config::Element;
  static_assert(Config::kQueryTile / cuda::kStripRows == Config::kThreads / cuda::kWarpSize);
  auto& shared = ptx::shared_memory<typename Config::Shared>();
  cuda::MmaBackward<Config> block(arguments, shared);
  const auto& job = block.job();
  const int strip_row = static_cast<int>(threadIdx.x / cuda::kWarpSize) * cuda::kStripRows;

  cuda::start_copy(shared.k, block.keys());
  cuda::start_copy(shared.v, block.values());
  // Rows that see no key are visited too, for their zeros in dQ.
  const auto walk = [&]() TW_LAMBDA {
    return GroupWalk<Config::kQueryTile>{job.walk.heads, {0, arguments.pass.problem.queries}};
  };
  for (HeadTile at = walk().first(); walk().contains(at); at = walk().after(at)) {
    cuda::start_copy(shared.q[0], block.queries(at));
    cuda::start_copy(shared.d_out[0], block.d_out(at));
    const cuda::Strip strip{
        .batch = job.batch, .head = at.head, .first_row = at.first_row + strip_row};
    const auto terms = cuda::strip_terms<Element, Element>(arguments.pass, strip, job.sequence);
    if (cuda::gets_terms())
      shared.terms[0].from(strip_row + cuda::row_in_strip()).store(terms, Config::kModified);
    cuda::finish_copies<0>();  // Q, dO and their terms are there, and no warp still reads dS.
    block.five_gemms(at, 0);
  }
  block.write_gradients();
}

template <class Element, const cuda::MmaBackwardPolicy& kPolicy>
constexpr Kernel backward(const char* name) {
  using Config = cuda::MmaBackwardConfig<Element, ptx::MmaK16, kPolicy>;
  static_assert(kPolicy.has_all_keys && kPolicy.warps_per_key == 1);
  Kernel kernel = cuda::describe_mma_backward<Config>(name);
  kernel.features |= kOnlyOneKeyTile;
  kernel.overheads = {.call = 5.2F + kPolicy.head_size / 128.F,
                      .tile = (1.8F + kPolicy.head_size / 128.F) * (kPolicy.modified ? 1.4F : 1)};
  kernel.stages = kStagesOf<cuda::kMmaBackward<Config, tiny_backward_kernel<Config>>>;
  return kernel;
}

}  // namespace tw::sm90
