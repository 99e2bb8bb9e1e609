// The library's conversions and elementary functions against independent ones.

#include <cmath>

#include "catch.hpp"
#include "core/divisor.hpp"
#include "core/math.hpp"
#include "support/array.hpp"

TEMPLATE_TEST_CASE("Every 16-bit value converts, and every tie rounds to even", "", tw::Half,
                   tw::BFloat16) {
  const auto type = static_cast<tw_dtype>(tw::kDTypeOf<TestType>);
  const auto value_of = [](unsigned bits) {
    return tw::widen(TestType{static_cast<std::uint16_t>(bits)});
  };
  CHECK(value_of(1) == support::smallest_of(type));
  CHECK(tw::kLowestOf<TestType> == support::lowest_of(type));
  CHECK(std::isnan(tw::widen(tw::narrow<TestType>(std::nanf("")))));

  int wrong = 0;
  unsigned bits = 0;
  for (; std::isfinite(value_of(bits)); ++bits) {
    const float value = value_of(bits);
    const float spacing =
        std::isfinite(value_of(bits + 1)) ? value_of(bits + 1) - value : value - value_of(bits - 1);
    const float tie = value + spacing / 2;
    wrong += tw::narrow<TestType>(value).bits != bits || spacing <= 0 ||
             value_of(bits | 0x8000U) != -value;
    for (const float x :
         {value, std::nextafter(tie, 0.0F), tie, std::nextafter(tie, HUGE_VALF), -tie, 2 * value}) {
      wrong += tw::widen(tw::narrow<TestType>(x)) != support::round_to(type, x);
    }
  }
  CHECK(wrong == 0);
  CHECK(value_of(bits - 1) == -support::lowest_of(type));
  CHECK(std::isnan(value_of(bits + 1)));
}

TEST_CASE("Every e4m3 value converts, every tie rounds to even, and the rest saturate") {
  const auto value_of = [](unsigned bits) {
    return tw::widen(tw::Float8{static_cast<std::uint8_t>(bits)});
  };
  const auto bits_of = [](float x) { return tw::narrow<tw::Float8>(x).bits; };
  int wrong = 0;
  for (unsigned bits = 0; bits < 127; ++bits) {
    // The format's definition: 4 bits of exponent, biased by 7, and 3 of fraction.
    const double fraction = (bits % 8) / 8.0;
    const int exponent = static_cast<int>(bits / 8);
    const double value = exponent == 0 ? fraction / 64 : std::ldexp(1 + fraction, exponent - 7);
    wrong += value_of(bits) != value || value_of(bits | 0x80U) != -value;
    wrong += bits_of(value_of(bits)) != bits || bits_of(-value_of(bits)) != (bits | 0x80U);
    if (bits == 126) continue;
    const float tie = (value_of(bits) + value_of(bits + 1)) / 2;
    wrong += bits_of(std::nextafter(tie, 0.0F)) != bits || bits_of(tie) != bits + bits % 2 ||
             bits_of(std::nextafter(tie, HUGE_VALF)) != bits + 1;
  }
  // Every exponent of a float, and every pattern of the leading bits of its fraction.
  for (std::uint32_t high = 0; high < 65536; ++high) {
    const auto x = tw::bit_cast<float>(high << 16);
    const float found = value_of(bits_of(x));
    wrong += std::isnan(x) ? !std::isnan(found) : found != support::round_to(TW_FLOAT8_E4M3, x);
  }
  CHECK(wrong == 0);
  CHECK(value_of(bits_of(HUGE_VALF)) == 448);
  CHECK(std::isnan(value_of(0x7F)));
  CHECK(std::isnan(value_of(0xFF)));
}

TEMPLATE_TEST_CASE("exp2 and tanh are within a few ulps", "", float, double) {
  using Math = tw::ExactMath<TestType>;
  constexpr long double kEpsilon = std::numeric_limits<TestType>::epsilon();
  long double exp2_error = 0;
  long double tanh_error = 0;
  for (int i = 1; i < 100000; ++i) {
    const auto x = static_cast<TestType>(-i * 1.21e-3);
    const auto y = static_cast<TestType>(std::exp2(i * 4e-4 - 30) * (i % 2 == 0 ? 1 : -1));
    exp2_error =
        std::max(exp2_error, std::abs(Math::exp2(x) / std::exp2(static_cast<long double>(x)) - 1));
    tanh_error =
        std::max(tanh_error, std::abs(Math::tanh(y) / std::tanh(static_cast<long double>(y)) - 1));
  }
  CHECK(exp2_error <= kEpsilon);
  CHECK(tanh_error <= 4 * kEpsilon);

  const TestType infinity = tw::kInfinity<TestType>;
  const TestType nan = std::numeric_limits<TestType>::quiet_NaN();
  CHECK(Math::exp2(0) == 1);
  CHECK(Math::exp2(-infinity) == 0);
  CHECK(Math::tanh(-infinity) == -1);
  CHECK(std::isnan(Math::exp2(nan)));
  CHECK(std::isnan(Math::tanh(nan)));
}

TEST_CASE("A Divisor agrees with division on both sides of its multiples") {
  constexpr int kLargest = std::numeric_limits<int>::max();
  int wrong = 0;
  for (std::int64_t value = 1; value <= kLargest; value += 1 + value / 300) {
    const tw::Divisor divisor(static_cast<int>(value));
    for (const std::int64_t multiple :
         {value, 7 * value, kLargest / value * value, std::int64_t{kLargest}}) {
      if (multiple > kLargest) continue;
      for (const std::int64_t dividend : {multiple - 1, multiple}) {
        const auto [quotient, remainder] = divisor.divide(static_cast<int>(dividend));
        wrong += quotient != dividend / value || remainder != dividend % value;
      }
    }
  }
  CHECK(wrong == 0);
  CHECK(tw::Divisor().divide(kLargest).quotient == kLargest);
}
