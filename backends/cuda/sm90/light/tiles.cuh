// What the light kernels share. In a call of ten or twenty microseconds, the persistent kernels
// spend most of their time starting: fetching tensor maps and code, and filling pipelines. A light
// block is one warpgroup with one tile, which it loads for itself by cp.async. An SM holds several,
// so the GEMMs of one run under the loads and the softmax of the others.
#pragma once

#include "core/scheduler.hpp"
#include "cuda/sm90/gemm.cuh"
#include "cuda/sm90/staged_rows.cuh"
#include "cuda/tile/writer.cuh"

namespace tw::sm90 {

using cuda::kStripRows;

// Starts to copy this warp's strip of a tile, eight lanes to a line. Rows count from `origin` in
// the tensor. Those that are not `live`, and columns from `columns` on, become zeros.
template <class Tile>
TW_DEVICE void copy_strip(Tile& tile, const View& view, QueryBlock strip, int origin, Interval live,
                          int columns) {
  const int thread = ptx::fresh_thread_index() & (kGroupThreads - 1);
  const int own = thread / cuda::kWarpSize * kStripRows;
  const int row = thread % cuda::kWarpSize / cuda::kPanelChunks;  // And every fourth after it.
  const int chunk = thread % cuda::kPanelChunks;
  const auto* first = view.at<const typename Tile::Element>(strip.batch, strip.head,
                                                            origin + strip.first_row + row) +
                      chunk * Tile::kChunkColumns;
  live = live - (strip.first_row + row);
  columns -= chunk * Tile::kChunkColumns;
  TW_UNROLL
  for (int rows = 0; rows < kStripRows; rows += 4) {
    const std::uint32_t to = ptx::shared_address(&tile) + Tile::offset(own + row + rows, chunk);
    TW_UNROLL
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      const int column = panel * Tile::kPanelColumns;
      ptx::copy_async(to + panel * Tile::kPanelBytes, first + rows * view.row_stride + column,
                      live.contains({rows, rows + 1}) && column < columns);
    }
  }
}

// Waits for all but the latest few groups of copies, and lets wgmma read them.
template <int kStillInFlight>
TW_DEVICE void finish_operands() {
  ptx::wait_for_copies<kStillInFlight>();
  ptx::fence_async_proxy();
  __syncthreads();
}

// The grid of a packed batch ends in a few blocks that write the rows of core/tasks/unowned.hpp.
struct ClearingBlocks {
  static constexpr int kCount = 32;

  static int of(const Problem& problem) { return problem.is_packed() ? kCount : 0; }

  // For a thread of the nth of them.
  TW_DEVICE static Writer writer(unsigned nth) { return cuda::warps_of_blocks(nth, kCount); }
};

}  // namespace tw::sm90
