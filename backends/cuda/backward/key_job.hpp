// What one block does at a time in a backward pass: a key tile, against the rows of its split.
#pragma once

#include "core/key_tiles.hpp"
#include "core/scheduler.hpp"
#include "cuda/backward/workspace.hpp"

namespace tw::cuda {

template <int kQueryTile, int kKeyTile>
struct KeyJob {
  int batch;
  int kv_head;
  int result_head;  // Of dK and dV: see QuerySplits::result_head.
  int first_key;
  GroupWalk<kQueryTile> walk;
  Sequence sequence;
  Interval holes;  // The keys for which a key mask must be read.

  TW_INLINE static KeyJob of(const Backward& pass, KeyBlock block) {
    const QuerySplits& splits = pass.splits;
    Sequence sequence = Sequence::of(pass.problem, block.batch);
    const Interval holes = pass.workspace.kept_keys().trim(sequence, block.batch);
    return {block.batch,
            block.kv_head,
            splits.result_head(block.kv_head, block.split),
            block.first_key,
            GroupWalk<kQueryTile>::of(
                sequence, splits.heads_of(pass.problem, block.kv_head, block.split),
                Interval{0, kKeyTile} + block.first_key, splits.rows_of(block.split)),
            sequence,
            holes};
  }

  // The rows for which `count` keys, from the tile's nth on, need no mask.
  [[nodiscard]] TW_INLINE Interval unmasked_rows(int nth, int count) const {
    const Interval keys = Interval{nth, nth + count} + first_key;
    return keys.within(holes).empty() ? sequence.rows_seeing_all(keys) : Interval{};
  }

  [[nodiscard]] TW_INLINE Workspace::Place place(HeadTile at) const {
    return {batch, at.head, sequence.query_rows.begin, at.first_row};
  }

  // How many key tiles add to this query tile's dQ before this one does, in deterministic mode.
  // All of them walk the query tiles in the same order, so each follows just behind the last.
  [[nodiscard]] TW_INLINE unsigned rank(HeadTile at) const {
    return first_key / kKeyTile - sequence.keys_seen_by(at.first_row).begin / kKeyTile;
  }
};

}  // namespace tw::cuda
