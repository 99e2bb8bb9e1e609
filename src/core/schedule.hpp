// The order in which tiles are handed out.
//
// Two wishes conflict. Tiles of one head should run together, so that what they stream is read from
// memory once; and the longest tiles should run first, so that all workers finish together. But
// only the end of the order decides how evenly they finish.
#pragma once

#include <cstdint>

#include "core/problem.hpp"

namespace tw {

struct QueryTile {
  int batch;
  int head;
  int first_row;
};

// Heads go one at a time, except that the last few hold back their shorter half. Those tiles read
// few keys, and close the order, longest first.
//
// Index is 32 bits on a GPU, where 64-bit division is a subroutine.
template <class Index>
class Schedule {
 public:
  Schedule() = default;

  Schedule(const Problem& problem, int tile_rows, int workers)
      : heads_(problem.heads),
        tile_rows_(tile_rows),
        tiles_per_head_(larger(ceil_div(problem.queries, tile_rows), 1)),
        size_(static_cast<Index>(count(problem, tile_rows))) {
    const Index all_heads = size_ / tiles_per_head_;
    const Index wanted = ceil_div(kClosingWaves * static_cast<Index>(workers), tiles_per_head_);
    closing_heads_ = problem.is_uniform() ? 0 : smaller(wanted, all_heads);
    leading_heads_ = all_heads - closing_heads_;
    long_tiles_ = tiles_per_head_ / 2;
  }

  static std::int64_t count(const Problem& problem, int tile_rows) {
    return std::int64_t{problem.batch} * problem.heads * ceil_div(problem.queries, tile_rows);
  }

  [[nodiscard]] TW_INLINE Index size() const { return size_; }

  TW_INLINE QueryTile operator[](Index index) const {
    Index head = index / tiles_per_head_;
    Index rank = index % tiles_per_head_;
    if (head >= leading_heads_) {
      const Index closing = index - leading_heads_ * tiles_per_head_;
      const bool held = closing >= closing_heads_ * long_tiles_;
      head = leading_heads_ + (held ? closing % closing_heads_ : closing / long_tiles_);
      rank = held ? closing / closing_heads_ : closing % long_tiles_;
    }
    // Under a causal mask the last rows are the longest.
    return {static_cast<int>(head / heads_), static_cast<int>(head % heads_),
            static_cast<int>(tiles_per_head_ - 1 - rank) * tile_rows_};
  }

 private:
  static constexpr int kClosingWaves = 6;

  Index heads_ = 1;
  int tile_rows_ = 1;
  Index tiles_per_head_ = 1;
  Index size_ = 0;
  Index leading_heads_ = 0;
  Index closing_heads_ = 0;
  Index long_tiles_ = 0;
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
      : kv_heads_(problem.kv_heads),
        tile_keys_(tile_keys),
        tiles_per_head_(larger(ceil_div(problem.keys, tile_keys), 1)),
        size_(static_cast<Index>(count(problem, tile_keys))) {
    const Index all_heads = size_ / tiles_per_head_;
    // Q and dO in 16 bits, and the sums of dQ in 32.
    const double head_bytes = (problem.queries + 1.0) * problem.group_size() *
                              (6 * problem.head_size + 2 * problem.value_size);
    // Tiles that wait for each other must start further apart, even at the price of cache misses.
    const double band_bytes = problem.deterministic ? 32 << 20 : 8 << 20;
    const Index closing_waves = problem.deterministic ? 2 : 1;
    band_ = static_cast<Index>(clamped(band_bytes / head_bytes, 1.0, 64.0));
    const Index wanted = ceil_div(closing_waves * static_cast<Index>(workers), tiles_per_head_);
    const Index least = problem.is_uniform() ? 0 : smaller(wanted, all_heads);
    leading_heads_ = (all_heads - least) / band_ * band_;
    closing_heads_ = all_heads - leading_heads_;
  }

  static std::int64_t count(const Problem& problem, int tile_keys) {
    return std::int64_t{problem.batch} * problem.kv_heads * ceil_div(problem.keys, tile_keys);
  }

  [[nodiscard]] TW_INLINE Index size() const { return size_; }

  TW_INLINE KeyBlock operator[](Index index) const {
    const Index first = smaller(index / tiles_per_head_ / band_ * band_, leading_heads_);
    const Index width = first < leading_heads_ ? band_ : closing_heads_;
    const Index within = index - first * tiles_per_head_;
    const Index head = first + within % width;
    return {static_cast<int>(head / kv_heads_), static_cast<int>(head % kv_heads_),
            static_cast<int>(within / width) * tile_keys_};
  }

 private:
  Index kv_heads_ = 1;
  int tile_keys_ = 1;
  Index tiles_per_head_ = 1;
  Index size_ = 0;
  Index band_ = 1;
  Index leading_heads_ = 0;
  Index closing_heads_ = 0;
};

}  // namespace tw
