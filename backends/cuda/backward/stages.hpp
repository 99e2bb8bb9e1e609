// The launches around the main kernel of a backward pass, on every NVIDIA backend:
//
//   find_kept_keys  under a key mask: see key_mask/kept_keys.hpp
//   preprocess      computes each row's RowTerms (delta = dO.O), zeroes what must start at zero,
//                   and may list the main kernel's jobs: see key_tile_list.hpp
//   main kernel     owns keys, so dK and dV are its own; adds its contributions to dQ's accumulator
//   postprocess     converts that accumulator to dQ, and sums the partial dK and dV of split-Q
//   d_sinks, d_bias
#pragma once

#include "cuda/backward/workspace.hpp"

namespace tw::cuda {

template <DqReduction kReduction>
std::size_t backward_workspace_bytes(const Problem& problem, const Launch& launch) {
  return Workspace(problem, launch, kReduction, nullptr).bytes();
}

struct PostprocessBlocks {
  std::int64_t of_strips;    // They convert dQ.
  std::int64_t of_partials;  // These come after them, and sum the partial dK and dV.

  [[nodiscard]] std::int64_t all() const { return of_strips + of_partials; }
};

std::int64_t preprocess_blocks(const Problem& problem, const Launch& launch);
PostprocessBlocks postprocess_blocks(const Problem& problem, const Launch& launch,
                                     DqReduction reduction);
void launch_preprocess(const Backward& pass, std::int64_t blocks, void* stream);
void launch_postprocess(const Backward& pass, PostprocessBlocks blocks,
                        const LaunchContext& context);
void launch_sink_gradient(const Backward& pass, std::int64_t blocks, void* stream);
void launch_bias_gradient(const Backward& pass, const BiasTiling& tiling, void* stream);
void launch_bias_sum(const Backward& pass, const BiasTiling& tiling, void* stream);
void load_preprocess();
void load_postprocess(DqReduction reduction);
void load_sink_gradient();
void load_bias_gradient();
void load_bias_sum();

template <DqReduction kReduction>
inline constexpr Stage kPreprocess{
    .name = "backward_preprocess",
    .blocks = preprocess_blocks,
    .enqueue =
        [](const Problem& problem, const Launch& launch, const LaunchContext& context) {
          launch_preprocess({problem, launch, context, kReduction}, launch.blocks, context.stream);
        },
    .load = load_preprocess};

template <DqReduction kReduction>
inline constexpr Stage kPostprocess{
    .name = "backward_postprocess",
    .blocks =
        [](const Problem& problem, const Launch& launch) {
          return postprocess_blocks(problem, launch, kReduction).all();
        },
    .enqueue =
        [](const Problem& problem, const Launch& launch, const LaunchContext& context) {
          launch_postprocess({problem, launch, context, kReduction},
                             postprocess_blocks(problem, launch, kReduction), context);
        },
    .load = [] { load_postprocess(kReduction); }};

template <DqReduction kReduction>
inline constexpr Stage kSinkGradient{
    .name = "d_sinks",
    .blocks = [](const Problem& problem, const Launch&) -> std::int64_t {
      return problem.d.sinks ? problem.heads : 0;
    },
    .enqueue =
        [](const Problem& problem, const Launch& launch, const LaunchContext& context) {
          launch_sink_gradient({problem, launch, context, kReduction}, launch.blocks,
                               context.stream);
        },
    .load = load_sink_gradient};

template <DqReduction kReduction>
inline constexpr Stage kBiasGradient{
    .name = "d_bias",
    .blocks = [](const Problem& problem,
                 const Launch& launch) { return BiasTiling(problem, launch).blocks(); },
    .enqueue =
        [](const Problem& problem, const Launch& launch, const LaunchContext& context) {
          launch_bias_gradient({problem, launch, context, kReduction}, {problem, launch},
                               context.stream);
        },
    .load = load_bias_gradient};

template <DqReduction kReduction>
inline constexpr Stage kSumBiasGradient{
    .name = "d_bias_sum",
    .blocks = [](const Problem& problem,
                 const Launch& launch) { return BiasTiling(problem, launch).summing_blocks(); },
    .enqueue =
        [](const Problem& problem, const Launch& launch, const LaunchContext& context) {
          launch_bias_sum({problem, launch, context, kReduction}, {problem, launch},
                          context.stream);
        },
    .load = load_bias_sum};

// Kernel::stages, around the given main ones.
template <DqReduction kReduction, const Stage&... kMain>
inline constexpr const auto& kBackwardStages =
    kStagesOf<kFindKeptKeys, kPreprocess<kReduction>, kMain..., kPostprocess<kReduction>,
              kSinkGradient<kReduction>, kBiasGradient<kReduction>, kSumBiasGradient<kReduction>>;

}  // namespace tw::cuda
