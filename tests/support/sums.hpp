// The oracles' inner loops. Each forms a sum, and beside it the sum of its terms' magnitudes, from
// which the error bounds follow.
#pragma once

#include <span>
#include <vector>

#include "support/attention.hpp"

namespace support::reference {

using Span = std::span<const double>;
using Values = std::vector<double>;

// Rows of a tensor, as doubles. Each is padded with zeros to a whole number of vectors.
class Matrix {
 public:
  static constexpr int kAlignment = 16;

  explicit Matrix(int columns)
      : columns_(columns), stride_((columns + kAlignment - 1) / kAlignment * kAlignment) {}

  void clear() { squared_norms_.clear(); }
  // Adds consecutive rows of one head, each multiplied by `scale`.
  void append(const Array& array, int batch, int head, Rows rows, double scale = 1);

  [[nodiscard]] int rows() const { return static_cast<int>(squared_norms_.size()); }
  [[nodiscard]] int columns() const { return columns_; }
  [[nodiscard]] Span operator[](int row) const { return {values_.data() + row * stride_, stride_}; }
  [[nodiscard]] double squared_norm(int row) const { return squared_norms_[row]; }

 private:
  int columns_;
  std::size_t stride_;
  Values values_;
  Values squared_norms_;
};

struct Dot {
  double value = 0;
  double magnitudes = 0;
};

// One term of a weighted sum of a matrix's rows.
struct Term {
  int row;
  double factor;
  double size;  // Multiplies the row's magnitudes.
};

struct WeightedSum {
  Values values;      // Of factor * row.
  Values magnitudes;  // Of size * |row|.
};

// `type` is the arithmetic to imitate. For fp64, the oracle's, sums are more accurate than an fp64
// kernel's. For any other, the unfused baseline's, they are taken in order in float.

// The dot products of `vector`, which is a row of a like matrix, with the chosen rows.
void dot_products(Span vector, const Matrix& matrix, std::span<const int> rows, tw_dtype type,
                  std::vector<Dot>& products);

WeightedSum weighted_sum(const Matrix& matrix, std::span<const Term> terms, tw_dtype type);

// A sum of scalars, likewise.
class ScalarSum {
 public:
  explicit ScalarSum(tw_dtype type) : exact_(type == TW_FLOAT64) {}

  void add(double term) { sum_ = exact_ ? sum_ + term : static_cast<float>(sum_ + term); }
  [[nodiscard]] double value() const { return static_cast<double>(sum_); }

 private:
  bool exact_;
  long double sum_ = 0;
};

}  // namespace support::reference
