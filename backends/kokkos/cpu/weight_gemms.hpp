// The GEMMs whose operand is P or dS, here "weights": P V, and those for dV, dK and dQ. Weights
// have a line for each key. bf16_tiles.hpp has another form of them, and of the other operand.
#pragma once

#include "kokkos/cpu/simd_gemm.hpp"

namespace tw::kokkos {

inline constexpr int kGradientKeys = 64;  // The most that add_rows and add_keys are given.

template <class Real, class Shape>
class WeightGemms {
 public:
  static constexpr int kKeyStep = 1;  // Weights begin and end at multiples of this many keys.
  static constexpr int kValueLines = 96;
  template <int kRows>
  using Scores = Lines<Real, kRows>;

  // For up to kValueLines.
  template <class T>
  TW_INLINE static void load_values(Matrix<Real> to, const View& tensor, const Block& block,
                                    Interval keys, int size) {
    SimdMoves<Real, Shape>::template load<T>(to, tensor, block, keys, size);
  }

  // output[column][row] = that times keep[row], plus the row's weighted values, from line `first`.
  template <int kRows>
  TW_INLINE static void add_values(Lines<Real, kRows> output, Lines<Real, kRows> weights,
                                   Matrix<Real> values, int first, const Real* keep) {
    Gemm::multiply(output.matrix(), transposed(values.from(first)), weights.matrix(),
                   {output.count, kRows, weights.count}, keep);
  }

  // gradient[key] += the key's weighted rows
  template <int kRows>
  TW_INLINE static void add_rows(Matrix<Real> gradient, Lines<Real, kRows> weights,
                                 Matrix<Real> rows, int row_count, int size) {
    Gemm::add(gradient, straight(weights.matrix()), rows, {weights.count, size, row_count});
  }

  // gradient[row] += the row's weighted keys, from line `first`.
  template <int kRows>
  TW_INLINE static void add_keys(Matrix<Real> gradient, Lines<Real, kRows> weights,
                                 Matrix<Real> keys, int first, int row_count, int size) {
    Gemm::add(gradient, transposed(weights.matrix()), keys.from(first),
              {row_count, size, weights.count});
  }

 private:
  using Gemm = SimdGemm<Real, Shape>;
};

// The least interval around `keys` whose ends are multiples of kStep.
template <int kStep>
TW_INLINE Interval in_whole_steps(Interval keys) {
  return {keys.begin / kStep * kStep, ceil_div(keys.end, kStep) * kStep};
}

}  // namespace tw::kokkos
