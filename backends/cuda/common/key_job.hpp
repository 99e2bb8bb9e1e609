// What one block does at a time in a backward pass: a tile of keys, against every row that sees it.
#pragma once

#include "core/schedule.hpp"
#include "cuda/common/workspace.hpp"

namespace tw::cuda {

// One tile of rows of one head.
struct Step {
  int head;
  int first_row;
};

// Steps go from the last rows to the first, and through a group's heads at each. The key tiles of
// a head then start together and keep pace, whatever their lengths: they share their loads, and in
// deterministic mode each follows just behind the one before.
template <int kRowTile, int kKeyTile>
struct KeyJob {
  int batch;
  int kv_head;
  int first_key;
  Interval heads;
  Interval rows;  // Those that see any of its keys. The others must be read as zeros.
  Sequence sequence;

  TW_INLINE static KeyJob of(const Problem& problem, KeyBlock block) {
    const Sequence sequence = Sequence::of(problem, block.batch);
    const int first_head = block.kv_head * problem.group_size();
    return {block.batch,
            block.kv_head,
            block.first_key,
            {first_head, first_head + problem.group_size()},
            sequence.rows_seeing_any({block.first_key, block.first_key + kKeyTile}),
            sequence};
  }

  [[nodiscard]] TW_INLINE int steps() const {
    return rows.empty() ? 0
                        : ((rows.end - 1) / kRowTile - rows.begin / kRowTile + 1) * heads.size();
  }
  [[nodiscard]] TW_INLINE Step first_step() const {
    return {heads.begin, (rows.end - 1) / kRowTile * kRowTile};
  }
  [[nodiscard]] TW_INLINE Step after(Step step) const { return after(step, heads); }
  TW_INLINE static Step after(Step step, Interval heads) {
    return step.head + 1 < heads.end ? Step{step.head + 1, step.first_row}
                                     : Step{heads.begin, step.first_row - kRowTile};
  }

  [[nodiscard]] TW_INLINE Workspace::Place place(Step step) const {
    return {batch, step.head, sequence.query_rows.begin, step.first_row};
  }

  // How many key tiles come before this one in the step's sums.
  [[nodiscard]] TW_INLINE unsigned turn(Step step) const {
    return first_key / kKeyTile - sequence.keys_seen_by(step.first_row).begin / kKeyTile;
  }
};

}  // namespace tw::cuda
