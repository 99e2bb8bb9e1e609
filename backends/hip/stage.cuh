// A tile on its way from global memory to LDS. It waits in registers while a product runs.
//
// A thread carries a patch of four rows by one chunk, which it can transpose by itself. Eight
// neighbouring threads read 128 consecutive bytes.
#pragma once

#include <cstdint>

#include "core/sequence.hpp"
#include "hip/shared_tile.cuh"
#include "hip/tiles.hpp"

namespace tw::hip {

template <class Element, int kRows, int kColumns>
class Stage {
 public:
  // For some rows of one head of a tensor, which have `columns` elements. Nothing else is read, and
  // the rest of a tile is 0.
  TW_DEVICE Stage(const View& view, int batch, int head, Interval rows, int columns)
      : next_(view.at<const Element>(batch, head, rows.begin + row()) + chunk() * kChunkColumns),
        row_stride_(view.row_stride),
        rows_left_(chunk() * kChunkColumns < columns ? rows.size() - row() : 0) {}

  // Starts to load the next tile.
  TW_DEVICE void fetch() {
    TW_UNROLL
    for (int r = 0; r < kPatchRows; ++r) {
      rows_[r] = *reinterpret_cast<const Chunk*>(r < rows_left_ ? next_ : isa::zero_row<Element>());
      next_ += row_stride_;
    }
    next_ += (kRows - kPatchRows) * row_stride_;
    rows_left_ -= kRows;
  }

  TW_DEVICE void store(SharedTile<kRows, kColumns>& tile) const {
    const auto from = SharedTile<kRows, kColumns>::origin(row(), chunk());
    TW_UNROLL
    for (int r = 0; r < kPatchRows; ++r) isa::store_shared(tile.at(from, r, 0), rows_[r]);
  }

  // Each column of the patch becomes half a chunk.
  TW_DEVICE void store_transposed(SharedTile<kColumns, kRows>& tile) const {
    const auto from = SharedTile<kColumns, kRows>::origin(
        chunk() * kChunkColumns, row() / kChunkColumns, row() % kChunkColumns * sizeof(Element));
    TW_UNROLL
    for (int c = 0; c < kChunkColumns; ++c) {
      const auto pair = [&](int r) TW_LAMBDA {
        const Word upper = rows_[r][c / 2];
        const Word lower = rows_[r + 1][c / 2];
        return c % 2 == 0 ? isa::low_halves(upper, lower) : isa::high_halves(upper, lower);
      };
      isa::store_shared(tile.at(from, c, 0), Words<2>{pair(0), pair(2)});
    }
  }

 private:
  static constexpr int kPatchRows = 4;
  static constexpr int kRowGroups = kRows / kPatchRows;
  static_assert(kRowGroups * kColumns / kChunkColumns == kThreads && kRowGroups % 2 == 0);

  TW_DEVICE static int row() {
    return static_cast<int>(isa::thread_index() / 8 % kRowGroups * kPatchRows);
  }
  TW_DEVICE static int chunk() {
    const unsigned thread = isa::thread_index();
    return static_cast<int>(thread / 8 / kRowGroups * 8 + thread % 8);
  }

  const Element* next_;
  std::int64_t row_stride_;
  int rows_left_;
  Chunk rows_[kPatchRows]{};
};

}  // namespace tw::hip
