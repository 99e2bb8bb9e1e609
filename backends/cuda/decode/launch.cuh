// The two launches of a decode kernel: its main loop, and the combine of split-KV.
#pragma once

#include "cuda/decode/block.cuh"
#include "cuda/decode/combine.cuh"
#include "cuda/runtime/launch.cuh"

namespace tw::cuda {

inline DecodeArguments decode_arguments(const Problem& problem, const Launch& launch,
                                        const LaunchContext& context) {
  DecodeArguments arguments{.problem = TypedProblem<float>(problem),
                            .page_size = Divisor(problem.paging.page_size)};
  if (launch.decodes()) {
    arguments.grid = {problem, launch, context.workspace};
  } else {
    arguments.scheduler = query_scheduler(problem, launch, kDecodeRows);
  }
  return arguments;
}

template <class Config, void (*kFunction)(DecodeArguments)>
inline constexpr Stage kDecodeLoop{
    .blocks =
        [](const Problem& problem, const Launch& launch) {
          return launch.decodes() ? DecodeGrid(problem, launch, nullptr).blocks : launch.blocks;
        },
    .enqueue =
        [](const Problem& problem, const Launch& launch, const LaunchContext& context) {
          launch_kernel(kFunction, decode_arguments(problem, launch, context),
                        {launch.blocks, kDecodeThreads, sizeof(typename Config::Shared)},
                        context.stream);
        },
    .load = [] { load_kernel(kFunction, sizeof(typename Config::Shared)); }};

// Many splits imply few tiles, so some SM lacks a decode block, and has registers for the wide
// form.
template <class Config>
auto choose_combine_kernel(int splits) {
  constexpr int kMostNarrowSplits = 16;
  if constexpr (Config::Chip::kOverlapsGrids) {
    if (splits <= kMostNarrowSplits) return combine_kernel<Config, false>;
  }
  return combine_kernel<Config, true>;
}

template <class Config>
inline constexpr Stage kCombine{
    .name = "split_kv_combine",
    .blocks = [](const Problem& problem, const Launch& launch) -> std::int64_t {
      if (launch.decode.splits.most() == 1) return 0;
      return DecodeGrid(problem, launch, nullptr).combine_blocks;
    },
    .enqueue =
        [](const Problem& problem, const Launch& launch, const LaunchContext& context) {
          launch_kernel(choose_combine_kernel<Config>(launch.decode.splits.usual()),
                        decode_arguments(problem, launch, context),
                        {.blocks = launch.blocks,
                         .threads = kDecodeThreads,
                         .overlaps = Config::Chip::kOverlapsGrids},
                        context.stream);
        },
    .load =
        [] {
          load_kernel(combine_kernel<Config, true>);
          load_kernel(combine_kernel<Config, !Config::Chip::kOverlapsGrids>);
        }};

template <class Config, void (*kFunction)(DecodeArguments)>
constexpr Kernel decode_entry(const char* name) {
  return {
      .name = name,
      .type = kDTypeOf<typename Config::Element>,
      .features = kDecode | kPagedCache | (Config::kFloat8 ? kFp8Cache | kPrefill : kSameTypeCache),
      .modifiers = kGeneral,
      .head_size = Config::kHeadSize,
      .value_size = Config::kValueSize,
      .query_tile = kDecodeRows,
      .key_tile = Config::kKeyTile,
      .shared_bytes = sizeof(typename Config::Shared),
      .blocks_per_sm = Config::kBlocksPerSm,
      .teraflops = 155,
      .least_rows = 16,
      .overheads = {.call = 5 + Config::kValueSize / 110.F, .tile = 4.4F, .splitting = 4.9F},
      .clears_unowned_rows = true,
      .stages = kStagesOf<kDecodeLoop<Config, kFunction>, kCombine<Config>>};
}

}  // namespace tw::cuda
