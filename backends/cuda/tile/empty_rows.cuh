// How one warp writes the results of rows that are padding: zeros, and the LSE of no keys.
#pragma once

#include "core/problem.hpp"
#include "cuda/ptx/shared.cuh"
#include "cuda/tile/accumulator.cuh"

namespace tw::cuda {

// A lone warp is limited by the latency of its instructions, so this loop is little but stores.
TW_DEVICE void zero_every_fourth_row(uint4* chunk, int rows, unsigned step) {
  TW_NO_UNROLL
  for (; rows > 0; rows -= 16) {
    TW_UNROLL
    for (int row = 0; row < 16; row += 4, chunk += step) {
      if (row < rows) *chunk = {};
    }
  }
}

// Eight lanes take each row, a 16-byte chunk at a time. `rows` are those of the tensor.
TW_DEVICE void zero_rows(const View& view, DType type, int columns, int batch, int head,
                         Interval rows) {
  const int lane = ptx::fresh_thread_index() & (kWarpSize - 1);
  const int per_chunk_log2 = type == DType::kFloat32 ? 2 : 3;
  const std::int64_t first = batch * view.batch_stride + head * view.head_stride +
                             (rows.begin + lane / 8) * view.row_stride;
  uint4* column = static_cast<uint4*>(view.data) + (first >> per_chunk_log2) + lane % 8;
  // This fits, since a tensor with a tile of padding has over 64 rows.
  const auto step = static_cast<unsigned>(4 * view.row_stride >> per_chunk_log2);
  TW_NO_UNROLL
  for (int left = (columns >> per_chunk_log2) - lane % 8; left > 0; left -= 8, column += 8)
    zero_every_fourth_row(column, rows.size() - lane / 8, step);
  __syncwarp();
}

// Writes out and the LSE for rows that see no key. `rows` are those of the tensor.
TW_DEVICE void write_empty_rows(const Problem& problem, int batch, int head, Interval rows) {
  if (problem.lse) {
    const int lane = ptx::fresh_thread_index() & (kWarpSize - 1);
    const float lse = problem.sinks ? *problem.sinks.at<const float>(0, head) : -kInfinity<float>;
    TW_NO_UNROLL
    for (int row = rows.begin + lane; row < rows.end; row += kWarpSize)
      *problem.lse.at<float>(batch, head, row) = lse;
  }
  zero_rows(problem.out, problem.out_type, problem.value_size, batch, head, rows);
}

}  // namespace tw::cuda
