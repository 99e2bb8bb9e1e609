// The kernel that gathers the pieces of cut sequences.
#pragma once

#include "cuda/common/decode_jobs.cuh"
#include "cuda/common/spread_row.cuh"
#include "cuda/ptx/barrier.cuh"

namespace tw::cuda {

template <class Combine>
TW_DEVICE float across_warp(float x, Combine combine) {
  TW_UNROLL
  for (int bit = 1; bit < kWarpSize; bit *= 2) x = combine(x, __shfl_xor_sync(kWholeWarp, x, bit));
  return x;
}

// By one warp. Its time is all latency, so it asks for a whole run of pieces at once, and its lanes
// work out their weights side by side.
template <class Config>
TW_DEVICE void gather_row(const TypedProblem<float>& problem, const DecodeGrid& grid,
                          const Sequence& sequence, int batch, FoldedRow row, int pieces) {
  const float* output = grid.partials.output(batch, row, 0);
  using Row = SpreadRow<Config::kHeadSize>;
  constexpr int kAtOnce = kWarpSize / Row::kRuns;
  constexpr Share<float> kNothing{-kInfinity<float>, 0};
  Share<float> whole = kNothing;
  Row sum{};
#pragma unroll 1
  for (int first = 0; first < pieces; first += kAtOnce) {
    const int count = smaller(pieces - first, kAtOnce);
    const Share<float> own =
        lane_index() < count ? grid.partials.share(batch, row, first + lane_index()) : kNothing;
    Row outputs[kAtOnce];
    TW_UNROLL
    for (int i = 0; i < kAtOnce; ++i, output += grid.partials.stride())
      outputs[i] = Row::load(output, i < count ? problem.value_size : 0);
    __syncwarp();  // Or ptxas would save registers by sinking each load to its use.

    const float top = across_warp(ptx::Math::max(own.reference, whole.reference), ptx::Math::max);
    const float earlier = weight_of<ptx::Math>(whole, top, problem.scales.softmax);
    const float weight = weight_of<ptx::Math>(own, top, problem.scales.softmax);
    whole = {top,
             earlier * whole.sum +
                 across_warp(weight * own.sum, [](float a, float b) TW_LAMBDA { return a + b; })};
    Row next{};
    next.add(earlier, sum);
    TW_UNROLL
    for (int i = 0; i < kAtOnce; ++i) next.add(__shfl_sync(kWholeWarp, weight, i), outputs[i]);
    sum = next;
  }
  sum.template finish<typename Config::Element>(whole, problem, sequence, batch, row);
}

template <class Config>
__global__ void __launch_bounds__(kDecodeThreads, 3)
    gather_kernel(const __grid_constant__ DecodeArguments arguments) {
  const TypedProblem<float>& problem = arguments.problem;
  const DecodeGrid& grid = arguments.grid;
  const unsigned index =
      blockIdx.x * kDecodeWarps + uniform(static_cast<int>(threadIdx.x / kWarpSize));
  const unsigned heads = problem.heads;
  const unsigned gatherers = grid.gatherers;
  const auto batch = static_cast<int>(index / heads / gatherers);
  FoldedRow row{static_cast<int>(index / heads % gatherers), static_cast<int>(index % heads)};
  const Sequence sequence = batch < problem.batch ? Sequence::of(problem, batch) : Sequence{};
  const int pieces = grid.pieces.count(sequence.keys);
  const int tokens = pieces > 1 && sequence.queries <= grid.tokens ? sequence.queries : 0;
  // One warp has to wait in any case, since the stream takes this grid's end for the end of both.
  if (row.token >= tokens && index != 0) return;
  if constexpr (Config::Chip::kOverlapsGrids) ptx::wait_for_previous_grid();
#pragma unroll 1
  for (; row.token < tokens; row.token += grid.gatherers)
    gather_row<Config>(problem, grid, sequence, batch, row, pieces);
}

}  // namespace tw::cuda
