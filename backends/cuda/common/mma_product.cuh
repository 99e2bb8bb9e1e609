// A warp's products with a tile in shared memory, by ldmatrix and mma.
//
// left(step) gives the A operand for columns 16 step to 16 step + 15 of all the warp's rows.
#pragma once

#include "cuda/common/accumulator.cuh"
#include "cuda/common/swizzle.hpp"
#include "cuda/ptx/mma.cuh"

namespace tw::cuda {

template <int kBlocks>
struct Operand {
  ptx::Matrices blocks[kBlocks];

  // From the rows of a tile that start at `first_row`.
  template <class Tile>
  TW_DEVICE static Operand load(const Tile& tile, int first_row, int step) {
    const std::uint32_t block = Tile::column_major_block(first_row, lane_index());
    Operand result;
    TW_UNROLL
    for (int b = 0; b < kBlocks; ++b) {
      result.blocks[b] =
          ptx::load_matrices(ptx::shared_address(&tile) + Tile::step(block, 16 * b, 2 * step));
    }
    return result;
  }

  template <class Element, class Sums>
  TW_DEVICE static Operand round(const Sums& sums, int step) {
    Operand result;
    TW_UNROLL
    for (int b = 0; b < kBlocks; ++b) result.blocks[b] = sums.template packed<Element>(b, step);
    return result;
  }
};

template <class Element, class Mma>
struct Product {
  // sums += left * the transpose of the tile's rows from `first_row` on.
  template <class Sums, class Left, class Tile>
  TW_DEVICE static void with_rows(Sums& sums, Left left, const Tile& tile, int first_row = 0) {
    const std::uint32_t block = Tile::row_major_block(first_row, lane_index());
    TW_UNROLL
    for (int step = 0; step < Tile::kPanels * kPanelColumns / 16; ++step) {
      const auto a = left(step);
      TW_UNROLL
      for (int rows = 0; rows < Sums::kSteps; ++rows) {
        const std::uint32_t offset = Tile::step(block, 16 * rows, 2 * step);
        add(sums, rows, a, ptx::load_matrices(ptx::shared_address(&tile) + offset));
      }
    }
  }

  // sums += left * the tile's columns from `first_column` on, a multiple of the sums' width.
  template <class Sums, class Left, class Tile>
  TW_DEVICE static void with_columns(Sums& sums, Left left, const Tile& tile,
                                     int first_column = 0) {
    const std::uint32_t block = Tile::column_major_block(0, lane_index(), first_column);
    TW_UNROLL
    for (int step = 0; step < Tile::kRows / 16; ++step) {
      const auto a = left(step);
      TW_UNROLL
      for (int columns = 0; columns < Sums::kSteps; ++columns) {
        const std::uint32_t offset = Tile::step(block, 16 * step, 2 * columns);
        add(sums, columns, a, ptx::load_matrices_transposed(ptx::shared_address(&tile) + offset));
      }
    }
  }

 private:
  // Adds a * b to columns 16 step to 16 step + 15.
  template <class Sums, int kBlocks>
  TW_DEVICE static void add(Sums& sums, int step, const Operand<kBlocks>& a,
                            const ptx::Matrices& b) {
    TW_UNROLL
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const int block = i / 2;
      const int half = i % 2;
      Mma::template multiply<Element>(&sums.blocks[block][8 * step + 4 * half], a.blocks[block],
                                      b.pairs[2 * half], b.pairs[2 * half + 1]);
    }
  }
};

}  // namespace tw::cuda
