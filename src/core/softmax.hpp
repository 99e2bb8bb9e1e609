// Online softmax over a stream of score fragments.
//
// A row keeps its max m and the sum of exp(scale * (s - m)). The textbook takes m to be the exact
// running maximum, but any m gives the same quotient so long as nothing overflows. With
// kLazyRescale (FlashAttention-4's conditional rescaling), m stays where it is until some score
// climbs so far above it that P would leave its type's range. The usual tile then needs no exact
// maximum, no shuffle between threads and no rescaling of the output accumulator.
//
// The price is that a row's largest weight is no longer exactly 1. Where it holds most of the row,
// as it often does in a trained model, its rounding adds a tenth to the output's error. So under
// Ceiling::kHigh each thread remembers its largest weight, and the output's divisor counts that one
// as rounded.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "core/fragment.hpp"
#include "core/numbers.hpp"

namespace tw {

// The softmax state of one row over some of its keys. Unlike an LSE, the pair loses nothing to
// rounding when the logits are huge.
template <class Real>
struct alignas(2 * sizeof(Real)) PartialState {
  Real row_max;
  Real row_sum;
};

// How large P may grow before the row max must rise.
enum class Ceiling : std::uint8_t {
  kLow,  // 2^8, which leaves a kernel room to scale P within fp16.
  // 2^15 in fp16. In bf16 it is 2^40, which logits with a standard deviation of 10 seldom reach,
  // and which leaves fp32 room for values up to 10^20. It takes a register for each row, and
  // a fragment that has largest().
  kHigh,
};

// Weight is the type that P is rounded to before the GEMM with V.
template <class Scores, class Weight = float, Ceiling kCeiling = Ceiling::kLow>
class OnlineSoftmax {
 public:
  using Real = typename Scores::Real;
  using Math = typename Scores::Math;
  using Rows = PerRow<Scores>;

  // What a tile did to the row maxima.
  struct Update {
    bool rescales;  // Whether the output accumulated so far must be multiplied by `rescale`.
    Rows rescale;   // Set only then.
    Rows shift;     // P = exp2(score * scale * log2(e) + shift)
  };

  struct Result {
    Real factor;  // Turns the accumulated row into the output.
    Real lse;
  };

  TW_INLINE explicit OnlineSoftmax(PartialState<Real> start) {
    for_each_row<Scores>([&](int r) TW_LAMBDA {
      row_max_[r] = start.row_max;
      row_sum_[r] = start.row_sum * kUnit;
      if constexpr (kCompensates) excess_[r] = 0;
      if constexpr (kTracksLargest) largest_[r] = 0;
    });
  }

  [[nodiscard]] TW_INLINE PartialState<Real> partial_state(int r) const {
    return {row_max_[r], row_sum(r) / kUnit};
  }

  // For a caller that divides by the row sum of partial_state: the factor that finish would add.
  [[nodiscard]] TW_INLINE Real rounding_gain(int r) const {
    const Real sum = row_sum(r);
    const Real gain = sum * Math::reciprocal(divisor(r, sum));
    return sum == 0 ? 1 : gain;
  }

  // The first half of a softmax step, which holds all of its branches. The logits are
  // scale * score, with scale > 0. It is one Real for all rows, or Rows.
  template <bool kFirstTile = false, class Scale>
  TW_INLINE void update_max(Scores& scores, const Scale& scale, Update& update) {
    const auto to_log2 = times_log2e(scale);
    update.rescales = true;
    if constexpr (Scores::kLazyRescale && !kFirstTile) {
      const auto bound_of = upper_bounds(scores);
      bool stays = true;
      for_each_row<Scores>([&](int r) TW_LAMBDA {
        update.shift[r] = shift_for(row_max_[r], to_log2[r]);
        stays &= max_holds(r, bound_of(r), to_log2[r]);
      });
      update.rescales = TW_RARELY(Scores::any(!stays));
    }
    if (update.rescales) {
      raise_maxima<kFirstTile>(scores, to_log2, update, [&](int r, Real top) TW_LAMBDA {
        return max_holds(r, top, to_log2[r]);
      });
    }
  }

  // The second half: replaces the scores by P, and adds that to the row sums.
  template <class Scale>
  TW_INLINE void exponentiate(Scores& scores, const Scale& scale, const Update& update) {
    const auto to_log2 = times_log2e(scale);
    Rows tile_sum{};
    if constexpr (kHasPasses) {
      scores.exponentiate(to_log2.value, update.shift.values, tile_sum.values);
    } else {
      for_each_element(scores, [&](Real& score, int r, int c) TW_LAMBDA {
        score = Math::exp2(score * to_log2[r] + update.shift[r]);
        tile_sum[r] = Scores::kLazyRescale && c == 0 ? score : tile_sum[r] + score;
      });
    }
    for_each_row<Scores>([&](int r) TW_LAMBDA {
      add_to_row_sum(r, tile_sum[r]);
      if constexpr (kTracksLargest) largest_[r] = scores.largest(r, largest_[r]);
    });
  }

