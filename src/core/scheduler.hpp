// Tile schedulers: the order in which blocks take the query tiles, or the key tiles, of a call.
//
// Two aims conflict. The tiles of one head should run together, so that the K and V that they
// stream come from L2; and the longest tiles should run first, so that all SMs finish together. But
// only the end of the order decides how evenly they finish. Each SequenceRun of a Tiling is ordered
// by itself, since any of them may be the last that has much work.
#pragma once

#include <cstdint>

#include "core/split_q.hpp"
#include "core/tiling.hpp"

namespace tw {

// Numbers the heads of a run of sequences. Those that read the same part of a bias come together,
// so that they share it in L2.
template <class Index>
class HeadOrder {
 public:
  HeadOrder() = default;
  HeadOrder(const Problem& problem, Index heads)
      : heads_(heads), batch_first_(problem.bias && problem.bias.batch_stride == 0) {}

  struct Place {
    int batch;
    Index head;
  };

  [[nodiscard]] TW_INLINE Index heads() const { return heads_; }  // Of one sequence.

  [[nodiscard]] TW_INLINE Place at(SequenceRun run, Index nth) const {
    const Index inner = batch_first_ ? run.sequences : heads_;
    const Index quotient = nth / inner;
    const Index remainder = nth - quotient * inner;
    return {run.batch + static_cast<int>(batch_first_ ? remainder : quotient),
            batch_first_ ? quotient : remainder};
  }

 private:
  Index heads_ = 1;
  bool batch_first_ = false;
};

// The query rows that one block takes at a time.
struct QueryBlock {
  int batch;
  int head;
  int first_row;
};

// Heads go one at a time, each from its last query tile to its first. Under a causal mask the last
// few heads hold back their shorter half of the tiles, which then end the order, longest first.
//
// Index is 32 bits on a GPU, where 64-bit division is a subroutine.
template <class Index>
class QueryScheduler {
 public:
  QueryScheduler() = default;

  // `workers` blocks run at once. Sequences with fewer than `min_queries` are a later launch's.
  QueryScheduler(const Problem& problem, int tile_rows, int workers, int min_queries = 0)
      : tiling_(Tiling::of_queries(problem, tile_rows)),
        order_(problem, problem.heads),
        tail_tiles_(problem.window_right == kUnbounded && !problem.cells
                        ? 0
                        : kTailWaves * static_cast<Index>(workers)),
        min_queries_(min_queries) {}

  static std::int64_t count(const Problem& problem, int tile_rows) {
    return Tiling::of_queries(problem, tile_rows).size() * problem.heads;
  }

  [[nodiscard]] TW_INLINE Index size() const {
    return static_cast<Index>(tiling_.size()) * order_.heads();
  }

  TW_INLINE QueryBlock operator[](Index index) const { return block_in(run_of(index), index); }

  // A sequence that a later launch decodes appears to have no queries. This launch then writes all
  // its rows as empty, which takes care of its padding, and the later one writes those in use.
  [[nodiscard]] TW_INLINE Sequence sequence(const Problem& problem, int batch) const {
    return Sequence::of(problem, batch, min_queries_);
  }

  // Whether a block has nothing to write: it lies past its sequence's rows, or those are so few
  // that the launch that decodes writes them all.
  [[nodiscard]] TW_INLINE bool is_idle(const Problem& problem, QueryBlock block) const {
    const int rows = rows_owned(problem.packed_queries, block.batch, problem.queries).size();
    return block.first_row >= rows || rows < min_queries_;
  }

