#include "support/statistics.hpp"

#include <algorithm>
#include <cmath>
#include <sstream>

namespace support::reference {
namespace {

// The bias may lie this many standard errors from its systematic part. With the error estimated
// from kFewestRows rows, chance exceeds that once in a million checks.
constexpr double kStandardErrors = 6;
constexpr double kFewestRows = 32;

void hold(const std::string& tensor, const char* measure, double found, double limit, double ratio,
          Accuracy& accuracy) {
  accuracy.margins.push_back({tensor + ' ' + measure, ratio});
  if (ratio <= 1 || !accuracy.violation.empty()) return;
  std::ostringstream text;
  text << tensor << " has a relative " << measure << " of " << found << "; expected at most "
       << limit;
  accuracy.violation = text.str();
}

}  // namespace

bool has_random_operands(const Attention& a) {
  return std::ranges::all_of(std::array{&a.q, &a.k, &a.v, &a.d_out, &a.d_lse},
                             [](const Array* array) { return !*array || array->is_random(); });
}

void ErrorStatistics::add_row(Span found, Span exact, Noise noise) {
  double errors = 0;
  double values = 0;
  double products = 0;
  for (std::size_t c = 0; c < exact.size(); ++c) {
    errors += square(found[c] - exact[c]);
    values += square(exact[c]);
    products += (found[c] - exact[c]) * exact[c];
  }
  // The elementwise check holds empty rows to 0, and NaN and infinity to the oracle's.
  if (noise.total == 0 || !std::isfinite(errors + noise.total)) return;
  const auto count = static_cast<double>(exact.size());
  const double total =
      noise.total + square(epsilon_of(type_) / 2) * values + count * square(smallest_of(type_));
  // Rows whose weights round alike have results that round alike.
  const double systematic = total * (noise.systematic / noise.total);
  rows_.push_back({errors / total, values / total, products / total,
                   std::sqrt(systematic / total * (values / total))});
  elements_ += count;
}

void ErrorStatistics::judge(const std::string& tensor, Accuracy& accuracy) const {
  if (rows_.empty()) return;
  Row sum{};
  double fourth_powers = 0;
  for (const Row& row : rows_) {
    sum.squared_error += row.squared_error;
    sum.squared_value += row.squared_value;
    sum.error_times_value += row.error_times_value;
    sum.systematic_times_value += row.systematic_times_value;
    fourth_powers += square(row.squared_value);
  }
  const auto rows = static_cast<double>(rows_.size());
  const double relative_noise = std::sqrt(rows / sum.squared_value);
  const double small_sample = 1 + 4 / std::sqrt(elements_);
  hold(tensor, "RMS error", std::sqrt(sum.squared_error / sum.squared_value),
       small_sample * relative_noise, std::sqrt(sum.squared_error / rows) / small_sample, accuracy);

  // The bias is the least-squares slope of the error against the exact value. Errors within a row
  // are correlated, so its standard error comes from the scatter between rows.
  if (!(square(sum.squared_value) / fourth_powers >= kFewestRows)) return;
  const double bias = sum.error_times_value / sum.squared_value;
  double scatter = 0;
  for (const Row& row : rows_) scatter += square(row.error_times_value - bias * row.squared_value);
  const double second_order = square(relative_noise) / 3;
  const double limit =
      second_order +
      (sum.systematic_times_value + kStandardErrors * std::sqrt(scatter)) / sum.squared_value;
  hold(tensor, "bias", bias, limit, std::abs(bias) / limit, accuracy);
}

}  // namespace support::reference