  // Both halves for a tile after the first, with no search for the maximum. P goes to keep(P) at
  // once, and its row sums show afterwards whether a score was too high. In that rare case the
  // maxima are raised and keep is called again, so the scores stay in their registers until then.
  template <class Keep>
  TW_INLINE void speculate(Scores& scores, Real scale, Update& update, Keep keep) {
    static_assert(kTracksLargest);
    constexpr auto kMostWeight =
        static_cast<Real>(std::uint64_t{1} << static_cast<int>(kCeilingLog2));
    const Real to_log2 = scale * kLog2E<Real>;
    Rows tile_sum;
    const auto take_exponentials = [&]() TW_LAMBDA {
      Scores weights = scores;
      for_each_element(weights, [&](Real& x, int r, int c) TW_LAMBDA {
        // An explicit FMA, or the compiler would keep score * to_log2 live for the second call.
        x = Math::exp2(std::fma(x, to_log2, update.shift[r]));
        tile_sum[r] = c == 0 ? x : tile_sum[r] + x;
      });
      for_each_row<Scores>([&](int r) TW_LAMBDA { largest_[r] = weights.largest(r, largest_[r]); });
      keep(weights);
    };
    const auto fits = [&](int r, Real sum) TW_LAMBDA {
      return (sum <= kMostWeight) & (Math::abs(update.shift[r]) <= kLargestFusedShift);
    };
    for_each_row<Scores>([&](int r)
                             TW_LAMBDA { update.shift[r] = shift_for(row_max_[r], to_log2); });
    take_exponentials();
    bool stays = true;
    for_each_row<Scores>([&](int r) TW_LAMBDA { stays &= fits(r, tile_sum[r]); });
    update.rescales = TW_RARELY(Scores::any(!stays));
    if (update.rescales) {
      raise_maxima<false>(scores, SameForAll{to_log2}, update, [&](int r, Real) TW_LAMBDA {
        return fits(r, Scores::max_across_row(tile_sum[r]));
      });
      take_exponentials();
    }
    for_each_row<Scores>([&](int r) TW_LAMBDA { row_sum_[r] += tile_sum[r]; });
  }

  // The sum over all of row r's columns, for finish. It is 0 if the row saw no key.
  [[nodiscard]] TW_INLINE Real row_sum(int r) const { return Scores::sum_across_row(row_sum_[r]); }

  [[nodiscard]] TW_INLINE Result finish(int r, Real scale, Real sum, bool empty) const {
    const Real factor = Math::reciprocal(divisor(r, sum));
    const Real lse = Math::rounded_product(row_max_[r], scale) + Math::log(sum / kUnit);
    return {empty ? 0 : factor, empty ? -kInfinity<Real> : lse};
  }

  // The same with an attention sink: one more logit in the denominator. -inf changes nothing.
  [[nodiscard]] TW_INLINE Result finish(int r, Real scale, Real sum, bool empty, Real sink) const {
    const Real top = Math::rounded_product(row_max_[r], scale);
    const Real peak = larger(top, sink);
    // A GPU's exp2 flushes subnormal results, which a bf16 or fp32 output can still hold.
    const Real below = (top - peak) * kLog2E<Real>;
    const bool is_faint = below < -64;
    const Real keys_weight =
        Math::exp2(is_faint ? below + 64 : below) * (is_faint ? Real{0x1p-64} : 1);
    const Real sink_weight = Math::exp2((sink - peak) * kLog2E<Real>);
    const auto total = [&](Real keys)
                           TW_LAMBDA { return keys / kUnit * keys_weight + sink_weight; };
    const Real factor = keys_weight * Math::reciprocal(total(divisor(r, sum))) / kUnit;
    return {empty ? 0 : factor, empty ? sink : peak + Math::log(total(sum))};
  }

 private:
  static constexpr bool kHasPasses = requires { &Scores::exponentiate; };

  // Where the inputs are as wide as the accumulator, the row sums use Kahan summation. Otherwise
  // the many small terms that follow a large one would be lost.
  static constexpr bool kCompensates = sizeof(Weight) >= sizeof(Real);

  static constexpr bool kTracksLargest = sizeof(Weight) == 2 && kCeiling == Ceiling::kHigh;

