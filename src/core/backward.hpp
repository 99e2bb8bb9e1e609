// The mathematics of the backward pass between its GEMMs. With S = Q K and dP = dO V:
//
//   P  = exp(logit(S) - lse)          dV = P dO
//   dS = P (dP - delta)               dK = scale dS Q,  dQ = scale dS K
//
// where a row's delta is dO.O - d_lse. So no row needs a reduction across its keys, and any tile
// can be worked on by itself, in either orientation.
#pragma once

#include "core/cell_scores.hpp"
#include "core/dropout.hpp"
#include "core/scores.hpp"

namespace tw {

// All that a tile needs to know of one of its rows. A preprocessing pass computes it.
template <class Real>
struct RowTerms {
  Real shift = -kInfinity<Real>;  // Minus the LSE. It is in base 2, unless there may be a bias.
  Real delta = 0;
  std::uint64_t dropout_state = 0;
  Real d_sink = 0;  // The row's term in the gradient of its head's sink.

  // For any row at or after 0. `out_dot` is the row's dO.O, and is ignored if the row is not in
  // use. Whatever a row that sees nothing holds, its weights and gradients come out as 0.
  template <class Math>
  TW_INLINE static RowTerms of(const Problem& problem, const Sequence& sequence, int batch,
                               int head, int row, Real out_dot, bool may_have_bias) {
    RowTerms terms;
    if (row >= sequence.query_rows.size()) return terms;
    const int stored = sequence.query_rows.begin + row;
    const Real lse = *problem.lse.at<const Real>(batch, head, stored);
    if (lse == -kInfinity<Real>) return terms;
    const Real delta = (row < sequence.queries ? out_dot : 0) -
                       (problem.d.lse ? *problem.d.lse.at<const Real>(batch, head, stored) : 0);
    if (problem.d.sinks) {
      const Real sink = *problem.sinks.at<const float>(0, head);
      terms.d_sink = -delta * Math::exp2((sink - lse) * kLog2E<Real>);
    }
    if (sequence.keys_seen_by_any({row, row + 1}).empty()) return terms;
    terms.shift = may_have_bias ? -lse : -lse * kLog2E<Real>;
    terms.delta = delta;
    if (problem.dropout.threshold != 0) {
      terms.dropout_state =
          dropout_row_state(dropout_head_state(problem.dropout, batch, head), row);
    }
    return terms;
  }
};

// Whether dS is wanted for dQ and dK, or for the bias. The two differ only under a softcap, which
// comes before the bias.
enum class GradientTarget : std::uint8_t { kOperands, kBias };

// Turns S into P and dP into dS, in place. Afterwards dV still lacks the factor dropout_gain, and
// dK and dQ lack typed_scale.
//
//   rows           has shift(r), delta(r) and dropout_state(r): the RowTerms of the fragment's rows
//   mask()         applies mask_by_row or mask_by_column to the scores, if the tile needs it
//   wait_for_dp()  is called before dP is first touched, so that its GEMM can run until then
//   skipped        the modifiers that are known to leave this tile as it is
//
// Rows of q, k, v and dO that cannot matter must have entered the GEMMs as zeros.
template <class Element, ModifierSet kCompiled, GradientTarget kTarget = GradientTarget::kOperands,
          class Scores, class Rows, class Mask, class WaitForDp>
TW_INLINE void differentiate_scores(Scores& scores, Scores& gradients, const Rows& rows,
                                    const TypedProblem<typename Scores::Real>& problem,
                                    int q_offset, TileCoord at, Mask mask, WaitForDp wait_for_dp,
                                    unsigned skipped = 0) {
  using Real = typename Scores::Real;
  using Math = typename Scores::Math;
  constexpr ModifierSet kSet = kCompiled;
  const ScoreScales<Real> scales =
      problem.scales.with_modifiers(kSet.narrow(problem.scales.modifiers & ~skipped));
  const bool drops = (scales.modifiers & kDropoutModifier) != 0;
  const auto to_logits = [&]() TW_LAMBDA {
    modify_scores<Element>(scores, problem, scales, q_offset, at);
    mask();
  };
  const auto weight_of = [&](Real score, int r) TW_LAMBDA {
    if constexpr (kCompiled.may_have(kBiasModifier)) {
      // Under a huge bias, rounding can leave a logit far above its row's LSE.
      return Math::exp2(smaller<Real>(score * scales.softmax + rows.shift(r), 0) * kLog2E<Real>);
    } else {
      return Math::exp2(score * (scales.softmax * kLog2E<Real>)+rows.shift(r));
    }
  };

  if constexpr (!kSet.may_have(kSoftcapModifier)) {
    to_logits();
    for_each_element(scores,
                     [&](Real& score, int r, int) TW_LAMBDA { score = weight_of(score, r); });
    wait_for_dp();
    if constexpr (kSet.may_have(kDropoutModifier)) {
      if (drops) {
        return for_each_element(gradients, [&](Real& gradient, int r, int c) TW_LAMBDA {
          const bool kept = is_kept(rows.dropout_state(r), at.key + Scores::column_offset(c),
                                    problem.dropout.threshold);
          const Real weight = scores(r, c);
          gradient = weight * ((kept ? gradient : 0) * problem.dropout_gain - rows.delta(r));
          scores(r, c) = kept ? weight : 0;
        });
      }
    }
    for_each_element(gradients, [&](Real& gradient, int r, int c) TW_LAMBDA {
      gradient = scores(r, c) * (gradient - rows.delta(r));
    });
  } else {
    // No registers are left to keep tanh beside P, so its derivative goes into dP at once.
    constexpr bool kAlwaysCapped = (kSet.always & kSoftcapModifier) != 0;
    const auto state_of = [&](int r) TW_LAMBDA { return rows.dropout_state(r); };
    const auto through_cap = [&](Real tanh, int r, int c) TW_LAMBDA {
      if constexpr (kTarget == GradientTarget::kOperands) gradients(r, c) *= 1 - tanh * tanh;
    };
    if constexpr (kAlwaysCapped) cap_scores(scores, scales, [](Real, int, int) TW_LAMBDA {});
    wait_for_dp();
    if constexpr (kSet.may_have(kDropoutModifier)) {
      if (TW_RARELY(drops))
        drop_elements(gradients, problem.dropout, state_of, at.key, problem.dropout_gain);
    }
    for_each_element(gradients,
                     [&](Real& gradient, int r, int) TW_LAMBDA { gradient -= rows.delta(r); });
    if constexpr (kAlwaysCapped) {
      for_each_element(scores, through_cap);
    } else {
      cap_scores(scores, scales, through_cap);
    }
    to_logits();
    for_each_element(scores, [&](Real& score, int r, int c) TW_LAMBDA {
      score = weight_of(score, r);
      gradients(r, c) *= score;
    });
    if constexpr (kSet.may_have(kDropoutModifier) && kTarget == GradientTarget::kOperands) {
      if (TW_RARELY(drops)) drop_elements(scores, problem.dropout, state_of, at.key);
    }
  }
}

}  // namespace tw
