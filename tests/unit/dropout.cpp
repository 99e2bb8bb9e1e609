// Dropout bits must look independent along every axis.

#include "core/dropout.hpp"

#include <cmath>
#include <vector>

#include "catch.hpp"

namespace {

constexpr int kSide = 512;

// One head's kept set, as values of mean 0 and variance 1.
std::vector<double> draw(double rate, std::uint64_t seed, int batch, int head) {
  const std::uint64_t head_state = tw::dropout_head_state({.seed = seed}, batch, head);
  std::vector<double> values;
  for (int row = 0; row < kSide; ++row) {
    const std::uint64_t row_state = tw::dropout_row_state(head_state, row);
    for (int key = 0; key < kSide; ++key) {
      const bool dropped = tw::dropout_bits(row_state, key) < std::ldexp(rate, 32);
      values.push_back((dropped ? 1 - rate : -rate) / std::sqrt(rate * (1 - rate)));
    }
  }
  return values;
}

// In standard deviations from what independence would give.
double correlation(const std::vector<double>& a, const std::vector<double>& b, std::size_t lag) {
  double sum = 0;
  for (std::size_t i = 0; i < a.size(); ++i) sum += a[i] * b[(i + lag) % b.size()];
  return std::abs(sum) / kSide;
}

// The same for the spread of the row sums, or of the column sums.
double overdispersion(const std::vector<double>& values, int outer_stride, int inner_stride) {
  double chi_square = 0;
  for (int line = 0; line < kSide; ++line) {
    double sum = 0;
    for (int i = 0; i < kSide; ++i) sum += values[line * outer_stride + i * inner_stride];
    chi_square += sum * sum / kSide;
  }
  return std::abs(chi_square - kSide) / std::sqrt(2 * kSide);
}

}  // namespace

TEST_CASE("Dropout keeps the right share, with no pattern") {
  constexpr double kSigmas = 4.5;
  const double rate = GENERATE(0.02, 0.1, 0.5, 0.9);
  const std::uint64_t seed = GENERATE(0, 1, 0xFFFFFFFFFFFFFFFF);
  const std::vector<double> kept = draw(rate, seed, 0, 0);
  CAPTURE(rate, seed);
  CHECK(correlation(kept, std::vector<double>(kept.size(), 1), 0) < kSigmas);
  CHECK(overdispersion(kept, kSide, 1) < kSigmas);
  CHECK(overdispersion(kept, 1, kSide) < kSigmas);
  for (const int lag : {1, 2, 3, 4, 8, 13, 64, 89, 256, kSide - 1, kSide, kSide + 1, 8 * kSide}) {
    CHECK(correlation(kept, kept, lag) < kSigmas);
  }
  for (const auto& neighbour :
       {draw(rate, seed + 1, 0, 0), draw(rate, seed, 1, 0), draw(rate, seed, 0, 1)}) {
    CHECK(correlation(kept, neighbour, 0) < kSigmas);
    CHECK(correlation(kept, neighbour, kSide) < kSigmas);
  }
}
