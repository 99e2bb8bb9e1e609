// Flash-Decoding for sm_75. It has one stage, and fills it through registers. Two blocks share an
// SM, so the loads of one are in flight during the GEMMs of the other.
#pragma once

#include "cuda/decode/launch.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/sm75/policies.hpp"

namespace tw::sm75 {

struct DecodeChip {
  using Mma = ptx::MmaK8;
  static constexpr bool kConvertsFloat8 = false;
  static constexpr bool kOverlapsGrids = false;
};

// Gives each thread a run of loads before it waits for the first.
template <int kRun, class Source, class Buffers>
TW_DEVICE void fill(Buffers& stage, Source& source) {
  uint4 chunks[kRun];
  std::uint32_t destinations[kRun];
  int count = 0;
  source.take(stage, [&](std::uint32_t destination, const void* chunk, bool exists) TW_LAMBDA {
    chunks[count] = ptx::load_global(chunk, exists);
    destinations[count] = destination;
    count = (count + 1) % kRun;
    if (count != 0) return;
    TW_UNROLL
    for (int i = 0; i < kRun; ++i) ptx::store_shared(destinations[i], chunks[i]);
  });
}

template <class Config>
__global__ void __launch_bounds__(cuda::kDecodeThreads, Config::kBlocksPerSm)
    decode_kernel(const __grid_constant__ cuda::DecodeArguments arguments) {
  cuda::decode_block<Config>(arguments, [](auto& block, auto& shared, int tiles) TW_LAMBDA {
    auto source = block.source();
    block.load_queries();
    for (int tile = 0; tile < tiles; ++tile) {
      fill<(Config::kHeadSize > 128 ? 4 : 16)>(shared.stages[0], source);
      __syncthreads();  // The stage has landed.
      block.attend(shared.stages[0], tile);
      __syncthreads();  // No warp still reads it.
    }
  });
}

template <class Element, const cuda::DecodePolicy& kPolicy>
constexpr Kernel decode(const char* name) {
  using Config = cuda::DecodeConfig<Element, DecodeChip, kPolicy>;
  static_assert(sizeof(typename Config::Shared) <= kSharedLimit);
  return cuda::decode_entry<Config, decode_kernel<Config>>(name);
}

}  // namespace tw::sm75
