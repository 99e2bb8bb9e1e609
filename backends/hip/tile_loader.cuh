// A tile on its way from global memory to LDS. It waits in registers while a GEMM runs.
//
// A thread carries a patch of four rows by one chunk, which it can transpose by itself. Eight
// neighbouring threads read 128 consecutive bytes.
#pragma once

#include <cstdint>

#include "core/sequence.hpp"
#include "hip/policies.hpp"
#include "hip/shared_tile.cuh"

namespace tw::hip {

// A tile of a walk, and which of its rows may be read, counted from its first.
struct StreamedTile {
  int first = 0;
  Interval live;

  template <class Walk>
  TW_DEVICE static StreamedTile of(const Walk& walk, Interval used, const SeenCells& cells) {
    if (walk.done()) return {};
    return {walk.first(), cells.trim(used.within(walk.span())) - walk.first()};
  }
};

template <class Element, int kRows, int kColumns>
class TileLoader {
 public:
  static constexpr int kPatchRows = 4;

  // How many threads it takes. If the workgroup has more, each such team may carry its own tile.
  static constexpr int kCarriers = kRows / kPatchRows * kColumns / kChunkColumns;

  // For some rows of one head of a tensor, which have `columns` elements. Nothing else is read, and
  // the rest of a tile is 0.
  TW_DEVICE TileLoader(const View& view, int batch, int head, Interval rows, int columns)
      : row_stride_(view.row_stride) {
    // Hoisted out of a loop over heads, these would take registers that the main loop needs.
    const unsigned thread = isa::opaque(isa::thread_index());
    const int first = row(thread);
    const int column = chunk(thread) * kChunkColumns;
    next_ = view.at<const Element>(batch, head, rows.begin + first) + column;
    rows_left_ = column < columns ? rows.size() - first : 0;
  }

  // Starts to load the next tile.
  TW_DEVICE void fetch() {
    TW_UNROLL
    for (int r = 0; r < kPatchRows; ++r) {
      rows_[r] = isa::load_chunk(r < rows_left_ ? next_ : isa::zero_row<Element>());
      next_ += row_stride_;
    }
    next_ += (kRows - kPatchRows) * row_stride_;
    rows_left_ -= kRows;
  }

  // The next two are for a loader that was given one whole tile of rows, and never calls fetch().
  // They read only the `live` rows of a tile that lies anywhere. Offsets count from the patch's
  // place in that first tile.
  TW_DEVICE void fetch(Interval live, const std::int64_t (&offsets)[kPatchRows]) {
    live = live - row(isa::opaque(isa::thread_index()));
    TW_UNROLL
    for (int r = 0; r < kPatchRows; ++r) {
      const bool exists = rows_left_ > 0 && live.contains({r, r + 1});
      rows_[r] = isa::load_chunk(exists ? next_ + offsets[r] : isa::zero_row<Element>());
    }
  }

  TW_DEVICE void fetch(Interval live, int first_row) {
    std::int64_t offsets[kPatchRows];
    TW_UNROLL
    for (int r = 0; r < kPatchRows; ++r) offsets[r] = (first_row + r) * row_stride_;
    fetch(live, offsets);
  }

  TW_DEVICE void store(SharedTile<kRows, kColumns>& tile) const {
    const auto from = SharedTile<kRows, kColumns>::origin(row(), chunk()).unhoisted();
    TW_UNROLL
    for (int r = 0; r < kPatchRows; ++r) isa::store_shared(tile.at(from, r, 0), rows_[r]);
  }

  // Each column of the patch becomes half a chunk.
  TW_DEVICE void store_transposed(SharedTile<kColumns, kRows>& tile) const {
    const auto from =
        SharedTile<kColumns, kRows>::origin(chunk() * kChunkColumns, row() / kChunkColumns,
                                            row() % kChunkColumns * sizeof(Element))
            .unhoisted();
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

  // Where the patch starts in a tile.
  TW_DEVICE static int row(unsigned thread = isa::thread_index()) {
    return static_cast<int>(thread / 8 % kRowGroups * kPatchRows);
  }

 private:
  static constexpr int kRowGroups = kRows / kPatchRows;
  static_assert(kThreads % kCarriers == 0 && kCarriers % Matrix::kLanes == 0 &&
                kRowGroups % 2 == 0);

  TW_DEVICE static int chunk(unsigned thread = isa::thread_index()) {
    return static_cast<int>(thread % kCarriers / 8 / kRowGroups * 8 + thread % 8);
  }

  const Element* next_;
  std::int64_t row_stride_;
  int rows_left_;
  Chunk rows_[kPatchRows]{};
};

}  // namespace tw::hip