  // A score equal to the row max has P = 1, and no P passes the ceiling. But e4m3 spans only 2^-9
  // to 448, so there that score has P = 2^6, with most of the range below it.
  static constexpr bool kNarrow = std::is_same_v<Weight, Float8>;
  static constexpr int kUnitLog2 = kNarrow ? 6 : 0;
  static constexpr Real kUnit = 1 << kUnitLog2;
  static constexpr Real kCeilingLog2 = [] {
    if (kNarrow) return 8.75;
    if (kCeiling == Ceiling::kLow) return 8.0;
    return std::is_same_v<Weight, BFloat16> ? 40.0 : 15.0;
  }();

  // In score * to_log2 + shift the FMA keeps the product exact, but the shift was rounded. Up to
  // this size their mismatch is below 2^-12; at 2^31 it would overflow the exponential.
  static constexpr Real kLargestFusedShift = 4096;

  struct SameForAll {
    Real value;
    TW_INLINE Real operator[](int) const { return value; }
  };

  TW_INLINE static SameForAll times_log2e(Real scale) { return {scale * kLog2E<Real>}; }
  TW_INLINE static Rows times_log2e(Rows scales) {
    for_each_row<Scores>([&](int r) TW_LAMBDA { scales[r] *= kLog2E<Real>; });
    return scales;
  }

  // A row takes this from either side of a warp-wide vote, depending on its neighbours. Left to
  // itself the compiler fuses the multiply-add on one side only, and the row's bits would differ.
  TW_INLINE static Real shift_for(Real row_max, Real to_log2) {
    return kNarrow ? std::fma(-row_max, to_log2, Real{kUnitLog2}) : -row_max * to_log2;
  }

  // The row sum, with each thread's largest weight as the GEMM with V saw it. All the threads that
  // share the row must call this together.
  [[nodiscard]] TW_INLINE Real divisor(int r, Real sum) const {
    if constexpr (kTracksLargest)
      sum += Scores::sum_across_row(Scores::template rounded<Weight>(largest_[r]) - largest_[r]);
    return sum;
  }

  TW_INLINE void add_to_row_sum(int r, Real term) {
    if constexpr (kCompensates) {
      term -= excess_[r];
      excess_[r] = ((row_sum_[r] + term) - row_sum_[r]) - term;
    }
    row_sum_[r] += term;
  }

  // For each row, the largest of this thread's scores and the row max.
  TW_INLINE Rows maxima(Scores& scores) const {
    Rows top = row_max_;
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

  // Whether row r's max can stay as it is for a tile whose scores reach `top`.
  [[nodiscard]] TW_INLINE bool max_holds(int r, Real top, Real to_log2) const {
    const Real shift = shift_for(row_max_[r], to_log2);
    const bool has_headroom = top * to_log2 + shift <= kCeilingLog2;
    const bool can_fuse = Math::abs(shift) <= kLargestFusedShift;
    return Scores::kLazyRescale & has_headroom & can_fuse;
  }

  // Raises each row's max to the exact maximum, unless holds(r, maximum). Deciding row by row keeps
  // a row's bits independent of the other rows whose vote led here.
  template <bool kFirstTile, class Factors, class Holds>
  TW_INLINE void raise_maxima(Scores& scores, Factors to_log2, Update& update, Holds holds) {
    Rows top = maxima(scores);
    bool any_unfused = !Scores::kLazyRescale;
    for_each_row<Scores>([&](int r) TW_LAMBDA {
      const Real maximum = Scores::max_across_row(top[r]);
      const bool stays = !kFirstTile && holds(r, maximum);
      const Real raised = stays ? row_max_[r] : maximum;
      const Real base = raised == -kInfinity<Real> ? 0 : raised;  // No key yet: avoid inf - inf.
      update.rescale[r] = kFirstTile ? 0 : Math::exp2((row_max_[r] - base) * to_log2[r]);
      if constexpr (kTracksLargest) largest_[r] = stays ? largest_[r] : 0;
      row_max_[r] = raised;
      row_sum_[r] *= update.rescale[r];
      if constexpr (kCompensates) excess_[r] *= update.rescale[r];
      const bool fused = Scores::kLazyRescale && Math::abs(base * to_log2[r]) <= kLargestFusedShift;
      update.shift[r] = fused ? shift_for(base, to_log2[r]) : kUnitLog2;
      top[r] = fused ? 0 : base;
      if constexpr (Scores::kLazyRescale) any_unfused |= !fused;
    });
    if (TW_RARELY(Scores::any(any_unfused))) {
      for_each_element(scores, [&](Real& score, int r, int) TW_LAMBDA { score -= top[r]; });
    }
  }

  Rows row_max_;
  Rows row_sum_;  // Of this thread's columns only, until finish.
  Rows excess_;   // With kCompensates: by how much rounding has made row_sum_ too large.
  Rows largest_;  // With kTracksLargest: this thread's largest P since the row max last rose.
};

}  // namespace tw
