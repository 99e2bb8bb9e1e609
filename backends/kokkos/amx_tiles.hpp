// bf16 on a processor with AMX. The tiles are those of any CPU core, with other products and
// scores. As on a GPU, weights are rounded to bf16, and sums are kept in fp32.
#pragma once

#include <algorithm>

#include "kokkos/amx_unit.hpp"
#include "kokkos/simd_dots.hpp"
#include "kokkos/simd_weighing.hpp"

#ifdef __x86_64__
#include "kokkos/amx_product.hpp"
#include "kokkos/amx_scores.hpp"
#endif

namespace tw::kokkos {

#ifdef __x86_64__
template <class Unit>
struct Amx : Avx512 {
  static constexpr const char* kForwardName = "kokkos_forward_amx";
  static constexpr const char* kBackwardName = "kokkos_backward_amx";
  static constexpr int kVectors = 2;  // Blocks of 32 rows were measured to be 8% faster than 64.

  struct Claim {
    Claim() { Unit::configure(); }
    ~Claim() { Unit::release(); }
    Claim(const Claim&) = delete;
    Claim& operator=(const Claim&) = delete;
  };
};

template <class Unit>
class SimdDots<BFloat16, Amx<Unit>> {
 public:
  [[nodiscard]] TW_INLINE static bool in_pairs() { return true; }
  [[nodiscard]] TW_INLINE static int depth(int size) { return ceil_div(size, 2); }

  template <class T = BFloat16>
  TW_INLINE static void load(Matrix<float> to, const View& tensor, const Block& block,
                             Interval rows, int size) {
    SimdMoves<float, Amx<Unit>>::template load<T, BFloat16>(to, tensor, block, rows, size);
  }

  template <int kRows>
  TW_INLINE static Lines<float, kRows> multiply(Lines<float, kRows> scores, Matrix<float> keys,
                                                Matrix<float> columns, int size) {
    AmxProduct<Unit>::template multiply<false>(scores.matrix(), keys, columns,
                                               {scores.count, kRows, depth(size)});
    return scores;
  }
};

// add_values and add_keys overwrite their weights.
template <class Unit>
class SimdWeighing<float, Amx<Unit>> {
  using Product = AmxProduct<Unit>;
  using Moves = SimdMoves<float, Amx<Unit>>;

 public:
  static constexpr int kKeyStep = 2 * Product::kSide;
  static constexpr int kValueLines = 128;
  template <int kRows>
  using Scores = AmxScores<kRows>;

  TW_INLINE static void prepare_values(Matrix<float> values, int keys, int size) {
    prepare(values, keys, size);
    Moves::transpose(columns_of(values), values, keys / 2, size);
  }

  template <int kRows>
  TW_INLINE static void add_values(Lines<float, kRows> output, Lines<float, kRows> weights,
                                   Matrix<float> values, int first, const float* keep) {
    if (std::count(keep, keep + kRows, 1.0F) < kRows) scale_rows(output, keep);
    prepare(weights.matrix(), weights.count, kRows);
    Product::template multiply<true>(output.matrix(), columns_of(values).from(0, first / 2),
                                     weights.matrix(), {output.count, kRows, weights.count / 2});
  }

  TW_INLINE static void prepare(Matrix<float> operand, int lines, int size) {
    Product::pair_lines(operand, operand, lines, size);
  }

  template <int kRows>
  TW_INLINE static void add_rows(Matrix<float> sums, Lines<float, kRows> weights,
                                 Matrix<float> rows, int row_count, int size) {
    alignas(kCacheLineBytes) float room[kGradientKeys * kRows / 2];
    const Matrix<float> paired{room, kRows / 2};
    Product::pair_columns(paired, weights.matrix(), weights.count, kRows);
    Product::template multiply<true>(sums, paired, rows,
                                     {weights.count, size, ceil_div(row_count, 2)});
  }

  template <int kRows>
  TW_INLINE static void add_keys(Matrix<float> sums, Lines<float, kRows> weights,
                                 Matrix<float> keys, int first, int row_count, int size) {
    alignas(kCacheLineBytes) float room[kRows * kGradientKeys / 2];
    const Matrix<float> by_row{room, kGradientKeys / 2};
    prepare(weights.matrix(), weights.count, kRows);
    Moves::transpose(by_row, weights.matrix(), weights.count / 2, row_count);
    Product::template multiply<true>(sums, by_row, keys.from(first / 2),
                                     {row_count, size, weights.count / 2});
  }

 private:
  // In pairs, the values fill half of their matrix. Transposed, they fill the other half.
  TW_INLINE static Matrix<float> columns_of(Matrix<float> values) {
    return {values[kValueLines / 2], kValueLines / 2};
  }
};
#endif

// As with_simd_types, for the passes whose tiles have enough rows for a matrix unit.
template <class Use>
auto with_tile_types(DType type, Use use) {
#if defined(TILEWISE_HAS_AMX) && !defined(TILEWISE_ONLY_SHAPE)
  if (type == DType::kBFloat16 && isa() == Isa::kAvx512MaybeAmx) {
    static const bool granted = AmxUnit::is_granted();
    if (granted) return use(BFloat16{}, Amx<AmxUnit>{});
  }
#endif
  return with_simd_types(type, use);
}

}  // namespace tw::kokkos
