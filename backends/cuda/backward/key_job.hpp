// What one block does at a time in a backward pass: a key tile, against every row that sees it.
#pragma once

#include "core/key_tiles.hpp"
#include "core/scheduler.hpp"
#include "cuda/backward/workspace.hpp"

namespace tw::cuda {

template <int kQueryTile, int kKeyTile>
struct KeyJob {
  int batch;
  int kv_head;
  int first_key;
  GroupWalk<kQueryTile> walk;
  Sequence sequence;

  TW_INLINE static KeyJob of(const Problem& problem, KeyBlock block) {
    const Sequence sequence = Sequence::of(problem, block.batch);
    const Interval heads = Interval{0, problem.group_size()} + block.kv_head * problem.group_size();
    return {block.batch, block.kv_head, block.first_key,
            GroupWalk<kQueryTile>::of(sequence, heads, Interval{0, kKeyTile} + block.first_key),
            sequence};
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
