// The library's conversions and elementary functions against independent ones.

#include <cmath>

#include "catch.hpp"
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
