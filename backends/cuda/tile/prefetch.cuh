// A bias or mask is read between the two GEMMs, where a trip to memory would stall the tensor
// cores. So the entries of the next key tile are prefetched while this one is worked on.
#pragma once

#include "core/forward.hpp"
#include "cuda/ptx/copy.cuh"
#include "cuda/tile/accumulator.cuh"

namespace tw::cuda {

// Key tiles descend, so this is for the one below `at`. The lanes of a quad split each row.
template <class Scores>
TW_DEVICE void prefetch_entries(const TypedProblem<float>& problem, TileCoord at,
                                bool reads_mask = true) {
  constexpr int kWidth = 16 * Scores::kSteps;
  const int key = at.key - lane_column() - kWidth + lane_index() % 4 * (kWidth - 1) / 3;
  const auto prefetch = [&](const View& tensor, int entry_bytes) TW_LAMBDA {
    const std::int64_t first =
        at.batch * tensor.batch_stride + at.head * tensor.head_stride + key * tensor.column_stride;
    const auto entry = [&](int row) TW_LAMBDA {
      return static_cast<const char*>(tensor.data) +
             (first + row * tensor.row_stride) * entry_bytes;
    };
    if (tensor.row_stride == 0) return ptx::prefetch_to_l1(entry(0));  // One row fits there.
    for_each_row<Scores>([&](int r) TW_LAMBDA {
      ptx::prefetch_to_l2(entry(smaller(at.row + Scores::row_offset(r), problem.queries - 1)));
    });
  };
  if (TW_RARELY(problem.scales.modifiers & kBiasModifier))
    prefetch(problem.bias, problem.bias_type == DType::kFloat32 ? 4 : 2);
  if (TW_RARELY(problem.scales.modifiers & kMaskModifier) && reads_mask) prefetch(problem.mask, 1);
}

// A tree mask is read at a job's last tile, where a trip to memory would delay the result. The
// lanes of a quad split a token's row.
TW_DEVICE void prefetch_tree(const Problem& problem, int batch, int token) {
  const int last = problem.queries - 1;
  const View& tree = problem.tree_mask;
  ptx::prefetch_to_l1(tree.at<const std::uint8_t>(batch, 0, smaller(token, last)) +
                      lane_index() % 4 * last / 3 * tree.column_stride);
}

// A warp brings a cell's pattern, if it has one, into L1 for the warps that are about to apply it.
TW_DEVICE void prefetch_pattern(const CellMap& map, int cell, Axis axis) {
  if (map.has_pattern(cell))
    ptx::prefetch_to_l1(&map.pattern(cell).lines[axis][kCellSide / kWarpSize * lane_index()]);
}

}  // namespace tw::cuda
