// A range of rows, keys or heads.
#pragma once

#include "core/portability.hpp"

namespace tw {

// With lengths up to this, a row or key index plus any clamped window fits in an int.
inline constexpr int kMaxLength = 1 << 29;

// [begin, end). Empty whenever end <= begin.
struct Interval {
  int begin = 0;
  int end = 0;

  [[nodiscard]] TW_INLINE constexpr bool empty() const { return end <= begin; }
  [[nodiscard]] TW_INLINE constexpr int size() const { return larger(end - begin, 0); }
  [[nodiscard]] TW_INLINE constexpr Interval within(Interval other) const {
    return {larger(begin, other.begin), smaller(end, other.end)};
  }
  TW_INLINE constexpr Interval operator+(int shift) const { return {begin + shift, end + shift}; }
  TW_INLINE constexpr Interval operator-(int shift) const { return *this + -shift; }
  [[nodiscard]] TW_INLINE constexpr bool contains(Interval part) const {
    return begin <= part.begin && part.end <= end;
  }
};

}  // namespace tw
