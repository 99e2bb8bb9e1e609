// Online softmax over a stream of score fragments.
//
// A row keeps a reference score m and the sum of exp(scale * (s - m)). The textbook takes m to be
// the running maximum, but any m gives the same quotient, so long as nothing overflows. With
// kLazyRescale, m stays where it is until some score climbs 2^8 above it. The usual tile then
// needs no exact maximum, no exchange between threads and no rescaling of the output.
#pragma once

#include <cmath>
#include <type_traits>

#include "core/fragment.hpp"
#include "core/numbers.hpp"

namespace tw {

// What some of a row's keys add to its denominator. Unlike an LSE, this loses nothing to rounding
// when the logits are huge.
template <class Real>
struct alignas(2 * sizeof(Real)) Share {
  Real reference;
  Real sum;
};

// Weight is the type that the weights are rounded to afterwards.
template <class Scores, class Weight = float>
class OnlineSoftmax {
 public:
  using Real = typename Scores::Real;
  using Math = typename Scores::Math;
  using Rows = PerRow<Scores>;

  struct Result {
    Real factor;  // Turns the accumulated row into the output.
    Real lse;
  };

  TW_INLINE explicit OnlineSoftmax(Share<Real> start) {
    for_each_row<Scores>([&](int r) TW_LAMBDA {
      reference_[r] = start.reference;
      sum_[r] = start.sum * kUnit;
    });
  }

  [[nodiscard]] TW_INLINE Share<Real> share(int r) const {
    return {reference_[r], Scores::sum_across_row(sum_[r]) / kUnit};
  }

  // Replaces scores by weights; the logits are scale * score, with scale > 0. If it returns true,
  // what was accumulated from earlier tiles must be multiplied by `rescale`. `pause`, if
  // given, is called after the last branch and before the exponentials.
  template <bool kFirstTile = false, class... Pause>
  TW_INLINE bool absorb(Scores& scores, Real scale, Rows& rescale, Pause... pause) {
    const Real to_log2 = scale * kLog2E<Real>;
    Rows shift;
    bool moves = true;
    if constexpr (Scores::kLazyRescale && !kFirstTile) {
      const auto bound_of = upper_bounds(scores);
      bool stays = true;
      for_each_row<Scores>([&](int r) TW_LAMBDA {
        shift[r] = shift_for(reference_[r], to_log2);
        stays &= reference_holds(r, bound_of(r), to_log2);
      });
      moves = TW_RARELY(Scores::any(!stays));
    }
    if (moves) {
      move_references<kFirstTile>(scores, to_log2, shift, rescale, [&](int r, Real top) TW_LAMBDA {
        return reference_holds(r, top, to_log2);
      });
    }

    (pause(), ...);

    Rows tile_sum{};
    if constexpr (kHasPasses) {
      scores.exponentiate(to_log2, shift.values, tile_sum.values);
    } else {
      for_each_element(scores, [&](Real& score, int r, int c) TW_LAMBDA {
        score = Math::exp2(score * to_log2 + shift[r]);
        tile_sum[r] = Scores::kLazyRescale && c == 0 ? score : tile_sum[r] + score;
      });
    }
    for_each_row<Scores>([&](int r) TW_LAMBDA { sum_[r] += tile_sum[r]; });
    return moves;
  }

  // As absorb, for a tile after the first, but with no search for high scores. The weights go to
  // keep(weights) at once, and their sums show afterwards whether any passed the ceiling. If so it
  // is all done again, so the scores must stay in their registers until then.
  template <class Keep>
  TW_INLINE bool speculate(Scores& scores, Real scale, Rows& rescale, Keep keep) {
    static_assert(Scores::kLazyRescale && !kNarrow);
    constexpr Real kCeiling = 1 << static_cast<int>(kCeilingLog2);
    const Real to_log2 = scale * kLog2E<Real>;
    Rows shift;
    Rows tile_sum;
    const auto weigh = [&]() TW_LAMBDA {
      Scores weights = scores;
      for_each_element(weights, [&](Real& x, int r, int c) TW_LAMBDA {
        // Fused by name, or the compiler would keep the products for the second call.
        x = Math::exp2(std::fma(x, to_log2, shift[r]));
        tile_sum[r] = c == 0 ? x : tile_sum[r] + x;
      });
      keep(weights);
    };
    const auto fits = [&](int r, Real sum) TW_LAMBDA {
      return (sum <= kCeiling) & (Math::abs(shift[r]) <= kLargestFusedShift);
    };
    for_each_row<Scores>([&](int r) TW_LAMBDA { shift[r] = shift_for(reference_[r], to_log2); });
    weigh();
    bool stays = true;
    for_each_row<Scores>([&](int r) TW_LAMBDA { stays &= fits(r, tile_sum[r]); });
    const bool moves = TW_RARELY(Scores::any(!stays));
    if (moves) {
      move_references<false>(scores, to_log2, shift, rescale, [&](int r, Real) TW_LAMBDA {
        return fits(r, Scores::max_across_row(tile_sum[r]));
      });
      weigh();
    }
    for_each_row<Scores>([&](int r) TW_LAMBDA { sum_[r] += tile_sum[r]; });
    return moves;
  }

