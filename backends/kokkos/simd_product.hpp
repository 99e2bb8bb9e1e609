// The register-blocked tile product for CPUs, in the compiler's generic vectors.
//
// Both products of attention are done transposed, so that a vector's lanes are query rows:
//
//   S'[key][row]    = sum over d   of K[key][d]      * Q'[d][row]
//   O'[column][row] = sum over key of V[key][column] * P'[key][row]
//
// Then K and V are only ever broadcast, one element at a time, and need no transposing; the two
// products are one routine; and softmax has no reduction across lanes.
#pragma once

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "core/portability.hpp"

namespace tw::kokkos {

// An instruction set, as the shape of the accumulator that fills its registers.
template <int kBytes, int kVectorsPerLine>
struct SimdShape {
  static constexpr int kVectorBytes = kBytes;
  static constexpr int kVectors = kVectorsPerLine;
  static constexpr int kLines = 6;
};

using Avx512 = SimdShape<64, 4>;
using Avx2 = SimdShape<32, 2>;
#ifdef __aarch64__
using Portable = SimdShape<16, 4>;
#else
using Portable = SimdShape<16, 2>;
#endif

template <class Real, class Shape>
class SimdProduct {
 public:
  // A line holds one value for each query row of a block.
  static constexpr int kRows = Shape::kVectors * Shape::kVectorBytes / sizeof(Real);

  struct Broadcast {
    const Real* data;
    int line_stride;
    int sum_stride;
  };

  // result[i] = sum over k < depth of a(i, k) * b[k], for i < lines, where result[i] and b[k] are
  // lines. With `keep`, also a line, result[i] * keep is added.
  TW_INLINE static void multiply(Real* result, int lines, Broadcast a, const Real* b, int depth,
                                 const Real* keep) {
    if constexpr (std::is_same_v<Real, double>) {
      // A long chain of additions loses digits, and here no wider type hides that.
      Real all[kRows];
      std::fill_n(all, kRows, 1);
      for (int k = 0; k < depth; k += kShortChain, a.data += kShortChain * a.sum_stride) {
        strips<Shape::kLines>(result, lines, a, b + k * kRows, smaller(kShortChain, depth - k),
                              k == 0 ? keep : all);
      }
    } else {
      strips<Shape::kLines>(result, lines, a, b, depth, keep);
    }
  }

 private:
  static constexpr int kShortChain = 16;

  using Vector [[gnu::vector_size(Shape::kVectorBytes), gnu::may_alias]] = Real;

  // As many strips of kLines as fit, then shorter ones for the rest.
  template <int kLines>
  TW_INLINE static void strips(Real* result, int lines, Broadcast a, const Real* b, int depth,
                               const Real* keep) {
    for (; lines >= kLines; lines -= kLines) {
      strip<kLines>(reinterpret_cast<Vector*>(result), a, reinterpret_cast<const Vector*>(b), depth,
                    keep);
      result += kLines * kRows;
      a.data += kLines * a.line_stride;
    }
    if constexpr (kLines > 1)
      strips<kLines == 6 ? 4 : kLines / 2>(result, lines, a, b, depth, keep);
  }

  template <int kLines>
  TW_INLINE static void strip(Vector* result, Broadcast a, const Vector* b, int depth,
                              const Real* keep) {
    constexpr int kVectors = Shape::kVectors;
    Vector sums[kLines * kVectors] = {};
    for (int k = 0; k < depth; ++k, b += kVectors, a.data += a.sum_stride) {
#pragma GCC unroll 24
      for (int i = 0; i < kLines * kVectors; ++i) {
        sums[i] += a.data[i / kVectors * a.line_stride] * b[i % kVectors];
      }
    }
#pragma GCC unroll 24
    for (int i = 0; i < kLines * kVectors; ++i) {
      if (keep != nullptr) {
        Vector factor;
        std::memcpy(&factor, keep + i % kVectors * (kRows / kVectors), sizeof factor);
        sums[i] += result[i] * factor;
      }
      result[i] = sums[i];
    }
  }
};

}  // namespace tw::kokkos
