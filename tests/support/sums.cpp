#include "support/sums.hpp"

#include <algorithm>
#include <array>
#include <cstdint>

#if defined(__x86_64__) && defined(__GLIBC__)
#define WITH_WIDE_VECTORS __attribute__((target_clones("fma", "default")))
#else
#define WITH_WIDE_VECTORS
#endif

// Macros, because a function that takes a vector would have another ABI in each clone.
#define VECTOR_AT(address) (*reinterpret_cast<const Vector*>(address))
#define MAGNITUDE_OF(vector) reinterpret_cast<Vector>(reinterpret_cast<Bits>(vector) & INT64_MAX)

namespace support::reference {
namespace {

constexpr int kLanes = 4;
constexpr int kVectors = Matrix::kAlignment / kLanes;
using Vector [[gnu::vector_size(kLanes * sizeof(double)), gnu::aligned(sizeof(double))]] = double;
using Bits [[gnu::vector_size(sizeof(Vector))]] = std::int64_t;

WITH_WIDE_VECTORS void exact_dot_products(Span vector, const Matrix& matrix,
                                          std::span<const int> rows, Dot* products) {
  constexpr std::size_t kRows = 4;  // At once, to have enough independent sums.
  for (std::size_t first = 0; first < rows.size(); first += kRows) {
    std::array<const double*, kRows> row{};
    for (std::size_t r = 0; r < kRows; ++r)
      row[r] = matrix[rows[std::min(first + r, rows.size() - 1)]].data();
    Vector sums[kRows]{};
    Vector magnitudes[kRows]{};
    for (std::size_t c = 0; c < vector.size(); c += kLanes) {
      const Vector x = VECTOR_AT(&vector[c]);
      for (std::size_t r = 0; r < kRows; ++r) {
        const Vector y = VECTOR_AT(row[r] + c);
        sums[r] += x * y;
        magnitudes[r] += MAGNITUDE_OF(x) * MAGNITUDE_OF(y);
      }
    }
    for (std::size_t r = 0; r < kRows; ++r) {
      const Vector s = sums[r];
      const Vector m = magnitudes[r];
      products[first + r] = {(s[0] + s[2]) + (s[1] + s[3]), (m[0] + m[2]) + (m[1] + m[3])};
    }
  }
}

// Blocks of terms are summed in registers, and the blocks by Kahan's compensated summation.
WITH_WIDE_VECTORS void exact_weighted_sum(const Matrix& matrix, std::span<const Term> terms,
                                          std::span<double> values, double* magnitudes) {
  constexpr std::size_t kBlock = 32;
  Values excess(terms.size() > kBlock ? values.size() : 0);
  for (std::size_t first = 0; first < terms.size(); first += kBlock) {
    const std::span block = terms.subspan(first, std::min(kBlock, terms.size() - first));
    for (std::size_t c = 0; c < values.size(); c += Matrix::kAlignment) {
      Vector sums[kVectors]{};
      Vector sizes[kVectors]{};
      for (const Term& term : block) {
        const double* row = matrix[term.row].data() + c;
        for (int i = 0; i < kVectors; ++i) {
          const Vector x = VECTOR_AT(row + i * kLanes);
          sums[i] += term.factor * x;
          sizes[i] += term.size * MAGNITUDE_OF(x);
        }
      }
      for (int i = 0; i < kVectors; ++i) {
        const std::size_t at = c + i * kLanes;
        Vector& total = *reinterpret_cast<Vector*>(&values[at]);
        *reinterpret_cast<Vector*>(magnitudes + at) += sizes[i];
        if (first == 0) {
          total = sums[i];
          continue;
        }
        Vector& error = *reinterpret_cast<Vector*>(&excess[at]);
        const Vector addend = sums[i] - error;
        const Vector next = total + addend;
        error = (next - total) - addend;
        total = next;
      }
    }
  }
}

WITH_WIDE_VECTORS double squared_norm_of(Span row) {
  Vector sums[kVectors]{};
  for (std::size_t c = 0; c < row.size(); c += Matrix::kAlignment) {
    for (int i = 0; i < kVectors; ++i)
      sums[i] += VECTOR_AT(&row[c + i * kLanes]) * VECTOR_AT(&row[c + i * kLanes]);
  }
  const Vector sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

}  // namespace

void Matrix::append(const Array& array, int batch, int head, Rows rows, double scale) {
  values_.resize(std::max(values_.size(), stride_ * (this->rows() + rows.count)));
  for (int row = rows.first; row < rows.first + rows.count; ++row) {
    const std::span values(values_.data() + this->rows() * stride_, columns_);
    array.get_row({batch, row, head}, values);
    if (scale != 1) {
      for (double& value : values) value *= scale;
    }
    squared_norms_.push_back(squared_norm_of({values.data(), stride_}));
  }
}

void dot_products(Span vector, const Matrix& matrix, std::span<const int> rows, tw_dtype type,
                  std::vector<Dot>& products) {
  products.resize(rows.size() + 3);  // They are written four at a time.
  exact_dot_products(vector, matrix, rows, products.data());
  products.resize(rows.size());
  if (type == TW_FLOAT64) return;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const Span row = matrix[rows[i]];
    float sum = 0;
    for (int c = 0; c < matrix.columns(); ++c)
      sum += static_cast<float>(vector[c]) * static_cast<float>(row[c]);
    products[i].value = sum;
  }
}

WeightedSum weighted_sum(const Matrix& matrix, std::span<const Term> terms, tw_dtype type) {
  const std::size_t padded = terms.empty() ? 0 : matrix[0].size();
  WeightedSum sum{Values(padded), Values(padded)};
  exact_weighted_sum(matrix, terms, sum.values, sum.magnitudes.data());
  sum.values.resize(matrix.columns());
  sum.magnitudes.resize(matrix.columns());
  if (type == TW_FLOAT64) return sum;
  std::vector<float> in_float(matrix.columns());
  for (const Term& term : terms) {
    const Span row = matrix[term.row];
    for (std::size_t c = 0; c < in_float.size(); ++c)
      in_float[c] += static_cast<float>(term.factor) * static_cast<float>(row[c]);
  }
  std::ranges::copy(in_float, sum.values.begin());
  return sum;
}

}  // namespace support::reference