  // Closes row r. A row that is not `in_use` is empty, whatever it absorbed.
  [[nodiscard]] TW_INLINE Result finish(int r, Real scale, bool in_use) const {
    const Real gathered = Scores::sum_across_row(sum_[r]);
    const Real factor = Math::reciprocal(gathered);
    const Real lse = Math::rounded_product(reference_[r], scale) + Math::log(gathered / kUnit);
    const bool empty = !in_use | (gathered == 0);
    return {empty ? 0 : factor, empty ? -kInfinity<Real> : lse};
  }

  // The same with one more logit in the denominator. A sink of -inf changes nothing.
  [[nodiscard]] TW_INLINE Result finish(int r, Real scale, bool in_use, Real sink) const {
    const Real sum = Scores::sum_across_row(sum_[r]) / kUnit;
    if (!in_use || sum == 0) return {0, sink};
    const Real top = Math::rounded_product(reference_[r], scale);
    const Real peak = larger(top, sink);
    const Real share = Math::exp2((top - peak) * kLog2E<Real>);
    const Real total = sum * share + Math::exp2((sink - peak) * kLog2E<Real>);
    return {share * Math::reciprocal(total) / kUnit, peak + Math::log(total)};
  }

 private:
  static constexpr bool kHasPasses = requires { &Scores::exponentiate; };

  // The reference weighs 1 and no weight passes 2^8, well inside fp16. But fp8 spans only 2^-9 to
  // 448, so there the reference weighs 2^6, to leave most of that range below it.
  static constexpr bool kNarrow = std::is_same_v<Weight, Float8>;
  static constexpr int kUnitLog2 = kNarrow ? 6 : 0;
  static constexpr Real kUnit = 1 << kUnitLog2;
  static constexpr Real kCeilingLog2 = kNarrow ? 8.75 : 8;

  // In score * to_log2 + shift the product is exact but the shift is rounded. Up to this size the
  // difference is below 2^-12; at 2^31 it would overflow the exponential.
  static constexpr Real kLargestFusedShift = 4096;

  TW_INLINE static Real shift_for(Real reference, Real to_log2) {
    return kNarrow ? kUnitLog2 - reference * to_log2 : -reference * to_log2;
  }

  // Of this thread's scores and the references.
  TW_INLINE Rows maxima(Scores& scores) const {
    Rows top = reference_;
    if constexpr (kHasPasses) {
      scores.raise_to_maxima(top.values);
    } else {
      for_each_element(
          scores, [&](Real score, int r, int) TW_LAMBDA { top[r] = Math::max(top[r], score); });
    }
    return top;
  }

  TW_INLINE auto upper_bounds(Scores& scores) const {
    if constexpr (kHasPasses) {
      return [top = maxima(scores)](int r) TW_LAMBDA { return top[r]; };
    } else {
      return [&scores](int r) TW_LAMBDA { return scores.upper_bound(r); };
    }
  }

  // Whether row r's reference can serve a tile whose scores reach `top`.
  [[nodiscard]] TW_INLINE bool reference_holds(int r, Real top, Real to_log2) const {
    const Real shift = shift_for(reference_[r], to_log2);
    const bool has_headroom = top * to_log2 + shift <= kCeilingLog2;
    const bool can_fuse = Math::abs(shift) <= kLargestFusedShift;
    return Scores::kLazyRescale & has_headroom & can_fuse;
  }

  // Raises each reference to the true maximum, unless it holds(r, maximum). So a row's bits never
  // depend on the rows that it votes with.
  template <bool kFirstTile, class Holds>
  TW_INLINE void move_references(Scores& scores, Real to_log2, Rows& shift, Rows& rescale,
                                 Holds holds) {
    Rows top = maxima(scores);
    bool any_unfused = !Scores::kLazyRescale;
    for_each_row<Scores>([&](int r) TW_LAMBDA {
      const Real maximum = Scores::max_across_row(top[r]);
      const Real moved = !kFirstTile && holds(r, maximum) ? reference_[r] : maximum;
      const Real base = moved == -kInfinity<Real> ? 0 : moved;  // Nothing seen: avoid inf - inf.
      rescale[r] = kFirstTile ? 0 : Math::exp2((reference_[r] - base) * to_log2);
      reference_[r] = moved;
      sum_[r] *= rescale[r];
      const bool fused = Scores::kLazyRescale && Math::abs(base * to_log2) <= kLargestFusedShift;
      shift[r] = fused ? shift_for(base, to_log2) : kUnitLog2;
      top[r] = fused ? 0 : base;
      if constexpr (Scores::kLazyRescale) any_unfused |= !fused;
    });
    if (TW_RARELY(Scores::any(any_unfused))) {
      for_each_element(scores, [&](Real& score, int r, int) TW_LAMBDA { score -= top[r]; });
    }
  }

  Rows reference_;
  Rows sum_;  // This thread's columns only, until finish.
};

}  // namespace tw
