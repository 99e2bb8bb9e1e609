// The launch of a decode kernel, and of the one that gathers after it.
#pragma once

#include "cuda/common/decode_block.cuh"
#include "cuda/common/decode_gather.cuh"
#include "cuda/common/launch.cuh"

namespace tw::cuda {

// Many pieces mean few rows, and their wide blocks find room where a decode block is missing.
template <class Config>
auto choose_gather_kernel(int pieces) {
  constexpr int kMostNarrowPieces = 16;
  if constexpr (Config::Chip::kOverlapsGrids) {
    if (pieces <= kMostNarrowPieces) return gather_kernel<Config, false>;
  }
  return gather_kernel<Config, true>;
}

template <class Config, void (*kFunction)(DecodeArguments)>
void launch_decode(const Problem& problem, const Plan& plan, const Launch& launch) {
  constexpr int kSharedBytes = sizeof(typename Config::Shared);
  DecodeArguments arguments{.problem = TypedProblem<float>(problem),
                            .page_size = Divisor(problem.paging.page_size)};
  if (plan.decoder == nullptr) {
    arguments.schedule = {problem, kDecodeRows,
                          launch.device.processors * Config::kBlocksPerProcessor};
    return launch_kernel(kFunction, arguments, {plan.blocks, kDecodeThreads, kSharedBytes},
                         launch.stream);
  }
  const DecodeGrid& grid =
      arguments.grid = {problem, *plan.decoder, launch.device, launch.workspace};
  launch_kernel(kFunction, arguments, {grid.blocks, kDecodeThreads, kSharedBytes}, launch.stream);
  if (grid.pieces.most() == 1) return;
  const std::int64_t warps = std::int64_t{problem.batch} * problem.heads * grid.gatherers;
  launch_kernel(choose_gather_kernel<Config>(grid.pieces.usual()), arguments,
                {ceil_div<std::int64_t>(warps, kDecodeWarps), kDecodeThreads, 0,
                 Config::Chip::kOverlapsGrids},
                launch.stream);
}

template <class Config, void (*kFunction)(DecodeArguments)>
constexpr Kernel decode_entry(const char* name) {
  constexpr int kSharedBytes = sizeof(typename Config::Shared);
  return {.name = name,
          .type = kDTypeOf<typename Config::Element>,
          .modified = true,
          .paged = true,
          .fp8_cache = Config::kFloat8,
          .decodes = true,
          .clears_unowned = true,
          .head_size = Config::kHeadSize,
          .value_size = Config::kHeadSize,
          .query_tile = kDecodeRows,
          .key_tile = Config::kKeyTile,
          .shared_bytes = kSharedBytes,
          .blocks_per_processor = Config::kBlocksPerProcessor,
          .teraflops = 1,
          .load =
              [] {
                load_kernel(kFunction, kSharedBytes);
                load_kernel(gather_kernel<Config, true>);
                load_kernel(gather_kernel<Config, !Config::Chip::kOverlapsGrids>);
              },
          .launch = launch_decode<Config, kFunction>};
}

}  // namespace tw::cuda
