// Tile schedulers: which query tile, or which key tile, of a call a block takes as its nth.
//
// Each SequenceRun of a Tiling is ordered by itself, since any of them may be the last that has
// much work. A block can load nothing until it has found its tile, so the host prepares the
// divisions for the usual run, which is the whole batch.
//
// Index is 32 bits on a GPU, where 64-bit division is a subroutine.
#pragma once

#include <cstdint>

#include "core/split_q.hpp"
#include "core/tile_orders.hpp"

namespace tw {

// The query rows that one block takes at a time.
struct QueryBlock {
  int batch;
  int head;
  int first_row;
};

template <class Index>
class QueryScheduler {
 public:
  QueryScheduler() = default;

  // `workers` blocks run at once. Sequences with fewer than `min_queries` are a later launch's.
  QueryScheduler(const Problem& problem, int tile_rows, int workers, int min_queries = 0)
      : tiling_(Tiling::of_queries(problem, tile_rows)),
        heads_(problem.heads),
        group_(problem.heads / larger(problem.kv_heads, 1)),
        size_(static_cast<Index>(count(problem, tile_rows))),
        tail_tiles_(problem.window_right == kUnbounded && !problem.cells
                        ? 0
                        : kTailWaves * static_cast<Index>(workers)),
        head_order_(problem, problem.heads),
        whole_batch_(order_of<By>(tiling_.whole_batch())),
        sequences_(problem, min_queries) {}

  static std::int64_t count(const Problem& problem, int tile_rows) {
    return Tiling::of_queries(problem, tile_rows).size() * problem.heads;
  }

  // Whether so many unequal tiles can be dealt out to persistent blocks in a fixed order, which
  // spares a counter the launch that zeroes it. All heads must have the same tiles, and be few
  // enough to share L2.
  static bool can_deal(const Problem& problem, double tiles, double workers) {
    const bool heads_are_alike =
        problem.batch == 1 || (problem.sequences_are_alike() && !problem.has_key_mask());
    return heads_are_alike && !problem.cells && tiles <= kTailWaves * workers;
  }

  // The order for dealing: every head's last tile, then every head's last but one, and so on.
  [[nodiscard]] QueryScheduler longest_first() const {
    QueryScheduler result = *this;
    result.tail_tiles_ = size_;
    result.holds_back_all_ = true;
    result.whole_batch_ = result.template order_of<By>(tiling_.whole_batch());
    return result;
  }

  [[nodiscard]] TW_INLINE Index size() const { return size_; }

  TW_INLINE QueryBlock operator[](Index index) const { return block_in(run_of(index), index); }

  // A sequence that a later launch decodes appears to have no queries. This launch then writes all
  // its rows as empty, which takes care of its padding, and the later one writes those in use.
  [[nodiscard]] TW_INLINE Sequence sequence(const Problem& problem, int batch) const {
    return sequences_.at(problem, batch);
  }

  [[nodiscard]] TW_INLINE int min_queries() const { return sequences_.min_queries(); }
  [[nodiscard]] TW_INLINE int kv_head_of(int head) const { return group_.divide(head).quotient; }

  // Whether a block has nothing to write: it lies past its sequence's rows, or those are so few
  // that the launch that decodes writes them all.
  [[nodiscard]] TW_INLINE bool is_idle(const Problem& problem, QueryBlock block) const {
    const int rows = rows_owned(problem.packed_queries, block.batch, problem.queries).size();
    return block.first_row >= rows || rows < min_queries();
  }

  // operator[] in parts, for a caller that has sorted the sequences into runs of its own.
  [[nodiscard]] TW_INLINE int tile_of_head(Index index) const {
    return static_cast<int>(heads_.divide(index).quotient);
  }
  [[nodiscard]] TW_INLINE SequenceRun run_of(Index index) const {
    return tiling_.find(tile_of_head(index));
  }
  [[nodiscard]] TW_INLINE QueryBlock block_in(SequenceRun run, Index index) const {
    index -= run.first_tile * heads_.value();
    const auto [head, tile] = run.has_shape_of(tiling_.whole_batch())
                                  ? whole_batch_.at(index)
                                  : order_of<PlainDivisor<Index>>(run).at(index);
    const auto place = head_order_.at(run, head);
    return {place.batch, static_cast<int>(place.head), tiling_.first_row(static_cast<int>(tile))};
  }

 private:
  using By = FastestDivisor<Index>;
  static constexpr int kTailWaves = 6;