  // operator[] in parts, for a caller that has sorted the sequences into runs of its own.
  [[nodiscard]] TW_INLINE int tile_of_head(Index index) const {
    return static_cast<int>(index / order_.heads());
  }
  [[nodiscard]] TW_INLINE SequenceRun run_of(Index index) const {
    return tiling_.find(tile_of_head(index));
  }
  [[nodiscard]] TW_INLINE QueryBlock block_in(SequenceRun run, Index index) const {
    const Index tiles = run.tiles;
    const Index heads = run.sequences * order_.heads();
    index -= run.first_tile * order_.heads();
    Index head = index / tiles;
    Index rank = index % tiles;  // Counted from a head's last tile, which may be its longest.
    if ((heads - 1 - head) * tiles < tail_tiles_) {
      const Index tail_heads = smaller(ceil_div(tail_tiles_, tiles), heads);
      const Index leading_heads = heads - tail_heads;
      const Index long_tiles = tiles / 2;
      const Index in_tail = index - leading_heads * tiles;
      const bool held_back = in_tail >= tail_heads * long_tiles;
      head = leading_heads + (held_back ? in_tail % tail_heads : in_tail / long_tiles);
      rank = held_back ? in_tail / tail_heads : in_tail % long_tiles;
    }
    const auto place = order_.at(run, head);
    return {place.batch, static_cast<int>(place.head),
            tiling_.first_row(static_cast<int>(tiles - 1 - rank))};
  }

 private:
  static constexpr int kTailWaves = 6;

  Tiling tiling_;
  HeadOrder<Index> order_;
  Index tail_tiles_ = 0;
  int min_queries_ = 0;
};

// The keys that one block of a backward pass takes at a time.
struct KeyBlock {
  int batch;
  int kv_head;
  int first_key;
  int split = 0;
};

// For the backward pass. Heads go in bands whose Q, dO and dQ fit L2, and the heads of a band are
// interleaved, first key tile first. So under a causal mask the longest tiles lead, and two tiles
// that add to the same rows of dQ start a little apart, always in the order of their keys.
template <class Index>
class KeyScheduler {
 public:
  KeyScheduler() = default;

  KeyScheduler(const Problem& problem, int tile_keys, int workers, int splits = 1)
      : tiling_(Tiling::of_keys(problem, tile_keys)),
        splits_(splits),
        order_(problem, static_cast<Index>(problem.kv_heads) * splits) {
    // Q and dO in 16 bits, and the dQ accumulator in 32.
    const double head_bytes = (problem.queries + 1.0) * problem.group_size() *
                              (6 * problem.head_size + 2 * problem.value_size) / splits;
    // Tiles that wait on the dQ semaphore must start further apart, even at the price of L2 misses.
    const double band_bytes = problem.deterministic ? 32 << 20 : 8 << 20;
    const Index tail_waves = problem.deterministic ? 2 : 1;
    band_ = static_cast<Index>(clamped(band_bytes / head_bytes, 1.0, 64.0));
    tail_tiles_ = problem.is_uniform() ? 0 : tail_waves * static_cast<Index>(workers);
  }

  static std::int64_t count(const Problem& problem, int tile_keys) {
    return Tiling::of_keys(problem, tile_keys).size() * problem.kv_heads;
  }

  [[nodiscard]] TW_INLINE Index size() const {
    return static_cast<Index>(tiling_.size()) * order_.heads();
  }

  TW_INLINE KeyBlock operator[](Index index) const {
    const SequenceRun run = tiling_.find(static_cast<int>(index / order_.heads()));
    const Index tiles = run.tiles;
    const Index heads = run.sequences * order_.heads();
    // The last band is wide enough to fill the tail with short tiles.
    const Index fewest_in_tail = smaller(ceil_div(tail_tiles_, tiles), heads);
    const Index leading_heads = (heads - fewest_in_tail) / band_ * band_;
    index -= run.first_tile * order_.heads();
    const Index first = smaller(index / tiles / band_ * band_, leading_heads);
    const Index width = first < leading_heads ? band_ : heads - leading_heads;
    const Index within = index - first * tiles;
    const Index head = first + within % width;
    const auto place = order_.at(run, head);
    return {place.batch, static_cast<int>(place.head / splits_),
            tiling_.first_row(static_cast<int>(within / width)),
            static_cast<int>(place.head % splits_)};
  }

 private:
  Tiling tiling_;
  Index splits_ = 1;
  HeadOrder<Index> order_;  // Each split of a head counts as one.
  Index band_ = 1;
  Index tail_tiles_ = 0;
};

}  // namespace tw
