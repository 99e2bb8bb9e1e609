// Flash-Decoding with a multistage cp.async pipeline: the decode kernel of sm_80 and sm_90. It is
// memory-bound, so all that matters is that loads never stop. Every stage but the one being read is
// in flight, and while a block starts or ends, the others on its SM go on.
#pragma once

#include "cuda/decode/launch.cuh"
#include "cuda/ptx/copy.cuh"

namespace tw::cuda {

template <class Config>
TW_DEVICE void stream_keys(DecodeBlock<Config>& block, typename Config::Shared& shared, int tiles) {
  constexpr int kStages = Config::kStages;
  auto source = block.source();
  const auto request = [&](int tile) TW_LAMBDA {
    if (tile < tiles) {
      source.take(shared.stages[tile % kStages],
                  [](std::uint32_t to, const void* chunk, auto part)
                      TW_LAMBDA { ptx::copy_async(to, chunk, part); });
    }
    ptx::commit_copies();
  };
  // Over fp8 the queries must be converted before use, so they are loaded ahead of the keys.
  if constexpr (Config::kFloat8) block.load_queries();
#pragma unroll 1
  for (int tile = 0; tile < kStages - 1; ++tile) request(tile);
  if constexpr (Config::kFloat8) {
    block.adapt_queries();
  } else {
    block.load_queries();
  }
  for (int tile = 0; tile < tiles; ++tile) {
    ptx::wait_for_copies<kStages - 2>();
    __syncthreads();  // This stage has landed, and no warp still reads the one before.
    request(tile + kStages - 1);
    block.attend(shared.stages[tile % kStages], tile);
  }
  __syncthreads();
}

template <class Config>
__global__ void __launch_bounds__(kDecodeThreads, Config::kBlocksPerSm)
    decode_kernel(const __grid_constant__ DecodeArguments arguments) {
  if constexpr (Config::Chip::kOverlapsGrids) ptx::start_next_grid();
  decode_block<Config>(arguments, stream_keys<Config>);
}

template <class Element, class Chip, const DecodePolicy& kPolicy>
constexpr Kernel async_decode(const char* name) {
  using Config = DecodeConfig<Element, Chip, kPolicy>;
  return decode_entry<Config, decode_kernel<Config>>(name);
}

}  // namespace tw::cuda
