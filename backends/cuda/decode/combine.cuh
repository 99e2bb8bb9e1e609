// The combine kernel of split-KV. Its time is all latency.
//
// Where it can start under the decode kernel (programmatic dependent launch), it makes a dry run
// while it waits: it goes through a row with every load and store predicated off, so that its code
// is in the instruction cache when the splits are ready. Beside two decode blocks there are only
// registers for a narrow form, which holds a few splits at a time. The wide form holds 32. Both
// give the same bits.
#pragma once

#include "cuda/decode/combiner.cuh"
#include "cuda/decode/jobs.cuh"
#include "cuda/ptx/barrier.cuh"

namespace tw::cuda {

template <class Config, bool kWide>
__global__ void __launch_bounds__(kDecodeThreads, kWide ? 3 : 10)
    combine_kernel(const __grid_constant__ DecodeArguments arguments) {
  const TypedProblem<float>& problem = arguments.problem;
  const DecodeGrid& grid = arguments.grid;
  const unsigned index =
      blockIdx.x * kDecodeWarps + uniform(static_cast<int>(threadIdx.x / kWarpSize));
  const unsigned heads = problem.heads;
  const unsigned warps = grid.combine_warps;
  const auto batch = static_cast<int>(index / heads / warps);
  GqaRow row{static_cast<int>(index / heads % warps), static_cast<int>(index % heads)};
  const Sequence sequence = batch < problem.batch ? Sequence::of(problem, batch) : Sequence{};
  const int splits = grid.splits.count(sequence.keys);
  const int tokens = splits > 1 && sequence.queries <= grid.tokens ? sequence.queries : 0;
  if (row.token >= tokens) {
    // One warp has to wait in any case: the stream takes this grid's end for the end of both.
    if (Config::Chip::kOverlapsGrids && index == 0) ptx::wait_for_previous_grid();
    return;
  }
#pragma unroll 1
  for (bool ready = !Config::Chip::kOverlapsGrids; row.token < tokens; ready = true) {
    if (Config::Chip::kOverlapsGrids && ready) ptx::wait_for_previous_grid();
    Combiner<typename Config::Element, Config::kValueSize, kWide ? kWarpSize : 4>::combine(
        problem, grid.partials.of(batch, row), sequence, batch, row, ready ? splits : 0, ready);
    if (ready) row.token += grid.combine_warps;
  }
}

}  // namespace tw::cuda
