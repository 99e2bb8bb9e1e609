// Division by a number that the host knows. A GPU has no divider: it takes some thirty instructions
// for what this does in three.
#pragma once

#include <bit>
#include <cstdint>

#include "core/portability.hpp"

namespace tw {

class Divisor {
 public:
  Divisor() = default;  // 1

  // The multiplier is 2^(32 + shift) / value, rounded up, less its leading bit.
  explicit Divisor(int value)
      : value_(larger(value, 1)),
        shift_(32 - std::countl_zero(static_cast<std::uint32_t>(value_ - 1))),
        multiplier_(static_cast<std::uint32_t>((std::uint64_t{1} << (32 + shift_)) / value_ + 1)) {}

  [[nodiscard]] TW_INLINE int value() const { return value_; }

  struct Result {
    int quotient;
    int remainder;
  };

  // For a dividend that is not negative.
  [[nodiscard]] TW_INLINE Result divide(int dividend) const {
    const auto wide = static_cast<std::uint32_t>(dividend);
    const auto high = static_cast<std::uint32_t>(std::uint64_t{wide} * multiplier_ >> 32);
    const auto quotient = static_cast<int>((high + wide) >> shift_);
    return {quotient, dividend - quotient * value_};
  }

 private:
  int value_ = 1;
  int shift_ = 0;
  std::uint32_t multiplier_ = 1;
};

}  // namespace tw
