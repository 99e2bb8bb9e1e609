// The GEMMs that give scores: S = Q K, and dP = dO V. The others are in weight_gemms.hpp, and
// bf16_tiles.hpp has other forms of both.
#pragma once

#include "kokkos/cpu/simd_gemm.hpp"
#include "kokkos/cpu/simd_shapes.hpp"

namespace tw::kokkos {

template <class Element, class Shape>
class ScoreGemm {
 public:
  using Real = RealOf<Element>;

  static constexpr bool kPacked = false;

  // The lanes that a row of `size` elements takes.
  [[nodiscard]] TW_INLINE static int depth(int size) { return size; }

  // As SimdMoves::load, for an operand.
  template <class T = Element>
  TW_INLINE static void load(Matrix<Real> to, const View& tensor, const Block& block, Interval rows,
                             int size) {
    SimdMoves<Real, Shape>::template load<T>(to, tensor, block, rows, size);
  }

  // scores[key][row] = keys[key] . the row's column of `columns`
  template <int kRows>
  TW_INLINE static Lines<Real, kRows> multiply(Lines<Real, kRows> scores, Matrix<Real> keys,
                                               Matrix<Real> columns, int size) {
    SimdGemm<Real, Shape>::multiply(scores.matrix(), straight(keys), columns,
                                    {scores.count, kRows, size});
    return scores;
  }
};

}  // namespace tw::kokkos
