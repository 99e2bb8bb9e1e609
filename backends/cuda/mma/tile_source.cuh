// One thread's part of a tile in global memory. What lies outside the rows in use, or past the
// head size, reads as zeros; so a stray NaN never reaches a GEMM.
//
// take(visit) calls visit(move, source, exists) for each of the thread's chunks.
#pragma once

#include "core/cache.hpp"
#include "cuda/ptx/shared.cuh"
#include "cuda/tile/shared_tile.hpp"

namespace tw::cuda {

template <class Tile, int kThreads>
class TilePart {
 public:
  using Element = typename Tile::Element;
  using Pattern = CopyPattern<Tile, kThreads>;

  TW_DEVICE static std::uint32_t destination(const Tile& tile, int move) {
    return ptx::shared_address(&tile) + Pattern::offset(thread(), move);
  }

 protected:
  TW_DEVICE TilePart(const View& view, int batch, int head, int first_row, int columns)
      : stride_(view.row_stride),
        first_(view.at<const Element>(batch, head, first_row + row()) + column()),
        columns_left_(columns - column()) {}

  // in_use(rows) says whether to read that many rows below the thread's first.
  template <class Visit, class InUse>
  TW_DEVICE void visit_chunks(Visit visit, InUse in_use) const {
    visit_chunks(visit, in_use, [&](int rows) TW_LAMBDA { return first_ + rows * stride_; });
  }

  // first_in(rows) gives the thread's first chunk in that row.
  template <class Visit, class InUse, class FirstIn>
  TW_DEVICE void visit_chunks(Visit visit, InUse in_use, FirstIn first_in) const {
    TW_UNROLL
    for (int move = 0; move < Pattern::kMoves; ++move) {
      const int rows = Pattern::rows(move);
      const int columns = Pattern::chunks(move) * Tile::kChunkColumns;
      visit(move, first_in(rows) + columns, in_use(rows) && columns < columns_left_);
    }
  }

  TW_DEVICE static int thread() { return static_cast<int>(threadIdx.x % kThreads); }
  TW_DEVICE static int row() { return Pattern::first_row(thread()); }
  TW_DEVICE static int column() { return Pattern::first_chunk(thread()) * Tile::kChunkColumns; }

  std::int64_t stride_;
  const Element* first_;
  int columns_left_;
};

// Consecutive tiles, from the last to the first. The first one taken holds `rows`.
template <class Tile, int kThreads>
class TileSeries : public TilePart<Tile, kThreads> {
 public:
  TW_DEVICE TileSeries(const View& view, int batch, int head, Interval rows, int columns)
      : TilePart<Tile, kThreads>(view, batch, head, rows.begin, columns),
        rows_left_(rows.end - rows.begin - this->row()) {}

  template <class Visit>
  TW_DEVICE void take(Visit visit) {
    this->visit_chunks(visit, [&](int rows) TW_LAMBDA { return rows < rows_left_; });
    this->first_ -= Tile::kRows * this->stride_;
    rows_left_ = Tile::kRows;  // Only the last tile can be short, so main loops test no row.
  }

 private:
  int rows_left_;
};

// Tiles of K or V in any order, which may lie in pages. Keys count from `origin`.
template <class Tile, int kThreads>
class CacheTiles : public TilePart<Tile, kThreads> {
 public:
  TW_DEVICE CacheTiles(const Problem& problem, const View& view, int batch, int head, int origin,
                       Interval used, int columns)
      : TilePart<Tile, kThreads>(view, batch, head, origin, columns),
        problem_(problem),
        view_(view),
        batch_(batch),
        used_(used) {
    if (problem.is_paged())
      this->first_ = view.at<const typename Tile::Element>(0, head) + this->column();
  }

  TW_DEVICE void move_to(int first_key) { first_key_ = first_key; }

  template <class Visit>
  TW_DEVICE void take(Visit visit) const {
    const Interval used = used_ - (first_key_ + this->row());
    const auto in_use = [&](int rows) TW_LAMBDA { return used.contains({rows, rows + 1}); };
    if (!problem_.is_paged()) {
      const auto* first = this->first_ + first_key_ * this->stride_;
      return this->visit_chunks(visit, in_use,
                                [&](int rows) TW_LAMBDA { return first + rows * this->stride_; });
    }
    // All the look-ups come first, so that they wait for memory together.
    constexpr int kApart = CopyPattern<Tile, kThreads>::kRowsPerPass;
    Slot slots[Tile::kRows / kApart];
    TW_UNROLL
    for (int rows = 0; rows < Tile::kRows; rows += kApart) {
      const int key = smaller(first_key_ + this->row() + rows, problem_.keys - 1);
      slots[rows / kApart] = slot_of(problem_, batch_, 0, key);
    }
    this->visit_chunks(visit, in_use, [&](int rows) TW_LAMBDA {
      const Slot slot = slots[rows / kApart];
      return this->first_ + slot.batch * view_.batch_stride + slot.row * view_.row_stride;
    });
  }

 private:
  const Problem& problem_;
  const View& view_;
  int batch_;
  Interval used_;
  int first_key_ = 0;
};

// A single tile, which may be cut at both ends. Rows count from `origin`.
template <class Tile, int kThreads>
class SingleTile : public TilePart<Tile, kThreads> {
 public:
  TW_DEVICE SingleTile(const View& view, int batch, int head, int origin, int first_row,
                       Interval used, int columns)
      : TilePart<Tile, kThreads>(view, batch, head, origin + first_row, columns),
        used_(used - (first_row + this->row())) {}

  template <class Visit>
  TW_DEVICE void take(Visit visit) const {
    this->visit_chunks(visit, [&](int rows) TW_LAMBDA { return used_.contains({rows, rows + 1}); });
  }

 private:
  Interval used_;
};

}  // namespace tw::cuda
