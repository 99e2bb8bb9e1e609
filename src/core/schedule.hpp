// The order in which tiles are handed out.
//
// Two wishes conflict. Tiles of one head should run together, so that what they stream is read from
// memory once; and the longest tiles should run first, so that all workers finish together. But
// only the end of the order decides how evenly they finish. Each stretch of a Tiling is ordered by
// itself, as any of them may be the last that has much to do.
#pragma once

#include <cstdint>

#include "core/tiling.hpp"

namespace tw {

struct QueryTile {
  int batch;
  int head;
  int first_row;
};

// Whether a tile has nothing to write: it lies past its sequence, or decoding writes every row.
TW_INLINE bool is_idle(const Problem& problem, QueryTile tile) {
  const int rows = rows_owned(problem.packed_queries, tile.batch, problem.queries).size();
  return tile.first_row >= rows || rows <= problem.left_to_decoding;
}

// Heads go one at a time. Under a causal mask the last few hold back their shorter half: those
// tiles read few keys, and close the order, longest first.
//
// Index is 32 bits on a GPU, where 64-bit division is a subroutine.
template <class Index>
class Schedule {
 public:
  Schedule() = default;

  Schedule(const Problem& problem, int tile_rows, int workers)
      : tiling_(Tiling::of_queries(problem, tile_rows)),
        heads_(problem.heads),
        closing_tiles_(
            problem.window_right == kUnbounded ? 0 : kClosingWaves * static_cast<Index>(workers)) {}

  static std::int64_t count(const Problem& problem, int tile_rows) {
    return Tiling::of_queries(problem, tile_rows).size() * problem.heads;
  }

  [[nodiscard]] TW_INLINE Index size() const { return static_cast<Index>(tiling_.size()) * heads_; }

  TW_INLINE QueryTile operator[](Index index) const { return tile_in(find(index), index); }

  // The same in steps, for a caller that may have stretches of its own.
  [[nodiscard]] TW_INLINE int tile_of_head(Index index) const {
    return static_cast<int>(index / heads_);
  }
  [[nodiscard]] TW_INLINE Stretch find(Index index) const {
    return tiling_.find(tile_of_head(index));
  }
  [[nodiscard]] TW_INLINE QueryTile tile_in(Stretch stretch, Index index) const {
    const Index tiles = stretch.tiles;
    const Index heads = stretch.sequences * heads_;
    index -= stretch.first_tile * heads_;
    Index head = index / tiles;
    Index rank = index % tiles;
    if ((heads - 1 - head) * tiles < closing_tiles_) {
      const Index closing_heads = smaller(ceil_div(closing_tiles_, tiles), heads);
      const Index leading_heads = heads - closing_heads;
      const Index long_tiles = tiles / 2;
      const Index closing = index - leading_heads * tiles;
      const bool held = closing >= closing_heads * long_tiles;
      head = leading_heads + (held ? closing % closing_heads : closing / long_tiles);
      rank = held ? closing / closing_heads : closing % long_tiles;
    }
    // It is the last rows that may be longer.
    return {stretch.batch + static_cast<int>(head / heads_), static_cast<int>(head % heads_),
            tiling_.first_row(static_cast<int>(tiles - 1 - rank))};
  }

 private:
  static constexpr int kClosingWaves = 6;

  Tiling tiling_;
  Index heads_ = 1;
  Index closing_tiles_ = 0;
};

struct KeyBlock {
  int batch;
  int kv_head;
  int first_key;
};

// For the backward pass. Heads go in bands whose rows fit the cache, and a band's heads take turns,
// first key tile first. So under a causal mask the longest lead, and two tiles that add to the same
// rows of dQ start a little apart, and always in the order of their keys.
template <class Index>
class KeySchedule {
 public:
  KeySchedule() = default;

  KeySchedule(const Problem& problem, int tile_keys, int workers)
      : tiling_(Tiling::of_keys(problem, tile_keys)), kv_heads_(problem.kv_heads) {
    // Q and dO in 16 bits, and the sums of dQ in 32.
    const double head_bytes = (problem.queries + 1.0) * problem.group_size() *
                              (6 * problem.head_size + 2 * problem.value_size);
    // Tiles that wait for each other must start further apart, even at the price of cache misses.
    const double band_bytes = problem.deterministic ? 32 << 20 : 8 << 20;
    const Index closing_waves = problem.deterministic ? 2 : 1;
    band_ = static_cast<Index>(clamped(band_bytes / head_bytes, 1.0, 64.0));
    closing_tiles_ = problem.is_uniform() ? 0 : closing_waves * static_cast<Index>(workers);
  }

  static std::int64_t count(const Problem& problem, int tile_keys) {
    return Tiling::of_keys(problem, tile_keys).size() * problem.kv_heads;
  }

  [[nodiscard]] TW_INLINE Index size() const {
    return static_cast<Index>(tiling_.size()) * kv_heads_;
  }

  TW_INLINE KeyBlock operator[](Index index) const {
    const Stretch stretch = tiling_.find(static_cast<int>(index / kv_heads_));
    const Index tiles = stretch.tiles;
    const Index heads = stretch.sequences * kv_heads_;
    const Index least_closing = smaller(ceil_div(closing_tiles_, tiles), heads);
    const Index leading_heads = (heads - least_closing) / band_ * band_;
    index -= stretch.first_tile * kv_heads_;
    const Index first = smaller(index / tiles / band_ * band_, leading_heads);
    const Index width = first < leading_heads ? band_ : heads - leading_heads;
    const Index within = index - first * tiles;
    const Index head = first + within % width;
    return {stretch.batch + static_cast<int>(head / kv_heads_), static_cast<int>(head % kv_heads_),
            tiling_.first_row(static_cast<int>(within / width))};
  }

 private:
  Tiling tiling_;
  Index kv_heads_ = 1;
  Index band_ = 1;
  Index closing_tiles_ = 0;
};

}  // namespace tw
