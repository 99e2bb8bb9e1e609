// One row of the output, spread over a warp or a part of one, in runs of four columns.
#pragma once

#include "core/split_kv.hpp"
#include "cuda/ptx/copy.cuh"
#include "cuda/tile/accumulator.cuh"

namespace tw::cuda {

template <int kValueSize, int kLanes = kWarpSize>
struct OutputRow {
  static constexpr int kRuns = ceil_div(kValueSize, 4 * kLanes);

  float4 runs[kRuns];

  TW_DEVICE static int lane() { return lane_index() & (kLanes - 1); }

  // Zeros from `columns` on.
  TW_DEVICE static OutputRow load(const float* row, int columns) {
    OutputRow result;
    result.for_each_run(kRuns * 4 * kLanes, [&](float4& four, int column) TW_LAMBDA {
      four = bit_cast<float4>(ptx::load_global(row + column, column < columns));
    });
    return result;
  }

  TW_DEVICE static void prefetch(const float* row, int columns) {
    OutputRow{}.for_each_run(
        columns, [&](float4, int column) TW_LAMBDA { ptx::prefetch_to_l1(row + column); });
  }

  // Calls visit(run, column) for the lane's columns that exist.
  template <class Visit>
  TW_DEVICE void for_each_run(int columns, Visit visit) {
    TW_UNROLL
    for (int i = 0; i < kRuns; ++i) {
      const int column = 4 * (i * kLanes + lane());
      if (column < columns) visit(runs[i], column);
    }
  }

  TW_DEVICE void add(float weight, const OutputRow& other) {
    TW_UNROLL
    for (int i = 0; i < kRuns; ++i) {
      const auto [x, y, z, w] = other.runs[i];
      runs[i] = {runs[i].x + weight * x, runs[i].y + weight * y, runs[i].z + weight * z,
                 runs[i].w + weight * w};
    }
  }

  // Normalises the row, whose splits are all in `combined`. With `writes`, stores out and lse.
  // It may be a slice of a wider row, and then the first slice stores the lse.
  template <class Element>
  TW_DEVICE void finish(PartialState<float> combined, const TypedProblem<float>& problem,
                        const Sequence& sequence, int batch, GqaRow row, bool writes = true,
                        int first_column = 0) const {
    const auto scales = finish_combined<ptx::Math>(combined, problem, sequence, batch, row,
                                                   writes && lane() == 0 && first_column == 0);
    OutputRow result{};
    if (!scales.empty[0]) result.add(scales.factor[0], *this);
    const int token = sequence.query_rows.begin + row.token;
    const int columns = writes ? problem.value_size - first_column : 0;
    result.for_each_run(columns, [&](float4 four, int column) TW_LAMBDA {
      column += first_column;
      if (problem.out_type == DType::kFloat32) {
        *reinterpret_cast<float4*>(problem.out.at<float>(batch, row.head, token) + column) = four;
      } else {
        *reinterpret_cast<uint2*>(problem.out.at<Element>(batch, row.head, token) + column) = {
            ptx::pack<Element>(four.x, four.y), ptx::pack<Element>(four.z, four.w)};
      }
    });
  }
};

}  // namespace tw::cuda
