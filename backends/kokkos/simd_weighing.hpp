// The products that have weights for an operand: P V, and those for dV, dK and dQ. Weights have a
// line for each key. The other operand is loaded by SimdMoves, and then prepared here, which leaves
// work only for pair_tiles.hpp.
#pragma once

#include "kokkos/simd_product.hpp"

namespace tw::kokkos {

inline constexpr int kGradientKeys = 64;  // The most that add_rows and add_keys are given.

template <class Real, class Shape>
class SimdWeighing {
 public:
  static constexpr int kKeyStep = 1;  // Weights begin and end at multiples of this many keys.
  static constexpr int kValueLines = 96;
  template <int kRows>
  using Scores = Lines<Real, kRows>;

  // For up to kValueLines.
  TW_INLINE static void prepare_values(Matrix<Real> /*values*/, int /*keys*/, int /*size*/) {}

  // output[column][row] = that times keep[row], plus the row's weighted values, from line `first`.
  template <int kRows>
  TW_INLINE static void add_values(Lines<Real, kRows> output, Lines<Real, kRows> weights,
                                   Matrix<Real> values, int first, const Real* keep) {
    Product::multiply(output.matrix(), transposed(values.from(first)), weights.matrix(),
                      {output.count, kRows, weights.count}, keep);
  }

  // For the next two.
  TW_INLINE static void prepare(Matrix<Real> /*operand*/, int /*lines*/, int /*size*/) {}

  // sums[key] += the key's weighted rows
  template <int kRows>
  TW_INLINE static void add_rows(Matrix<Real> sums, Lines<Real, kRows> weights, Matrix<Real> rows,
                                 int row_count, int size) {
    Product::add(sums, straight(weights.matrix()), rows, {weights.count, size, row_count});
  }

  // sums[row] += the row's weighted keys, from line `first`.
  template <int kRows>
  TW_INLINE static void add_keys(Matrix<Real> sums, Lines<Real, kRows> weights, Matrix<Real> keys,
                                 int first, int row_count, int size) {
    Product::add(sums, transposed(weights.matrix()), keys.from(first),
                 {row_count, size, weights.count});
  }

 private:
  using Product = SimdProduct<Real, Shape>;
};

// The least interval around `keys` whose ends are multiples of kStep.
template <int kStep>
TW_INLINE Interval in_whole_steps(Interval keys) {
  return {keys.begin / kStep * kStep, ceil_div(keys.end, kStep) * kStep};
}

}  // namespace tw::kokkos
