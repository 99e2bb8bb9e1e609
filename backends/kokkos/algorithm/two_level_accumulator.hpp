// Two-level accumulation of the output, for fp32 and fp64 inputs, which have no wider accumulator.
//
// In one long sum, every term below half an ulp of an early large one is lost, and 131,072 keys can
// lose hundreds of ulps. So the accumulator's value is promoted to a second level every few tiles,
// and only the rounding error of that addition stays behind. Small terms then meet a small sum.
#pragma once

#include <type_traits>
#include <utility>

#include "core/fragment.hpp"

namespace tw::kokkos {

template <class Element>
inline constexpr bool kHasSecondLevel = sizeof(Element) >= 4;

// Where the second level is: in Tiles::second_level(block), or else in the thread's own memory. In
// a GPU's registers it would leave no room to interleave the chains of matrix instructions, and
// only an index that the compiler cannot know keeps it out of them.
template <class Tiles>
class SecondLevel {
 public:
  TW_INLINE auto& of(Tiles& /*tiles*/, int /*block*/, int unknown) { return places_[unknown & 1]; }

 private:
  static_assert(Tiles::kMostBlocks == 1);
  std::remove_reference_t<decltype(std::declval<Tiles>().output(0))> places_[2];
};

template <class Tiles>
  requires requires(Tiles tiles) { tiles.second_level(0); }
class SecondLevel<Tiles> {
 public:
  TW_INLINE decltype(auto) of(Tiles& tiles, int block, int /*unknown*/) {
    return tiles.second_level(block);
  }
};

// The bookkeeping for one block of rows. `low` is the output accumulator, and `high` the second
// level, which is not read before the first promotion.
template <class Scores>
class TwoLevelAccumulator {
 public:
  // When `low` is rescaled. `high` catches up at the next promotion.
  TW_INLINE void rescale(const PerRow<Scores>& factors) {
    if (empty_) return;
    for_each_row<Scores>([&](int r) TW_LAMBDA { pending_[r] *= factors[r]; });
  }

  template <class Output>
  TW_INLINE void promote(Output&& low, Output&& high) {
    for_each_element(low, [&](Real& x, int r, int c) TW_LAMBDA {
      const Real earlier = empty_ ? 0 : high(r, c) * pending_[r];
      const Real sum = earlier + x;
      high(r, c) = sum;
      x = Scores::Math::abs(sum) < kInfinity<Real> ? (earlier - sum) + x : 0;  // Fast2Sum
    });
    for_each_row<Scores>([&](int r) TW_LAMBDA { pending_[r] = 1; });
    empty_ = false;
  }

  // Leaves the whole sum in `low`.
  template <class Output>
  TW_INLINE void restore(Output&& low, Output&& high) const {
    if (empty_) return;
    for_each_element(low, [&](Real& x, int r, int c) TW_LAMBDA { x += high(r, c) * pending_[r]; });
  }

 private:
  using Real = typename Scores::Real;

  PerRow<Scores> pending_;
  bool empty_ = true;
};

}  // namespace tw::kokkos
