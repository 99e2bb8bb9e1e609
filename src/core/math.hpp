// The elementary functions of softmax to full precision, with no branch and no call in exp2 or
// tanh, so that a compiler vectorises loops over them for any instruction set.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "core/numbers.hpp"

namespace tw {

template <class Real>
class ExactMath {
 public:
  // For x up to the type's largest exponent. Results below its normal range become 0.
  TW_INLINE static Real exp2(Real x) {
    const auto [power, excess] = split_exp2(x);
    return power * excess + power;
  }

  // Through exp(2x) - 1, which keeps the relative precision of small arguments.
  TW_INLINE static Real tanh(Real x) {
    const auto [power, excess] = split_exp2(clamped<Real>(x, -20, 20) * (2 * kLog2E<Real>));
    const Real grown = power * excess + (power - 1);
    return grown / (grown + 2);
  }

  TW_INLINE static Real log(Real x) { return std::log(x); }
  TW_INLINE static Real abs(Real x) { return std::fabs(x); }
  TW_INLINE static Real max(Real a, Real b) { return larger(a, b); }
  TW_INLINE static Real reciprocal(Real x) { return 1 / x; }

  // A product that the compiler will not fuse into a following addition.
  TW_INLINE static Real rounded_product(Real a, Real b) {
    const volatile Real product = a * b;
    return product;
  }

  template <class T>
  TW_INLINE static auto widen(T x) {
    return tw::widen(x);
  }

 private:
  static constexpr bool kSingle = std::is_same_v<Real, float>;
  using Bits = std::conditional_t<kSingle, std::uint32_t, std::uint64_t>;
  static constexpr int kMantissaBits = kSingle ? 23 : 52;
  static constexpr int kBias = kSingle ? 127 : 1023;
  static constexpr int kDegree = kSingle ? 7 : 13;  // Truncation stays under a tenth of an ulp.

  struct Split {
    Real power;   // 2^round(x)
    Real excess;  // 2^(x - round(x)) - 1
  };

  TW_INLINE static Split split_exp2(Real x) {
    // Adding this rounds x to an integer and leaves its biased exponent in the low bits.
    constexpr auto kRounder = static_cast<Real>((Bits{3} << (kMantissaBits - 1)) + kBias);
    x = larger(x, static_cast<Real>(-kBias));
    const Real rounded = x + kRounder;
    const Real fraction = x - (rounded - kRounder);
    return {bit_cast<Real>(bit_cast<Bits>(rounded) << kMantissaBits),
            fraction * taylor_from<1>(fraction)};
  }

  // ln(2)^n / n!
  TW_INLINE static constexpr double coefficient(int n) {
    double value = 1;
    for (int i = 1; i <= n; ++i) value *= std::numbers::ln2 / i;
    return value;
  }

  template <int kTerm>
  TW_INLINE static Real taylor_from(Real fraction) {
    constexpr auto kCoefficient = static_cast<Real>(coefficient(kTerm));
    if constexpr (kTerm == kDegree) {
      return kCoefficient;
    } else {
      return taylor_from<kTerm + 1>(fraction) * fraction + kCoefficient;
    }
  }
};

}  // namespace tw
