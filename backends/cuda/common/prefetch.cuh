// A bias is read between the two products, where a trip to memory would stall the tensor cores. So
// each tile asks L2 for the next one's entries a whole step ahead.
#pragma once

#include "core/problem.hpp"
#include "cuda/common/accumulator.cuh"
#include "cuda/ptx/copy.cuh"

namespace tw::cuda {

// For the tile of keys before the one at `at`. The lanes of a quad split each row between them.
template <class Scores>
TW_DEVICE void prefetch_bias(const Problem& problem, Corner at) {
  const View& bias = problem.bias;
  if (!TW_RARELY(bias.row_stride != 0)) return;  // With no bias, or one row of it.
  constexpr int kWidth = 16 * Scores::kSteps;
  const int key = at.key - lane_column() - kWidth + lane_index() % 4 * (kWidth - 1) / 3;
  const int entry_bytes = problem.bias_type == DType::kFloat32 ? 4 : 2;
  const std::int64_t first =
      at.batch * bias.batch_stride + at.head * bias.head_stride + key * bias.column_stride;
  for_each_row<Scores>([&](int r) TW_LAMBDA {
    const int row = smaller(at.row + Scores::row_offset(r), problem.queries - 1);
    ptx::prefetch_to_l2(static_cast<const char*>(bias.data) +
                        (first + row * bias.row_stride) * entry_bytes);
  });
}

}  // namespace tw::cuda
