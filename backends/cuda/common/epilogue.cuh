// Writes an accumulator straight from registers to global memory, in whole 32-byte sectors.
#pragma once

#include "core/problem.hpp"
#include "cuda/common/accumulator.cuh"

namespace tw::cuda {

// A 4x4 transpose within each quad: lane t gives its word of four chunks, and gets all of chunk t.
TW_DEVICE uint4 gather_chunk(std::uint32_t (&words)[4]) {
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

// How many of a row's columns exist.
TW_DEVICE int row_width(const Problem& problem, int row) {
  return row < problem.queries ? problem.value_size : 0;
}

template <class Element, class Output>
TW_DEVICE void store_narrow_rows(Output& output, const Problem& problem, Corner at) {
  for_each_row<Output>([&](int r) TW_LAMBDA {
    const int row = at.row + Output::row_offset(r);
    const int first_column = 4 * lane_column();
    Element* destination = problem.out.at<Element>(at.batch, at.head, row) + first_column;
    const int width = row_width(problem, row) - first_column;
    TW_UNROLL
    for (int c = 0; c < Output::columns(); c += 8) {
      std::uint32_t words[4] = {};
      TW_UNROLL
      for (int i = 0; i < 4 && c + 2 * i < Output::columns(); ++i) {
        words[i] = ptx::pack<Element>(output(r, c + 2 * i), output(r, c + 2 * i + 1));
      }
      const uint4 chunk = gather_chunk(words);
      const int column = Output::column_offset(c);
      if (column < width) *reinterpret_cast<uint4*>(destination + column) = chunk;
    }
  });
}

template <class Output>
TW_DEVICE void store_float_rows(Output& output, const Problem& problem, Corner at) {
  for_each_row<Output>([&](int r) TW_LAMBDA {
    const int row = at.row + Output::row_offset(r);
    float* destination = problem.out.at<float>(at.batch, at.head, row) + lane_column();
    const int width = row_width(problem, row) - lane_column();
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
TW_DEVICE void store_rows(Output& output, const Problem& problem, Corner at) {
  if (problem.out_type == DType::kFloat32) {
    store_float_rows(output, problem, at);
  } else {
    store_narrow_rows<Element>(output, problem, at);
  }
}

}  // namespace tw::cuda
