// The combine kernel of split-KV. Its time is all latency.
//
// Where it can start under the decode kernel (programmatic dependent launch), it makes a dry run
// while it waits: it goes through a row with every load and store predicated off, so that its code
// is in the instruction cache when the splits are ready. Beside two decode blocks there are only
// registers for a narrow form, which holds a few splits at a time. The wide form holds 32. Both
// give the same bits.
#pragma once

#include "cuda/decode/jobs.cuh"
#include "cuda/decode/output_row.cuh"
#include "cuda/ptx/barrier.cuh"

namespace tw::cuda {

template <class Reduce>
TW_DEVICE float across_warp(float x, Reduce reduce) {
  TW_UNROLL
  for (int bit = 1; bit < kWarpSize; bit *= 2) x = reduce(x, __shfl_xor_sync(kWholeWarp, x, bit));
  return x;
}

template <class Config, bool kWide>
struct Combiner {
  using Row = OutputRow<Config::kHeadSize>;
  static constexpr int kHeld = (kWide ? kWarpSize : 4) / Row::kRuns;
  static constexpr int kBlocksPerSm = kWide ? 3 : 10;

  // By one warp, whose lanes compute the weights of 32 splits at once. 0 splits is a dry run.
  TW_DEVICE static void combine(const TypedProblem<float>& problem,
                                const SplitKvWorkspace<float>& partials, const Sequence& sequence,
                                int batch, GqaRow row, int splits) {
    constexpr PartialState<float> kNothing{-kInfinity<float>, 0};
    const float* output = partials.output(batch, row, 0);
    Row held[kHeld];
    const auto load = [&](int count) TW_LAMBDA {
      TW_UNROLL
      for (int i = 0; i < kHeld; ++i, output += partials.stride())
        held[i] = Row::load(output, i < count ? problem.value_size : 0);
      __syncwarp();  // Or ptxas would save registers by sinking each load to its use.
    };
    PartialState<float> combined = kNothing;
    Row sum{};
#pragma unroll 1
    for (int first = 0; first < larger(splits, 1); first += kWarpSize) {
      const int count = smaller(splits - first, kWarpSize);
      const PartialState<float> own =
          lane_index() < count ? partials.state(batch, row, first + lane_index()) : kNothing;
      load(count);
      for (int i = 0; i < count - kHeld; ++i)
        Row::prefetch(output + i * partials.stride(), problem.value_size);

      const float top = across_warp(ptx::Math::max(own.row_max, combined.row_max), ptx::Math::max);
      const float earlier = weight_of<ptx::Math>(combined, top, problem.scales.softmax);
      const float weight = weight_of<ptx::Math>(own, top, problem.scales.softmax);
      const float added =
          across_warp(weight * own.row_sum, [](float a, float b) TW_LAMBDA { return a + b; });
      combined = {top, earlier * combined.row_sum + added};
      Row next{};
      next.add(earlier, sum);
#pragma unroll 1
      for (int done = 0;; load(count - done)) {
        TW_UNROLL
        for (int i = 0; i < kHeld; ++i) next.add(__shfl_sync(kWholeWarp, weight, done++), held[i]);
        if (kHeld == kWarpSize || done >= count) break;
      }
      sum = next;
    }
    sum.template finish<typename Config::Element>(combined, problem, sequence, batch, row,
                                                  splits > 0);
  }
};

template <class Config, bool kWide>
__global__ void __launch_bounds__(kDecodeThreads, Combiner<Config, kWide>::kBlocksPerSm)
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
    Combiner<Config, kWide>::combine(problem, grid.partials, sequence, batch, row,
                                     ready ? splits : 0);
    if (ready) row.token += grid.combine_warps;
  }
}

}  // namespace tw::cuda
