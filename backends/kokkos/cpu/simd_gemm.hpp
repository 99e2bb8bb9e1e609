// The register-blocked GEMM for CPUs, in the compiler's generic vectors.
//
// One operand is read a vector at a time. The other is only ever broadcast, one element at a time,
// and so serves transposed as well as not. Every GEMM of both passes is this routine.
#pragma once

#include <array>
#include <cstring>
#include <type_traits>

#include "kokkos/cpu/simd_matrix.hpp"

namespace tw::kokkos {

template <class Real>
struct Broadcast {
  const Real* data;
  int line_stride;
  int depth_stride;
};

template <class Real>
TW_INLINE Broadcast<Real> straight(Matrix<Real> matrix) {
  return {matrix.data, matrix.pitch, 1};
}

template <class Real>
TW_INLINE Broadcast<Real> transposed(Matrix<Real> matrix) {
  return {matrix.data, 1, matrix.pitch};
}

struct Extents {
  int lines;    // Of the result.
  int columns;  // Of the result. They are rounded up to whole vectors.
  int depth;    // The terms in each sum: at least one.
};

// An instruction set's shape for results of one line, with enough accumulators to hide their
// latency.
template <class Shape>
struct OneLine : Shape {
  static constexpr int kVectors = 8;
  static constexpr int kLines = 1;
};

template <class Real, class Shape>
class SimdGemm {
 public:
  static constexpr int kLanes = Shape::kVectorBytes / sizeof(Real);
  static constexpr int kPanel = Shape::kVectors * kLanes;  // The columns that registers hold.

  // result = a b. With `keep`, which has a factor for each column of a panel, the old result times
  // that is added.
  static void multiply(Matrix<Real> result, Broadcast<Real> a, Matrix<Real> b, Extents size,
                       const Real* keep = nullptr) {
    Shape::run([=]() TW_LAMBDA {
      // In fp64 no wider type hides the error of a long chain of additions.
      const int chain = std::is_same_v<Real, double> ? 16 : size.depth;
      for (int k = 0; k < size.depth; k += chain) {
        panels<Shape::kVectors>(
            result, {a.data + k * a.depth_stride, a.line_stride, a.depth_stride}, b.from(k),
            {size.lines, size.columns, smaller(chain, size.depth - k)},
            k == 0 ? keep : kOnes.data());
      }
    });
  }

  // result += a b
  static void add(Matrix<Real> result, Broadcast<Real> a, Matrix<Real> b, Extents size) {
    multiply(result, a, b, size, kOnes.data());
  }

  // result[i] = a . b[i]. Both counts are rounded up to whole vectors.
  static void dot_each(Real* result, const Real* a, Matrix<Real> b, int lines, int depth) {
    Shape::run([=]() TW_LAMBDA {
      for (int first = 0; first < lines; first += kLanes) {
        Vector sums[kLanes] = {};
        for (int k = 0; k < depth; k += kLanes) {
#pragma GCC unroll 16
          for (int i = 0; i < kLanes; ++i)
            sums[i] += vector_at(a + k) * vector_at(b[first + i] + k);
        }
        store_totals(result + first, sums, std::make_integer_sequence<int, kLanes>{});
      }
    });
  }

 private:
  using Vector [[gnu::vector_size(Shape::kVectorBytes), gnu::may_alias]] = Real;

  static constexpr auto kOnes = [] {
    std::array<Real, kPanel> ones{};
    ones.fill(1);
    return ones;
  }();

  TW_INLINE static const Vector& vector_at(const Real* first) {
    return *reinterpret_cast<const Vector*>(first);
  }

  // Sums each vector across its lanes. A round halves both the vectors and the terms of each sum.
  template <int... kLane>
  TW_INLINE static void store_totals(Real* totals, Vector* sums,
                                     std::integer_sequence<int, kLane...>) {
#pragma GCC unroll 15
    for (int i = 0; i < kLanes - 1; ++i) {
      const Vector& a = sums[2 * i % kLanes];
      const Vector& b = sums[2 * i % kLanes + 1];
      sums[i] = shuffle<(2 * kLane)...>(a, b) + shuffle<(2 * kLane + 1)...>(a, b);
    }
    *reinterpret_cast<Vector*>(totals) = sums[kLanes - 2];
  }

  // As many panels of kVectors as fit, then narrower ones for the rest.
  template <int kVectors>
  TW_INLINE static void panels(Matrix<Real> result, Broadcast<Real> a, Matrix<Real> b, Extents size,
                               const Real* keep) {
    for (; size.columns > (kVectors - 1) * kLanes; size.columns -= kVectors * kLanes) {
      strips<Shape::kLines, kVectors>(result, a, b, size, keep);
      result.data += kVectors * kLanes;
      b.data += kVectors * kLanes;
    }
    if constexpr (kVectors > 1) panels<kVectors / 2>(result, a, b, size, keep);
  }

  // Likewise for strips of kLines.
  template <int kLines, int kVectors>
  TW_INLINE static void strips(Matrix<Real> result, Broadcast<Real> a, Matrix<Real> b, Extents size,
                               const Real* keep) {
    for (; size.lines >= kLines; size.lines -= kLines) {
      strip<kLines, kVectors>(result, a, b, size.depth, keep);
      result = result.from(kLines);
      a.data += kLines * a.line_stride;
    }
    if constexpr (kLines > 1)
      strips<kLines == 6 ? 4 : kLines / 2, kVectors>(result, a, b, size, keep);
  }

  template <int kLines, int kVectors>
  TW_INLINE static void strip(Matrix<Real> result, Broadcast<Real> a, Matrix<Real> b, int depth,
                              const Real* keep) {
    Vector sums[kLines * kVectors] = {};
    for (int k = 0; k < depth; ++k, b = b.from(1), a.data += a.depth_stride) {
#pragma GCC unroll 24
      for (int i = 0; i < kLines * kVectors; ++i) {
        Shape::multiply_add(sums[i], a.data[i / kVectors * a.line_stride],
                            reinterpret_cast<const Vector*>(b.data)[i % kVectors]);
      }
    }
#pragma GCC unroll 24
    for (int i = 0; i < kLines * kVectors; ++i) {
      Vector& target = reinterpret_cast<Vector*>(result[i / kVectors])[i % kVectors];
      if (keep != nullptr) {
        Vector factor;
        std::memcpy(&factor, keep + i % kVectors * kLanes, sizeof factor);
        sums[i] += target * factor;
      }
      target = sums[i];
    }
  }
};

}  // namespace tw::kokkos
