// The decode kernel of sm_80 and sm_90. Its products are a small part of its time, so all that
// matters is that requests never stop: cp.async fills every stage but the one being read, and while
// a block starts or ends, the others on its multiprocessor go on.
#pragma once

#include "cuda/common/decode_launch.cuh"
#include "cuda/ptx/copy.cuh"

namespace tw::cuda {

template <class Config>
__global__ void __launch_bounds__(kDecodeThreads, Config::kBlocksPerProcessor)
    decode_kernel(const __grid_constant__ DecodeArguments arguments) {
  constexpr int kStages = Config::kStages;
  if constexpr (Config::Chip::kOverlapsGrids) ptx::start_next_grid();
  auto& shared = ptx::shared_memory<typename Config::Shared>();
  DecodeBlock<Config> block(arguments, shared);
  if (!block.has_work()) return;

  if (const int tiles = block.key_tiles(); tiles > 0) {
    auto source = block.source();
    const auto request = [&](int tile) TW_LAMBDA {
      if (tile < tiles) {
        source.take(shared.stages[tile % kStages],
                    [](std::uint32_t to, const void* chunk, int bytes)
                        TW_LAMBDA { ptx::stream_async(to, chunk, bytes); });
      }
      ptx::commit_copies();
    };
    TW_UNROLL
    for (int tile = 0; tile < kStages - 1; ++tile) request(tile);
    block.load_queries();
    for (int tile = 0; tile < tiles; ++tile) {
      ptx::wait_for_copies<kStages - 2>();
      __syncthreads();  // This stage is whole, and no warp still reads the one before.
      request(tile + kStages - 1);
      block.absorb(shared.stages[tile % kStages], tile);
    }
    __syncthreads();
  }
  block.finish();
}

template <class Element, class Chip, const DecodeTiles& kTiles>
constexpr Kernel async_decode(const char* name) {
  using Config = DecodeConfig<Element, Chip, kTiles>;
  return decode_entry<Config, decode_kernel<Config>>(name);
}

}  // namespace tw::cuda
