// Writes a warp's 16 rows of an accumulator to global memory by way of shared memory, 64 columns at
// a time. stmatrix does the transposition for which store_rows needs shuffles and selects, so this
// takes a third of the instructions, and each store fills whole lines.
#pragma once

#include "cuda/tile/epilogue.cuh"

namespace tw::sm90 {

// The warp has rows `own` to `own` + 15 of the tile to itself. `first_row` is its first in `to`.
template <class Tile, class Gradient>
TW_DEVICE void stage_and_store_rows(Tile& tile, int own, const Gradient& gradient,
                                    const cuda::Destination& to, int first_row) {
  using Element = typename Tile::Element;
  constexpr int kPanelSteps = Tile::kPanelColumns / 16;
  const int lane = ptx::fresh_thread_index() & (cuda::kWarpSize - 1);
  const int row = lane / 8;  // And every fourth after it.
  const int column = lane % 8 * Tile::kChunkColumns;
  const std::uint32_t base = ptx::shared_address(&tile);
  const std::uint32_t block = base + Tile::column_major_block(own, lane);
  Element* destination = to.at<Element>(first_row + row) + column;
  const int rows_left = to.rows.size() - first_row - row;
  const int columns_left = to.columns.end - to.columns.begin - column;

  TW_UNROLL
  for (int first = 0; first < Gradient::kSteps; first += kPanelSteps) {
    TW_UNROLL
    for (int step = first; step < smaller(first + kPanelSteps, Gradient::kSteps); ++step) {
      ptx::store_matrices(Tile::step(block, 0, 2 * (step - first)),
                          gradient.template packed<Element>(0, step));
    }
    __syncwarp();  // The panel has been written.
    uint4 chunks[4];
    TW_UNROLL
    for (int i = 0; i < 4; ++i)
      chunks[i] = ptx::load_shared(base + Tile::offset(own + row + 4 * i, lane % 8));
    __syncwarp();  // The panel has been read.
    TW_UNROLL
    for (int i = 0; i < 4; ++i) {
      ptx::store_global(destination + 4 * i * to.view.row_stride + 16 * first, chunks[i],
                        (4 * i < rows_left) & (16 * first < columns_left));
    }
  }
}

// Writes a warp's 16 rows of a result: staged through the tile, or in float32 from the registers.
template <class Tile, class Result>
TW_DEVICE void store_strip(Tile& tile, int own, Result& result, DType type,
                           const cuda::Destination& to, int first_row) {
  if (TW_RARELY(type == DType::kFloat32)) {
    cuda::store_float_rows(result, to, first_row + cuda::lane_row());
  } else {
    stage_and_store_rows(tile, own, result, to, first_row);
  }
}

}  // namespace tw::sm90
