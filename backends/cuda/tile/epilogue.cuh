// Writes an accumulator straight from registers to global memory, in whole 32-byte sectors.
#pragma once

#include "core/scores.hpp"
#include "cuda/ptx/copy.cuh"
#include "cuda/tile/accumulator.cuh"

namespace tw::cuda {

// A 4x4 transpose within each quad: lane t gives its word of four chunks, and gets all of chunk t.
TW_DEVICE uint4 transpose_in_quad(std::uint32_t (&words)[4]) {
  TW_UNROLL
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = (lane_index() & bit) != 0;
    TW_UNROLL
    for (int i = 0; i < 4; ++i) {
      if ((i & bit) != 0) continue;
      const std::uint32_t got = __shfl_xor_sync(kWholeWarp, upper ? words[i] : words[i + bit], bit);
      words[i] = upper ? got : words[i];
      words[i + bit] = upper ? words[i + bit] : got;
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

// The part of a tensor that an accumulator may write: some rows of one head, up to some column.
struct Destination {
  const View& view;
  int batch;
  int head;
  Interval rows;
  Interval columns;

  // `row` counts from the first of `rows`.
  template <class T>
  [[nodiscard]] TW_DEVICE T* at(int row) const {
    return view.at<T>(batch, head, rows.begin + row) + columns.begin;
  }
  [[nodiscard]] TW_DEVICE int width(int row) const {
    return row < rows.size() ? columns.end - columns.begin : 0;
  }
};

// `first_row` is the first row that this lane holds.
template <class Element, class Output>
TW_DEVICE void store_narrow_rows(Output& output, const Destination& to, int first_row) {
  for_each_row<Output>([&](int r) TW_LAMBDA {
    const int row = first_row + Output::row_offset(r);
    const int first_column = 4 * lane_column();
    Element* destination = to.at<Element>(row) + first_column;
    const int width = to.width(row) - first_column;
    TW_UNROLL
    for (int c = 0; c < Output::columns(); c += 8) {
      std::uint32_t words[4] = {};
      TW_UNROLL
      for (int i = 0; i < 4 && c + 2 * i < Output::columns(); ++i) {
        words[i] = ptx::pack<Element>(output(r, c + 2 * i), output(r, c + 2 * i + 1));
      }
      const uint4 chunk = transpose_in_quad(words);
      const int column = Output::column_offset(c);
      ptx::store_global(destination + column, chunk, column < width);
    }
  });
}

template <class Output>
TW_DEVICE void store_float_rows(Output& output, const Destination& to, int first_row) {
  for_each_row<Output>([&](int r) TW_LAMBDA {
    const int row = first_row + Output::row_offset(r);
    float* destination = to.at<float>(row) + lane_column();
    const int width = to.width(row) - lane_column();
    TW_UNROLL
    for (int c = 0; c < Output::columns(); c += 2) {
      const int column = Output::column_offset(c);
      if (column < width) {
        *reinterpret_cast<float2*>(destination + column) = {output(r, c), output(r, c + 1)};
      }
    }
  });
}

template <class Element, class Output>
TW_DEVICE void store_rows(Output& output, DType type, const Destination& to, int first_row) {
  if (type == DType::kFloat32) {
    store_float_rows(output, to, first_row);
  } else {
    store_narrow_rows<Element>(output, to, first_row);
  }
}

// Applies the last factors to a warp's dK and dV, and calls store(gradient, destination) for each.
template <bool kMayDrop, class Gradient, class Job, class Store>
TW_DEVICE void finish_key_gradients(Gradient& d_keys, Gradient& d_values,
                                    const TypedProblem<float>& problem, const Job& job,
                                    int first_column, Store store) {
  const auto write = [&](Gradient& gradient, const View& view, int columns) TW_LAMBDA {
    store(gradient,
          {view, job.batch, job.result_head, job.sequence.key_rows, {first_column, columns}});
  };
  if constexpr (kMayDrop) d_values.scale(problem.dropout_gain);
  write(d_values, problem.d.v, problem.value_size);
  d_keys.scale(problem.typed_scale);
  write(d_keys, problem.d.k, problem.head_size);
}

}  // namespace tw::cuda
