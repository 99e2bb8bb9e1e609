// The products that sum along a head: Q K, and dO V. Both operands come straight from tensors, so
// in bf16 they can stay as they are, two to a lane, and their products are still exact. The other
// products are in simd_weighing.hpp.
#pragma once

#include "kokkos/simd_product.hpp"
#include "kokkos/simd_shapes.hpp"

namespace tw::kokkos {

template <class Element, class Shape>
class SimdDots {
 public:
  using Real = RealOf<Element>;

  [[nodiscard]] TW_INLINE static bool in_pairs() { return kCanPair && isa() == Isa::kAvx512Bf16; }

  // The lanes that a row of `size` elements takes.
  [[nodiscard]] TW_INLINE static int depth(int size) {
    return in_pairs() ? ceil_div(size, 2) : size;
  }

  // As SimdMoves::load, for an operand.
  template <class T = Element>
  TW_INLINE static void load(Matrix<Real> to, const View& tensor, const Block& block, Interval rows,
                             int size) {
    if constexpr (kCanPair) {
      if (in_pairs()) return Moves::template load<T, Element>(to, tensor, block, rows, size);
    }
    Moves::template load<T>(to, tensor, block, rows, size);
  }

  // scores[key][row] = keys[key] . the row's column of `columns`
  template <int kRows>
  TW_INLINE static Lines<Real, kRows> multiply(Lines<Real, kRows> scores, Matrix<Real> keys,
                                               Matrix<Real> columns, int size) {
    const Extents extents{scores.count, kRows, depth(size)};
    if constexpr (kCanPair) {
      if (in_pairs()) {
        SimdProduct<Real, typename Shape::Pairs>::multiply(scores.matrix(), straight(keys), columns,
                                                           extents);
        return scores;
      }
    }
    SimdProduct<Real, Shape>::multiply(scores.matrix(), straight(keys), columns, extents);
    return scores;
  }

 private:
  using Moves = SimdMoves<Real, Shape>;
  static constexpr bool kCanPair =
      std::is_same_v<Element, BFloat16> && requires { typename Shape::Pairs; };
};

}  // namespace tw::kokkos
