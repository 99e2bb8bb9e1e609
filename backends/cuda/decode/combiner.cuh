// Joins the KV splits of one row, and writes its out and lse.
#pragma once

#include "cuda/decode/output_row.cuh"

namespace tw::cuda {

// A lane has kLoads loads of 16 bytes in flight. Their number changes no bit.
template <class Element, int kValueSize, int kLoads, int kLanes = kWarpSize>
struct Combiner {
  using Row = OutputRow<kValueSize, kLanes>;
  static constexpr int kHeld = smaller(kLoads / Row::kRuns, kLanes);

  // By kLanes lanes, which compute the weights of as many splits at once. The rows of a warp have
  // the same number of splits. With 0 splits and no `writes`, it is a dry run. It takes
  // kValueSize columns, from `first_column` on.
  TW_DEVICE static void combine(const TypedProblem<float>& problem, SplitKvRow<float> partials,
                                const Sequence& sequence, int batch, GqaRow row, int splits,
                                bool writes, int first_column = 0) {
    constexpr PartialState<float> kNothing{-kInfinity<float>, 0};
    const float* output = partials.output(0) + first_column;
    const int columns = problem.value_size - first_column;
    Row held[kHeld];
    const auto load = [&](int count) TW_LAMBDA {
      TW_UNROLL
      for (int i = 0; i < kHeld; ++i, output += partials.stride)
        held[i] = Row::load(output, i < count ? columns : 0);
      __syncwarp();  // Or ptxas would save registers by sinking each load to its use.
    };
    PartialState<float> combined = kNothing;
    Row sum{};
#pragma unroll 1
    for (int first = 0; first < larger(splits, 1); first += kLanes) {
      const int count = smaller(splits - first, kLanes);
      const PartialState<float> own =
          Row::lane() < count ? partials.state(first + Row::lane()) : kNothing;
      load(count);
      for (int i = 0; i < count - kHeld; ++i) Row::prefetch(output + i * partials.stride, columns);

      const float top =
          across_lanes<kLanes>(ptx::Math::max(own.row_max, combined.row_max), ptx::Math::max);
      const float earlier = weight_of<ptx::Math>(combined, top, problem.scales.softmax);
      const float weight = weight_of<ptx::Math>(own, top, problem.scales.softmax);
      const float added = across_lanes<kLanes>(weight * own.row_sum,
                                               [](float a, float b) TW_LAMBDA { return a + b; });
      combined = {top, earlier * combined.row_sum + added};
      Row next{};
      next.add(earlier, sum);
#pragma unroll 1
      for (int done = 0;; load(count - done)) {
        TW_UNROLL
        for (int i = 0; i < kHeld; ++i)
          next.add(__shfl_sync(kWholeWarp, weight, done++, kLanes), held[i]);
        if (kHeld == kLanes || done >= count) break;
      }
      sum = next;
    }
    sum.template finish<Element>(combined, problem, sequence, batch, row, writes, first_column);
  }
};

}  // namespace tw::cuda
