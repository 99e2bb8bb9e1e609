// What one block does at a time in a backward pass: a key tile, against the rows of its split.
#pragma once

#include <type_traits>

#include "core/cell_walks.hpp"
#include "core/scheduler.hpp"
#include "cuda/backward/workspace.hpp"

namespace tw::cuda {

// In deterministic mode, a key tile adds to a tile of dQ once its semaphore has reached `after`,
// and then raises that by `step`. The first has nothing to wait for.
struct Turn {
  unsigned after;
  unsigned step;
};

// With kSparse, the problem may have a block mask. With kRotates, Backward::rotates_walks applies.
template <int kQueryTile, int kKeyTile, bool kSparse, bool kRotates = false>
struct KeyJob {
  using DenseWalk = std::conditional_t<kRotates, RotatedWalk<kQueryTile>, GroupWalk<kQueryTile>>;
  using Walk = std::conditional_t<kSparse, SparseGroupWalk<kQueryTile>, DenseWalk>;
  static_assert(!kSparse || kKeyTile <= 2 * kCellSide);

  int batch;
  int kv_head;
  int result_head;  // Of dK and dV: see QuerySplits::result_head.
  int first_key;
  Walk walk;
  Sequence sequence;
  Interval holes;  // The keys for which a key mask must be read.

  TW_INLINE static KeyJob of(const Backward& pass, KeyBlock block) {
    const QuerySplits& splits = pass.splits;
    Sequence sequence = pass.sequence(block.batch);
    const Interval holes = pass.workspace.kept_keys().trim(sequence, block.batch);
    const Interval keys = Interval{0, kKeyTile} + block.first_key;
    const auto walk = [&]() TW_LAMBDA {
      const auto dense = GroupWalk<kQueryTile>::of(
          sequence, splits.heads_of(pass.problem, block.kv_head, block.split), keys,
          splits.rows_of(block.split));
      if constexpr (kSparse) {
        return Walk(pass.problem.cells, block.batch, keys, dense);
      } else if constexpr (kRotates) {
        return TW_RARELY(pass.rotates_walks) ? Walk::in_phase(dense, sequence, keys)
                                             : Walk::unrotated(dense);
      } else {
        return dense;
      }
    };
    return {block.batch,
            block.kv_head,
            splits.result_head(block.kv_head, block.split),
            block.first_key,
            walk(),
            sequence,
            holes};
  }

  // The keys that may be read. The tile's others must be read as zeros.
  [[nodiscard]] TW_INLINE Interval live_keys(const Problem& problem) const {
    if constexpr (kSparse) {
      return sequence.keys.within(
          walk.live_keys(problem.cells, batch, Interval{0, kKeyTile} + first_key));
    } else {
      return sequence.keys;
    }
  }

  // The rows for which `count` keys, from the tile's nth on, need no mask but the block mask.
  [[nodiscard]] TW_INLINE Interval unmasked_rows(int nth, int count) const {
    const Interval keys = Interval{nth, nth + count} + first_key;
    return keys.within(holes).empty() ? sequence.rows_seeing_all(keys) : Interval{};
  }

  [[nodiscard]] TW_INLINE Workspace::Place place(HeadTile at) const {
    return {batch, at.head, sequence.query_rows.begin, at.first_row};
  }

  // All key tiles walk the query tiles in the same order, so each follows just behind the last.
  [[nodiscard]] TW_INLINE Turn turn(const Problem& problem, HeadTile at) const {
    const int lowest = sequence.keys_seen_by(at.first_row).begin;
    const int own = first_key / kKeyTile;
    if constexpr (kSparse) {
      if (const CellMap& map = problem.cells) {
        const int previous = previous_key_tile<kKeyTile>(map, map.mask_of(batch, at.head),
                                                         at.first_row, lowest, first_key);
        return {static_cast<unsigned>(previous + 1), static_cast<unsigned>(own - previous)};
      }
    }
    return {static_cast<unsigned>(own - lowest / kKeyTile), 1};
  }
};

}  // namespace tw::cuda
