// What the oracles of the two passes share. Each is a template over Sum, the type of its sums, and
// rounds every step's result to a given type: with fp64 that is the oracle itself, and with the
// input's type it is the unfused baseline.
#pragma once

#include <cmath>
#include <optional>
#include <vector>

#include "support/attention.hpp"
#include "support/sums.hpp"

namespace support::reference {

using Values = std::vector<double>;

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
  void load(const Array& array, int batch, int head, Rows rows, int columns, double scale = 1) {
    columns_ = columns;
    if (values_.size() < columns_ * rows.count) values_.resize(columns_ * rows.count);
    for (int row = 0; row < rows.count; ++row) {
      const std::span values(&values_[row * columns_], columns_);
      array.get_row({batch, rows.first + row, head}, values);
      if (scale == 1) continue;
      for (double& value : values) value *= scale;
    }
  }
  Span operator[](int row) const { return {&values_[row * columns_], columns_}; }

 private:
  std::size_t columns_ = 0;
  Values values_;
};

// Most calls are the oracle's own, which this spares.
inline double rounded_to(tw_dtype type, double x) {
  return type == TW_FLOAT64 ? x : round_to(type, x);
}

struct Logit {
  int key;
  double value;
  double terms;
  double cap_slope;  // The derivative of the softcap.
};

// The logits of one row.
template <class Sum>
class Logits {
 public:
  Logits(const Attention& attention, RowId id, Span q, tw_dtype type)
      : a_(attention), id_(id), q_(q), type_(type) {}

  // Nothing, if the key is hidden.
  [[nodiscard]] std::optional<Logit> of(int key, Span k) const {
    if (!reach_.has(key)) return {};
    const Index at{id_.batch, id_.head, id_.row, key};
    const double bias = a_.bias ? a_.bias.get(at) : 0;
    if ((a_.mask && a_.mask.get(at) == 0) || (bias < 0 && bias <= lowest_bias_)) return {};

    const auto rounded = [this](double x) { return rounded_to(type_, x); };
    const Dot product = dot<Sum>(q_, k);
    double s = rounded(rounded(product.value) * scale_);
    double tanh = 0;
    if (a_.spec.softcap != 0) {
      tanh = rounded(std::tanh(rounded(s / a_.spec.softcap)));
      s = rounded(a_.spec.softcap * tanh);
    }
    const double alibi = slope_ * static_cast<double>(std::abs(reach_.position - key));
    return Logit{key, rounded(rounded(s - alibi) + bias),
                 product.terms * std::abs(scale_) + std::abs(alibi) + std::abs(bias),
                 1 - tanh * tanh};
  }

 private:
  const Attention& a_;
  RowId id_;
  Span q_;
  tw_dtype type_;
  Reach reach_ = a_.spec.reach(id_.batch, id_.row);
  double scale_ = a_.spec.score_scale();
  double slope_ = a_.alibi_slopes ? a_.alibi_slopes.get({0, 0, id_.batch, id_.head}) : 0;
  double lowest_bias_ = lowest_of(a_.bias.type());
};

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
