// What the oracles of the two passes share. Each is a template over Sum, the type of its sums, and
// rounds every step's result to a given type: with fp64 that is the oracle itself, and with the
// input's type it is the unfused baseline.
#pragma once

#include <array>
#include <cmath>
#include <optional>
#include <span>
#include <vector>

#include "support/attention.hpp"

namespace support::reference {

using Values = std::vector<double>;
using Span = std::span<const double>;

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

// Consecutive rows of one head, as doubles.
class Matrix {
 public:
  Matrix() = default;
  Matrix(const Array& array, int batch, int head, Rows rows, int columns, double scale = 1)
      : columns_(columns), values_(columns_ * rows.count) {
    for (int row = 0; row < rows.count; ++row)
      array.get_row({batch, rows.first + row, head}, {&values_[row * columns_], columns_});
    for (double& value : values_) value *= scale;
  }
  Span operator[](int row) const { return {&values_[row * columns_], columns_}; }

 private:
  std::size_t columns_ = 0;
  Values values_;
};

struct Dot {
  double value = 0;
  double terms = 0;  // The sum of their magnitudes.
};

template <class Sum>
Dot dot(Span a, Span b) {
  // The oracle's sums are split for speed. The baseline's stay in order.
  constexpr std::size_t kLanes = std::is_same_v<Sum, double> ? 4 : 1;
  std::array<Sum, kLanes> sums{};
  std::array<double, kLanes> terms{};
  const auto add = [&](std::size_t lane, std::size_t i) {
    sums[lane] += static_cast<Sum>(a[i]) * static_cast<Sum>(b[i]);
    terms[lane] += std::abs(a[i] * b[i]);
  };
  std::size_t i = 0;
  for (; i + kLanes <= a.size(); i += kLanes) {
    for (std::size_t lane = 0; lane < kLanes; ++lane) add(lane, i + lane);
  }
  for (; i < a.size(); ++i) add(0, i);
  Dot result;
  for (std::size_t lane = 0; lane < kLanes; ++lane) {
    result.value += static_cast<double>(sums[lane]);
    result.terms += terms[lane];
  }
  return result;
}

struct Logit {
  int key;
  double value;
  double terms;
  double cap_slope;  // The derivative of the softcap.
};

// Nothing, if the key is hidden.
template <class Sum>
std::optional<Logit> logit_of(const Attention& a, RowId id, int key, Span q, Span k,
                              tw_dtype type) {
  const Case& spec = a.spec;
  if (!spec.in_reach(id.batch, id.row, key)) return {};
  const Index at{id.batch, id.head, id.row, key};
  const double bias = a.bias ? a.bias.get(at) : 0;
  if ((a.mask && a.mask.get(at) == 0) || (bias < 0 && bias <= lowest_of(a.bias.type()))) return {};

  const auto rounded = [type](double x) { return round_to(type, x); };
  const Dot product = dot<Sum>(q, k);
  double s = rounded(rounded(product.value) * spec.score_scale());
  double tanh = 0;
  if (spec.softcap != 0) {
    tanh = rounded(std::tanh(rounded(s / spec.softcap)));
    s = rounded(spec.softcap * tanh);
  }
  const auto distance = static_cast<double>(std::abs(spec.position(id.batch, id.row) - key));
  const double alibi =
      a.alibi_slopes ? a.alibi_slopes.get({0, 0, id.batch, id.head}) * distance : 0;
  return Logit{key, rounded(rounded(s - alibi) + bias),
               product.terms * std::abs(spec.score_scale()) + std::abs(alibi) + std::abs(bias),
               1 - tanh * tanh};
}

// The kept set of this release, as docs/semantics.md defines it.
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
