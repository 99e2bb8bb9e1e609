// The launches around the main kernel of a backward pass, on every NVIDIA backend:
//
//   preprocess      computes each row's RowTerms (delta = dO.O), and zeroes what must start at zero
//   main kernel     owns keys, so dK and dV are its own; adds its contributions to dQ's accumulator
//   postprocess     scales that accumulator, and converts it to dQ
//   d_sinks, d_bias
#pragma once

#include "cuda/backward/workspace.hpp"

namespace tw::cuda {

inline std::size_t backward_workspace_bytes(const Problem& problem, const Launch& launch) {
  return Workspace(problem, *launch.kernel, nullptr).bytes();
}

std::int64_t blocks_for_strips(const Problem& problem, const Launch& launch);
void launch_preprocess(const Backward& pass, std::int64_t blocks, void* stream);
void launch_postprocess(const Backward& pass, std::int64_t blocks, void* stream);
void load_preprocess();
void load_postprocess();

template <DqReduction kReduction>
inline constexpr Stage kPreprocess{
    .name = "backward_preprocess",
    .blocks =
        [](const Problem& problem, const Launch& launch) {
          // With no rows, there are still the counters to zero.
          return larger<std::int64_t>(blocks_for_strips(problem, launch), 1);
        },
    .enqueue =
        [](const Problem& problem, const Launch& launch, const LaunchContext& context) {
          launch_preprocess({problem, launch, context, kReduction}, launch.blocks, context.stream);
        },
    .load = load_preprocess};

template <DqReduction kReduction>
inline constexpr Stage kPostprocess{
    .name = "backward_postprocess",
    .blocks = blocks_for_strips,
    .enqueue =
        [](const Problem& problem, const Launch& launch, const LaunchContext& context) {
          launch_postprocess({problem, launch, context, kReduction}, launch.blocks, context.stream);
        },
    .load = load_postprocess};

extern const Stage kSinkGradient;
extern const Stage kBiasGradient;

}  // namespace tw::cuda
