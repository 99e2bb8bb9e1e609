// Decoding: a few queries against many keys. Two techniques keep the memory system busy.
//
//   GQA packing   The query heads that share a KV head become rows of one tile, so that the cache
//                 is read once for all of them.
//   Split-KV      (Flash-Decoding.) A sequence's keys are divided among several blocks. Each leaves
//                 a partial state and an unnormalised output, which a second launch combines.
//
// plan/routing.cpp chooses both, by one rule for every backend.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/divisor.hpp"
#include "core/forward.hpp"

namespace tw {

// One row of a GQA-packed tile. Tokens are the slow axis, and the group's heads the fast one.
struct GqaRow {
  int token;
  int head;

  TW_INLINE static GqaRow of(const Problem& problem, int kv_head, int row) {
    const int group = problem.group_size();
    return {row / group, kv_head * group + row % group};
  }
};

// How a sequence's keys are split. The host fixes only the rule, so the splits follow the length
// that the device finds, under graph replay too.
class KvSplits {
 public:
  KvSplits() = default;  // One split.

  // A sequence gets `usual` splits so long as their size stays within `sizes`. A longer one gets
  // more, up to `most`. Sizes are multiples of `key_tile`, which is a power of two.
  KvSplits(int usual, int most, Interval sizes, int key_tile)
      : usual_(usual), most_(most), sizes_(sizes), key_tile_(key_tile) {}

  // Only a bound, for a kernel that splits by a rule of its own.
  static KvSplits up_to(int most) { return {1, most, {1, kMaxLength}, 1}; }

  [[nodiscard]] TW_INLINE int usual() const { return usual_.value(); }
  [[nodiscard]] TW_INLINE int most() const { return most_.value(); }

  // At least 1, even of no keys.
  [[nodiscard]] TW_INLINE int count(Interval keys) const {
    return larger(ceil_div(keys.size(), size(keys)), 1);
  }

  // The keys of one split.
  [[nodiscard]] TW_INLINE Interval keys_of(Interval keys, int split) const {
    return (Interval{0, size(keys)} + (keys.begin + split * size(keys))).within(keys);
  }

 private:
  [[nodiscard]] TW_INLINE int size(Interval keys) const {
    const auto part = [&](const Divisor& count) TW_LAMBDA {
      return (count.divide(keys.size() + count.value() - 1).quotient + key_tile_ - 1) & -key_tile_;
    };
    return larger(clamped(part(usual_), sizes_.begin, sizes_.end), part(most_));
  }

  Divisor usual_, most_;
  Interval sizes_{1, 1};  // Both ends are included.
  int key_tile_ = 1;
};

// How a serving kernel splits under batch_invariant: by the sequence's own keys and rows alone.
struct InvariantSplits {
  static constexpr int kKeys = 1024;  // No split is longer, until one of the limits below is met.
  static constexpr int kMost = 32;
  // The workspace must have room for every sequence's partial results, so each gets only so many
  // rows of them. A sequence with more rows of its own has less need of splits.
  static constexpr int kMostPartials = 2048;

  // `rows` are those of all heads.
  TW_INLINE static int count(int keys, int rows) {
    const int room = smaller(kMostPartials / larger(rows, 1), int{kMost});
    return larger(smaller(ceil_div(keys, kKeys), room), 1);
  }
};

// How a launch that decodes divides its work.
struct DecodeTiling {
  int tokens = 0;     // The most queries that it takes of a sequence; 0 if it does not decode.
  int tile_rows = 0;  // Of GQA-packed rows.
  int row_tiles = 0;  // For each KV head of each sequence.
  KvSplits splits;

  // Before the keys are split.
  [[nodiscard]] TW_INLINE std::int64_t tiles(const Problem& problem) const {
    return std::int64_t{problem.batch} * problem.kv_heads * row_tiles;
  }
};

// Where each split of one row leaves its partial state and its unnormalised output.
template <class Real>
struct SplitKvRow {
  static constexpr int kHeader = 4;

