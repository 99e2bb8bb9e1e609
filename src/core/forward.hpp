// The mathematics of the forward pass around its two GEMMs, S = Q K and O += P V. Every backend
// does exactly this to its fragments; backends differ only in how they multiply and move tiles.
#pragma once

#include "core/cell_scores.hpp"
#include "core/dropout.hpp"
#include "core/scores.hpp"
#include "core/softmax.hpp"

namespace tw {

// What turns the rows of the output accumulator into the output.
template <class Fragment>
struct OutputScales {
  PerRow<Fragment> factor;
  // The row saw no key, so its output is 0 even if it accumulated NaN. A factor of 0 does not say
  // so: a sink far above the scores gives that too, and a NaN in V must then reach the output.
  PerRow<Fragment, bool> empty;

  // For v_scale, which may be any value.
  TW_INLINE void multiply(typename Fragment::Real gain) {
    for_each_row<Fragment>([&](int r) TW_LAMBDA { factor[r] = empty[r] ? 0 : factor[r] * gain; });
  }
};

// The rows of one fragment, across all their key tiles. Element is q's type. Without kModified
// the problem must have plain scores.
//
// Functions that take `scales` serve fp8, where each KV head has its own; the others use the
// problem's.
template <class Element, class Scores, bool kModified, Ceiling kCeiling = Ceiling::kLow>
class RowState {
 public:
  using Real = typename Scores::Real;
  using Update = typename OnlineSoftmax<Scores, Element, kCeiling>::Update;

  TW_INLINE RowState() : softmax_({-kInfinity<Real>, 0}) {}
  TW_INLINE explicit RowState(PartialState<Real> combined) : softmax_(combined) {}

  // In place of finish, for a KV split.
  [[nodiscard]] TW_INLINE PartialState<Real> partial_state(int r) const {
    return softmax_.partial_state(r);
  }

  // Turns a tile of S into P. The caller then applies `update` to its output accumulator.
  // With kSparse, the problem may have a block mask.
  template <bool kSparse = false>
  TW_INLINE void softmax_step(Scores& scores, const TypedProblem<Real>& problem,
                              const Sequence& sequence, Tile tile, TileCoord at, Update& update) {
    to_logits(scores, problem, problem.scales, sequence, tile, at);
    if constexpr (kSparse) mask_by_cells(scores, problem.cells, at);
    update_max(scores, problem.scales, update);
    exponentiate(scores, problem, problem.scales, at, update);
  }

  // The three parts of softmax_step, for a kernel that waits for a GEMM between two of them.
  TW_INLINE static void to_logits(Scores& scores, const TypedProblem<Real>& problem,
                                  const ScoreScales<Real>& scales, const Sequence& sequence,
                                  Tile tile, TileCoord at) {
    if constexpr (kModified) {
      cap_scores(scores, scales, [](Real, int, int) TW_LAMBDA {});
      modify_scores<Element>(scores, problem, scales, sequence.q_offset, at);
    }
    mask_by_row(scores, sequence, tile, at);
  }

  template <bool kFirstTile = false>
  TW_INLINE void update_max(Scores& scores, const ScoreScales<Real>& scales, Update& update) {
    softmax_.template update_max<kFirstTile>(scores, scales.softmax, update);
  }

  TW_INLINE void exponentiate(Scores& scores, const TypedProblem<Real>& problem,
                              const ScoreScales<Real>& scales, TileCoord at, const Update& update) {
    softmax_.exponentiate(scores, scales.softmax, update);
    if constexpr (kModified) {
      if (TW_RARELY(scales.modifiers & kDropoutModifier)) drop_weights(scores, problem.dropout, at);
    }
  }

  // In place of the last two parts, with any dropout left to `keep`: see OnlineSoftmax::speculate.
  template <class Keep>
  TW_INLINE void speculate(Scores& scores, const ScoreScales<Real>& scales, Update& update,
                           Keep keep) {
    softmax_.speculate(scores, scales.softmax, update, keep);
  }

  // Writes the LSE. Of the threads that hold parts of a row, one passes writes_lse.
  [[nodiscard]] TW_INLINE OutputScales<Scores> finish(const TypedProblem<Real>& problem,
                                                      const Sequence& sequence, TileCoord at,
                                                      bool writes_lse) const {
    return finish(problem, problem.scales, sequence, at, writes_lse);
  }

  [[nodiscard]] TW_INLINE OutputScales<Scores> finish(const TypedProblem<Real>& problem,
                                                      const ScoreScales<Real>& scales,
                                                      const Sequence& sequence, TileCoord at,
                                                      bool writes_lse) const {
    OutputScales<Scores> result;
    PerRow<Scores> sums;
    PerRow<Scores> lses;
    // A row that is not in use is empty, whatever scores it was given.
    for_each_row<Scores>([&](int r) TW_LAMBDA {
      sums[r] = softmax_.row_sum(r);
      const bool unused = at.row + Scores::row_offset(r) >= sequence.queries;
      const bool saw_no_key = sums[r] == 0;
      result.empty[r] = unused | saw_no_key;
    });
    const auto finish_rows = [&](auto... sink) TW_LAMBDA {
      for_each_row<Scores>([&](int r) TW_LAMBDA {
        const auto [factor, lse] =
            softmax_.finish(r, scales.softmax, sums[r], result.empty[r], sink...);
        result.factor[r] = kModified ? factor * problem.dropout_gain : factor;
        lses[r] = lse;
      });
    };
    if (TW_RARELY(problem.sinks)) {
      finish_rows(static_cast<Real>(*problem.sinks.template at<const float>(0, at.head)));
    } else {
      finish_rows();
    }
    if (problem.lse) {
      for_each_row<Scores>([&](int r) TW_LAMBDA {
        const int row = at.row + Scores::row_offset(r);
        const Interval owned = sequence.query_rows;
        if (writes_lse && row < owned.size())
          *problem.lse.template at<Real>(at.batch, at.head, owned.begin + row) = lses[r];
      });
    }
    return result;
  }

 private:
  OnlineSoftmax<Scores, Element, kCeiling> softmax_;
};

template <class Output, class Scales>
TW_INLINE void clear_empty_rows(Output& output, const Scales& scales) {
  bool any_empty = false;
  for_each_row<Output>([&](int r) TW_LAMBDA { any_empty |= scales.empty[r]; });
  if (TW_RARELY(Output::any(any_empty))) {
    for_each_element(output, [&](auto& x, int r, int) TW_LAMBDA { x = scales.empty[r] ? 0 : x; });
  }
}

// Applies OutputScales to the output accumulator.
template <class Output, class Scales>
TW_INLINE void normalise(Output& output, const Scales& scales) {
  clear_empty_rows(output, scales);
  scale_rows(output, scales.factor);
}

}  // namespace tw
