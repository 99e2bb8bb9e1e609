// A warp's GEMMs with a B operand in shared memory, by ldmatrix and mma.sync.
//
// a_of(step) gives the A operand for columns 16 step to 16 step + 15 of all the warp's rows.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "cuda/tile/accumulator.cuh"
#include "cuda/tile/shared_tile.hpp"

namespace tw::cuda {

// 16 columns of an A operand, in registers.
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

  // From an accumulator, with no trip through shared memory.
  template <class Element, class Source>
  TW_DEVICE static Operand round(const Source& source, int step) {
    Operand result;
    TW_UNROLL
    for (int b = 0; b < kBlocks; ++b) result.blocks[b] = source.template packed<Element>(b, step);
    return result;
  }
};

template <class Mma>
struct Gemm {
  // C += A B^T, as in Q K^T. B is the tile's rows from `first_row` on.
  template <class C, class AOf, class Tile>
  TW_DEVICE static void nt(C& c, AOf a_of, const Tile& tile, int first_row = 0) {
    const std::uint32_t block = Tile::row_major_block(first_row, lane_index());
    TW_UNROLL
    for (int step = 0; step < Tile::kColumns / 16; ++step) {
      const auto a = a_of(step);
      TW_UNROLL
      for (int rows = 0; rows < C::kSteps; ++rows) {
        const std::uint32_t offset = Tile::step(block, 16 * rows, 2 * step);
        mma<typename Tile::Element>(c, rows, a,
                                    ptx::load_matrices(ptx::shared_address(&tile) + offset));
      }
    }
  }

  // C += A B, as in P V. B is the tile's columns from `first_column` on, a multiple of C's width.
  template <class C, class AOf, class Tile>
  TW_DEVICE static void nn(C& c, AOf a_of, const Tile& tile, int first_column = 0) {
    const std::uint32_t block = Tile::column_major_block(0, lane_index(), first_column);
    TW_UNROLL
    for (int step = 0; step < Tile::kRows / 16; ++step) {
      const auto a = a_of(step);
      TW_UNROLL
      for (int columns = 0; columns < C::kSteps; ++columns) {
        const std::uint32_t offset = Tile::step(block, 16 * step, 2 * columns);
        mma<typename Tile::Element>(
            c, columns, a, ptx::load_matrices_transposed(ptx::shared_address(&tile) + offset));
      }
    }
  }

 private:
  // Adds a * b to columns 16 step to 16 step + 15.
  template <class Element, class C, int kBlocks>
  TW_DEVICE static void mma(C& c, int step, const Operand<kBlocks>& a, const ptx::Matrices& b) {
    TW_UNROLL
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const int block = i / 2;
      const int half = i % 2;
      Mma::template multiply<Element>(&c.blocks[block][8 * step + 4 * half], a.blocks[block],
                                      b.pairs[2 * half], b.pairs[2 * half + 1]);
    }
  }
};

}  // namespace tw::cuda
