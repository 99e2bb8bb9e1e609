// What the oracles of the two passes share. Each rounds every step's result to a given type: with
// fp64 that is the oracle itself, and with the input's type it is the unfused baseline.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "support/attention.hpp"
#include "support/statistics.hpp"
#include "support/sums.hpp"

namespace support::reference {

struct RowId {
  int batch, head, row;
  auto operator<=>(const RowId&) const = default;
};

// Where a row's elements lie in q or out, and in lse.
inline Index element_of(const Case& spec, RowId id, int column = 0) {
  return {id.batch, spec.query_rows(id.batch).first + id.row, id.head, column};
}
inline Index entry_of(const Case& spec, RowId id) {
  return {0, id.batch, id.head, spec.query_rows(id.batch).first + id.row};
}

// What a tensor's stored values are multiplied by.
inline double scale_of(const Array& scales, int batch, int kv_head) {
  return scales ? scales.get({0, 0, batch, kv_head}) : 1;
}

// The test for fp64 is inline because the oracle itself makes nearly every call.
inline double rounded_to(tw_dtype type, double x) {
  return type == TW_FLOAT64 ? x : round_to(type, x);
}

struct Logit {
  double value;
  double capped;      // The scaled q.k after the softcap, before ALiBi and the bias.
  double magnitudes;  // The sum of the magnitudes of its terms.
  double cap_slope;   // The derivative of the softcap.
};

// The logits of one row, over the keys that it sees.
class Logits {
 public:
  Logits(const Attention& attention, tw_dtype type) : a_(attention), type_(type) {}

  // Looks only at `candidates`, which are rows of k.
  void compute(RowId id, Span q, const Matrix& k, std::span<const int> candidates);

  std::vector<int> keys;
  std::vector<Logit> logits;
  double spread = 0;  // The standard deviation of the scaled q.k, if q and k are random.

 private:
  const Attention& a_;
  tw_dtype type_;
  std::vector<Dot> products_;
  Values biases_;
};

// The errors that docs/semantics.md allows a kernel in a weight, relative to that weight.
class WeightErrors {
 public:
  explicit WeightErrors(const Attention& attention);

  // 1 + T + |lse|. A weight is exp(logit - lse), so the rounding of that sum is its relative error.
  static double exponent_terms(double magnitudes, double lse) {
    return 1 + magnitudes + (std::isfinite(lse) ? std::abs(lse) : 0);
  }
  // What a dot product loses at worst, or 0 if the case is held to the bound for terms that cancel.
  [[nodiscard]] double of_dot(int length, double magnitudes) const {
    return worst_case_dots_ ? length * accumulator_epsilon * magnitudes : 0;
  }
  // What the accumulator of a sum of so many weighted rows loses.
  [[nodiscard]] double of_accumulation(double terms, double spread) const;

  // For the statistical checks. `arithmetic` is the error of the steps in the accumulator's type,
  // and the weight is rounded to the type of the matrix product's operands `roundings` times.
  [[nodiscard]] Noise noise(const Logit& logit, double weight, double spread, double arithmetic,
                            int roundings) const {
    const double systematic = square(arithmetic + tanh_error_ * (2 + std::abs(logit.capped)));
    const double rounding = roundings * square(roundoff_);
    // Equal weights round alike: those near 1, under equal logits and at a softcap's limit.
    const bool repeats = weight > 0.9 || spread < 0.125 || logit.cap_slope < 0.1;
    return {systematic + rounding, systematic + (repeats ? rounding : 0)};
  }

  double accumulator_epsilon;

 private:
  tw_dtype type_;
  int head_size_;
  bool worst_case_dots_;
  double roundoff_;
  double tanh_error_;
};

// Whether dropout keeps a weight, as docs/semantics.md defines it.
inline bool is_kept(const Case& spec, RowId id, int key) {
  const auto mix = [](std::uint64_t z) {
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9U;
    z = (z ^ z >> 27) * 0x94D049BB133111EBU;
    return z ^ z >> 31;
  };
  constexpr std::uint64_t kWord = std::uint64_t{1} << 32;
  const std::uint64_t head = mix(mix(spec.seed) + id.batch * kWord + id.head);
  const std::uint64_t row = mix(head + (id.row + std::uint64_t{1}) * 0x9E3779B97F4A7C15U);
  const std::uint64_t x = (row + key * std::uint64_t{0x9E3779B9}) % kWord;
  const std::uint64_t product = x * (x ^ row / kWord);
  return static_cast<double>(product % kWord ^ product / kWord) >= std::floor(spec.dropout * kWord);
}

// Equal infinities, or two NaNs, are 0 apart. Any other pair with one of them is infinitely far.
inline double distance(double found, double expected) {
  if (found == expected || (std::isnan(found) && std::isnan(expected))) return 0;
  return std::isfinite(found - expected) ? std::abs(found - expected) : HUGE_VAL;
}

}  // namespace support::reference
