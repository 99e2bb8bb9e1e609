// The mathematics of the forward pass between and after its two products. Every backend does
// exactly this to its fragments; they differ only in how they multiply and move tiles.
#pragma once

#include "core/dropout.hpp"
#include "core/scores.hpp"
#include "core/softmax.hpp"

namespace tw {

// The rows of one fragment, across all their key tiles. Element is q's type. Without kModified
// the problem must have plain scores.
template <class Element, class Scores, bool kModified>
class RowState {
 public:
  using Real = typename Scores::Real;
  using Rows = PerRow<Scores>;

  TW_INLINE RowState() : softmax_({-kInfinity<Real>, 0}) {}
  TW_INLINE explicit RowState(Share<Real> gathered) : softmax_(gathered) {}

  // In place of finish, where other keys of these rows are visited elsewhere.
  [[nodiscard]] TW_INLINE Share<Real> share(int r) const { return softmax_.share(r); }

  // Turns q.k into weights for the product with v. `tile` and `unmasked` are as in hide_unseen.
  // If it returns true, the output so far must be multiplied by `rescale`.
  template <bool kFirstTile = false>
  TW_INLINE bool weigh(Scores& scores, const TypedProblem<Real>& problem, const Sequence& sequence,
                       Interval tile, Interval unmasked, Corner at, Rows& rescale) {
    return weigh<kFirstTile>(scores, problem, problem.scales, sequence, tile, unmasked, at,
                             rescale);
  }

  // The same with other scales than the problem's, which finish must then be given too. `pause` is
  // as in OnlineSoftmax::absorb.
  template <bool kFirstTile = false, class... Pause>
  TW_INLINE bool weigh(Scores& scores, const TypedProblem<Real>& problem,
                       const ScoreScales<Real>& scales, const Sequence& sequence, Interval tile,
                       Interval unmasked, Corner at, Rows& rescale, Pause... pause) {
    modify(scores, problem, scales, sequence, at);
    hide_unseen(scores, sequence, tile, unmasked, at);
    const bool moved =
        softmax_.template absorb<kFirstTile>(scores, scales.softmax, rescale, pause...);
    if constexpr (kModified) {
      if (TW_RARELY(scales.steps & kDropoutStep)) drop_weights(scores, problem.dropout, at);
    }
    return moved;
  }

  // Likewise by OnlineSoftmax::speculate, for a problem with no dropout.
  template <class Pause, class Keep>
  TW_INLINE bool speculate(Scores& scores, const TypedProblem<Real>& problem,
                           const ScoreScales<Real>& scales, const Sequence& sequence, Interval tile,
                           Interval unmasked, Corner at, Rows& rescale, Pause pause, Keep keep) {
    modify(scores, problem, scales, sequence, at);
    hide_unseen(scores, sequence, tile, unmasked, at);
    pause();
    return softmax_.speculate(scores, scales.softmax, rescale, keep);
  }

  // Gives the factors that turn the accumulated rows into the output; 0 for an empty row. Of the
  // threads that share a row, one passes writes_lse.
  [[nodiscard]] TW_INLINE Rows finish(const TypedProblem<Real>& problem, const Sequence& sequence,
                                      Corner at, bool writes_lse) const {
    return finish(problem, problem.scales, sequence, at, writes_lse);
  }

  [[nodiscard]] TW_INLINE Rows finish(const TypedProblem<Real>& problem,
                                      const ScoreScales<Real>& scales, const Sequence& sequence,
                                      Corner at, bool writes_lse) const {
    Rows factors;
    Rows lses;
    const auto close_rows = [&](auto... sink) TW_LAMBDA {
      for_each_row<Scores>([&](int r) TW_LAMBDA {
        const bool in_use = at.row + Scores::row_offset(r) < sequence.queries;
        const auto [factor, lse] = softmax_.finish(r, scales.softmax, in_use, sink...);
        factors[r] = kModified ? factor * problem.dropout_gain : factor;
        lses[r] = lse;
      });
    };
    if (TW_RARELY(problem.sinks)) {
      close_rows(static_cast<Real>(*problem.sinks.template at<const float>(0, at.head)));
    } else {
      close_rows();
    }
    if (problem.lse) {
      for_each_row<Scores>([&](int r) TW_LAMBDA {
        const int row = at.row + Scores::row_offset(r);
        const Interval owned = sequence.query_rows;
        if (writes_lse && row < owned.size())
          *problem.lse.template at<Real>(at.batch, at.head, owned.begin + row) = lses[r];
      });
    }
    return factors;
  }

 private:
  TW_INLINE static void modify(Scores& scores, const TypedProblem<Real>& problem,
                               const ScoreScales<Real>& scales, const Sequence& sequence,
                               Corner at) {
    if constexpr (kModified) {
      cap_scores(scores, scales, [](Real, int, int) TW_LAMBDA {});
      modify_scores<Element>(scores, problem, scales, sequence.q_offset, at);
    }
  }

  OnlineSoftmax<Scores, Element> softmax_;
};

// An empty row, whose factor from RowState::finish is 0, may have accumulated NaN.
template <class Output, class Factors>
TW_INLINE void clear_empty_rows(Output& output, const Factors& factors) {
  bool any_empty = false;
  for_each_row<Output>([&](int r) TW_LAMBDA { any_empty |= factors[r] == 0; });
  if (TW_RARELY(Output::any(any_empty))) {
    for_each_element(output, [&](auto& x, int r, int) TW_LAMBDA { x = factors[r] == 0 ? 0 : x; });
  }
}

// Applies those factors.
template <class Output, class Factors>
TW_INLINE void normalise(Output& output, const Factors& factors) {
  clear_empty_rows(output, factors);
  scale_rows(output, factors);
}

}  // namespace tw