  Real* data;
  int stride;  // In Reals, from one split to the next.

  static int stride_for(int value_size) { return kHeader + ceil_div(value_size, 4) * 4; }

  [[nodiscard]] TW_INLINE PartialState<Real>& state(int split) const {
    return *reinterpret_cast<PartialState<Real>*>(data + split * stride);
  }
  // Aligned to 16 bytes.
  [[nodiscard]] TW_INLINE Real* output(int split) const { return data + split * stride + kHeader; }
};

// A SplitKvRow for each row that a launch decodes.
template <class Real>
class SplitKvWorkspace {
 public:
  SplitKvWorkspace() = default;

  SplitKvWorkspace(const Problem& problem, const DecodeTiling& tiling, void* memory)
      : data_(static_cast<Real*>(memory)),
        heads_(problem.heads),
        tokens_(tiling.tokens),
        splits_(tiling.splits.most()),
        stride_(SplitKvRow<Real>::stride_for(problem.value_size)) {}

  static std::size_t bytes(const Problem& problem, const DecodeTiling& tiling) {
    if (tiling.splits.most() == 1) return 0;
    const SplitKvWorkspace layout(problem, tiling, nullptr);
    return layout.offset(problem.batch, {0, 0}) * sizeof(Real);
  }

  [[nodiscard]] TW_INLINE SplitKvRow<Real> of(int batch, GqaRow row) const {
    return {data_ + offset(batch, row), stride_};
  }

 private:
  [[nodiscard]] TW_INLINE std::int64_t offset(int batch, GqaRow row) const {
    return ((std::int64_t{batch} * heads_ + row.head) * tokens_ + row.token) * splits_ * stride_;
  }

  Real* data_ = nullptr;
  int heads_ = 0;
  int tokens_ = 0;
  int splits_ = 1;
  int stride_ = 0;
};

// The factor that rebases a partial state's sum and output on `row_max`, the largest max of the
// states that are being combined. `scale` is ScoreScales::softmax.
template <class Math, class Real>
TW_INLINE Real weight_of(PartialState<Real> state, Real row_max, Real scale) {
  const Real base = row_max == -kInfinity<Real> ? 0 : row_max;
  return Math::exp2((state.row_max - base) * (scale * kLog2E<Real>));
}

// Combines the states of `count` disjoint sets of keys, and calls add(i, weight) with the weight
// that the output of set i has in the combined output.
template <class Math, class Real, class StateOf, class Add>
TW_INLINE PartialState<Real> combine_states(int count, Real scale, StateOf state_of, Add add) {
  PartialState<Real> combined{-kInfinity<Real>, 0};
  for (int i = 0; i < count; ++i)
    combined.row_max = Math::max(combined.row_max, state_of(i).row_max);
  for (int i = 0; i < count; ++i) {
    const PartialState<Real> state = state_of(i);
    const Real weight = weight_of<Math>(state, combined.row_max, scale);
    combined.row_sum += weight * state.row_sum;
    add(i, weight);
  }
  return combined;
}

// The fragment of a thread that holds one row's whole state.
template <class RealType, class MathType>
struct LoneRow {
  using Real = RealType;
  using Math = MathType;
  static constexpr int kRows = 1;

  TW_INLINE static constexpr int row_offset(int) { return 0; }
  TW_INLINE static Real sum_across_row(Real x) { return x; }
};

// RowState::finish for a row whose splits have been combined.
template <class Math, class Real>
TW_INLINE OutputScales<LoneRow<Real, Math>> finish_combined(PartialState<Real> combined,
                                                            const TypedProblem<Real>& problem,
                                                            const Sequence& sequence, int batch,
                                                            GqaRow row, bool writes_lse) {
  const RowState<Real, LoneRow<Real, Math>, true> state(combined);
  return state.finish(problem, sequence, {batch, row.head, row.token, 0}, writes_lse);
}

}  // namespace tw
