// The checks themselves must be able to fail.

#include "support/oracle.hpp"

#include <cmath>
#include <numbers>

#include "catch.hpp"

namespace {

using support::Index;

// Two keys with logits 0 and 1 and values 2 and 6, solved by hand.
support::Attention solved() {
  support::Attention attention({.type = TW_FLOAT32, .keys = 2, .head_size = 1});
  attention.q.fill(1);
  attention.k.generate([](const Index& i) { return i[1]; });
  attention.v.generate([](const Index& i) { return 2 + 4 * i[1]; });
  attention.out.fill((2 + 6 * std::numbers::e) / (1 + std::numbers::e));
  attention.lse.fill(std::log(1 + std::numbers::e));
  return attention;
}

}  // namespace

TEST_CASE("The oracle accepts a result worked out by hand") {
  const support::Accuracy accuracy = check_accuracy(solved());
  CHECK(accuracy.violation.empty());
  CHECK(accuracy.rows == 1);
}

TEST_CASE("The oracle rejects small errors, NaN and infinity") {
  const double factor = GENERATE(1 + 1e-5, std::nan(""), HUGE_VAL);
  const auto [name, member] = GENERATE(std::pair{"out", &support::Attention::out},
                                       std::pair{"lse", &support::Attention::lse});
  support::Attention attention = solved();
  (attention.*member).fill((attention.*member).get({}) * factor);
  CHECK(check_accuracy(attention).violation.starts_with(name));
}

TEST_CASE("A write beside the elements is noticed") {
  const std::int64_t column = GENERATE(-1, 3, 4);
  support::Array array(TW_FLOAT16, {2, 3}, support::Layout::kSlice);
  array.fill(1);
  CHECK(array.only_elements_changed());
  array.set({0, 0, 0, column}, 0);
  CHECK_FALSE(array.only_elements_changed());
}
