// The products that sum along a head: Q K, and dO V. The others are in simd_weighing.hpp, and
// pair_tiles.hpp has other forms of both.
#pragma once

#include "kokkos/simd_product.hpp"
#include "kokkos/simd_shapes.hpp"

namespace tw::kokkos {

template <class Element, class Shape>
class SimdDots {
 public:
  using Real = RealOf<Element>;

  static constexpr bool kInPairs = false;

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
    SimdProduct<Real, Shape>::multiply(scores.matrix(), straight(keys), columns,
                                       {scores.count, kRows, size});
    return scores;
  }
};

}  // namespace tw::kokkos