  template <class RunBy>
  [[nodiscard]] TW_INLINE QueryOrder<Index, RunBy> order_of(SequenceRun run) const {
    return {run.sequences * heads_.value(), static_cast<Index>(run.tiles), tail_tiles_,
            holds_back_all_};
  }

  Tiling tiling_;
  By heads_;
  Divisor group_;
  Index size_ = 0;
  Index tail_tiles_ = 0;
  bool holds_back_all_ = false;
  HeadOrder<Index, By> head_order_;
  QueryOrder<Index, By> whole_batch_;
  Sequences sequences_;
};

// A persistent block's next tile, where there is no counter. Tiles are dealt to the blocks forwards
// and backwards in turn, so the block that has the longest of one wave gets the shortest of the
// next.
TW_INLINE unsigned dealt_after(unsigned index, unsigned blocks) {
  return 2 * (index / blocks + 1) * blocks - 1 - index;
}

// The keys that one block of a backward pass takes at a time.
struct KeyBlock {
  int batch;
  int kv_head;
  int first_key;
  int split = 0;
};

// Each split of a KV head counts as a head here.
template <class Index>
class KeyScheduler {
 public:
  KeyScheduler() = default;

  KeyScheduler(const Problem& problem, int tile_keys, int workers, int splits = 1)
      : tiling_(Tiling::of_keys(problem, tile_keys)),
        heads_(static_cast<Index>(problem.kv_heads) * splits),
        splits_(splits),
        size_(static_cast<Index>(count(problem, tile_keys) * splits)),
        band_(heads_in_band(problem, splits)),
        tail_tiles_(tiles_in_tail(problem, size_, workers)),
        head_order_(problem, heads_.value()),
        whole_batch_(order_of<By>(tiling_.whole_batch())) {}

  static std::int64_t count(const Problem& problem, int tile_keys) {
    return Tiling::of_keys(problem, tile_keys).size() * problem.kv_heads;
  }

  [[nodiscard]] TW_INLINE Index size() const { return size_; }

  TW_INLINE KeyBlock operator[](Index index) const {
    return block_in(tiling_.find(tile_of_head(index)), index);
  }

  // operator[] in parts, for a caller that has sorted the sequences into runs of its own.
  [[nodiscard]] TW_INLINE int tile_of_head(Index index) const {
    return static_cast<int>(heads_.divide(index).quotient);
  }
  [[nodiscard]] TW_INLINE KeyBlock block_in(SequenceRun run, Index index) const {
    index -= run.first_tile * heads_.value();
    const auto [head, tile] = run.has_shape_of(tiling_.whole_batch())
                                  ? whole_batch_.at(index)
                                  : order_of<PlainDivisor<Index>>(run).at(index);
    const auto place = head_order_.at(run, head);
    const auto [kv_head, split] = splits_.divide(place.head);
    return {place.batch, static_cast<int>(kv_head), tiling_.first_row(static_cast<int>(tile)),
            static_cast<int>(split)};
  }

 private:
  using By = FastestDivisor<Index>;

  // The tail is one wave of tiles, or all the tiles if they make at most two. Deterministic sums,
  // which wait for each other, always get two.
  static Index tiles_in_tail(const Problem& problem, Index size, Index workers) {
    if (problem.is_uniform()) return 0;
    return problem.deterministic || size <= 2 * workers ? 2 * workers : workers;
  }

  // As many as fit L2: Q and dO in 16 bits, and the dQ accumulator in 32.
  static Index heads_in_band(const Problem& problem, int splits) {
    const double head_bytes = (problem.queries + 1.0) * problem.group_size() *
                              (6 * problem.head_size + 2 * problem.value_size) / splits;
    // Tiles that wait on the dQ semaphore must start further apart, even at the price of L2 misses.
    const double band_bytes = problem.deterministic ? 32 << 20 : 8 << 20;
    return static_cast<Index>(clamped(band_bytes / head_bytes, 1.0, 64.0));
  }

  template <class RunBy>
  [[nodiscard]] TW_INLINE KeyOrder<Index, RunBy> order_of(SequenceRun run) const {
    return {run.sequences * heads_.value(), static_cast<Index>(run.tiles), tail_tiles_, band_};
  }

  Tiling tiling_;
  By heads_;
  By splits_;
  Index size_ = 0;
  Index band_ = 1;
  Index tail_tiles_ = 0;
  HeadOrder<Index, By> head_order_;
  KeyOrder<Index, By> whole_batch_;
};

}  // namespace tw
