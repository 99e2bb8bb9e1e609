// The kernel that gathers the pieces of cut sequences. Its time is all latency.
//
// Where it can start under the decode kernel, it rehearses while it waits: it runs through a row
// with every load and store switched off, so that its code is in the cache when the pieces are
// ready. But beside two blocks of that kernel there are registers only for a narrow form, which
// holds a few pieces at a time. The wide form holds a run of 32. Both give the same bits.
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

template <class Config, bool kWide>
struct Gatherer {
  using Row = SpreadRow<Config::kHeadSize>;
  static constexpr int kHeld = (kWide ? kWarpSize : 4) / Row::kRuns;
  static constexpr int kBlocksPerProcessor = kWide ? 3 : 10;

  // By one warp, whose lanes work out a run's weights side by side. No pieces make a rehearsal.
  TW_DEVICE static void gather(const TypedProblem<float>& problem, const Partials<float>& partials,
                               const Sequence& sequence, int batch, FoldedRow row, int pieces) {
    constexpr Share<float> kNothing{-kInfinity<float>, 0};
    const float* output = partials.output(batch, row, 0);
    Row held[kHeld];
    const auto load = [&](int count) TW_LAMBDA {
      TW_UNROLL
      for (int i = 0; i < kHeld; ++i, output += partials.stride())
        held[i] = Row::load(output, i < count ? problem.value_size : 0);
      __syncwarp();  // Or ptxas would save registers by sinking each load to its use.
    };
    Share<float> whole = kNothing;
    Row sum{};
#pragma unroll 1
    for (int first = 0; first < larger(pieces, 1); first += kWarpSize) {
      const int count = smaller(pieces - first, kWarpSize);
      const Share<float> own =
          lane_index() < count ? partials.share(batch, row, first + lane_index()) : kNothing;
      load(count);
      for (int i = 0; i < count - kHeld; ++i)
        Row::prefetch(output + i * partials.stride(), problem.value_size);

      const float top = across_warp(ptx::Math::max(own.reference, whole.reference), ptx::Math::max);
      const float earlier = weight_of<ptx::Math>(whole, top, problem.scales.softmax);
      const float weight = weight_of<ptx::Math>(own, top, problem.scales.softmax);
      const float added =
          across_warp(weight * own.sum, [](float a, float b) TW_LAMBDA { return a + b; });
      whole = {top, earlier * whole.sum + added};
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
    sum.template finish<typename Config::Element>(whole, problem, sequence, batch, row, pieces > 0);
  }
};

template <class Config, bool kWide>
__global__ void __launch_bounds__(kDecodeThreads, Gatherer<Config, kWide>::kBlocksPerProcessor)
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
  if (row.token >= tokens) {
    // One warp has to wait in any case: the stream takes this grid's end for the end of both.
    if (Config::Chip::kOverlapsGrids && index == 0) ptx::wait_for_previous_grid();
    return;
  }
#pragma unroll 1
  for (bool ready = !Config::Chip::kOverlapsGrids; row.token < tokens; ready = true) {
    if (Config::Chip::kOverlapsGrids && ready) ptx::wait_for_previous_grid();
    Gatherer<Config, kWide>::gather(problem, grid.partials, sequence, batch, row,
                                    ready ? pieces : 0);
    if (ready) row.token += grid.gatherers;
  }
}

}  // namespace tw::cuda
