// bf16 on a processor that multiplies it in pairs. The tiles are those of any CPU core, with other
// products and scores. As on a GPU, weights are rounded to bf16, and sums are kept in fp32.
#pragma once

#include <algorithm>

#include "kokkos/amx_unit.hpp"
#include "kokkos/simd_dots.hpp"
#include "kokkos/simd_weighing.hpp"

#ifdef __x86_64__
#include "kokkos/amx_product.hpp"
#include "kokkos/pair_scores.hpp"
#include "kokkos/pairs.hpp"
#include "kokkos/vector_pair_product.hpp"
#endif

namespace tw::kokkos {

#ifdef __x86_64__
template <class Shape>
concept InPairs = requires { typename Shape::PairProduct; };

template <InPairs Shape>
class SimdDots<BFloat16, Shape> {
 public:
  static constexpr bool kInPairs = true;

  [[nodiscard]] TW_INLINE static int depth(int size) { return ceil_div(size, 2); }

  template <class T = BFloat16>
  TW_INLINE static void load(Matrix<float> to, const View& tensor, const Block& block,
                             Interval rows, int size) {
    SimdMoves<float, Shape>::template load<T, BFloat16>(to, tensor, block, rows, size);
  }

  template <int kRows>
  TW_INLINE static Lines<float, kRows> multiply(Lines<float, kRows> scores, Matrix<float> keys,
                                                Matrix<float> columns, int size) {
    Shape::PairProduct::template multiply<false>(scores.matrix(), keys, columns,
                                                 {scores.count, kRows, depth(size)});
    return scores;
  }
};

// add_values and add_keys overwrite their weights.
template <InPairs Shape>
class SimdWeighing<float, Shape> {
  using Product = typename Shape::PairProduct;
  using Moves = SimdMoves<float, Shape>;

 public:
  static constexpr int kKeyStep = 32;  // The depth of an AMX tile.
  static constexpr int kValueLines = 128;
  template <int kRows>
  using Scores = PairScores<kRows>;

  template <class T>
  TW_INLINE static void load_values(Matrix<float> to, const View& tensor, const Block& block,
                                    Interval keys, int size) {
    load<T>(to, tensor, block, keys, size);
    Moves::transpose(columns_of(to), to, keys.size() / 2, size);
  }

  template <int kRows>
  TW_INLINE static void add_values(Lines<float, kRows> output, Lines<float, kRows> weights,
                                   Matrix<float> values, int first, const float* keep) {
    if (std::count(keep, keep + kRows, 1.0F) < kRows) scale_rows(output, keep);
    pair_lines(weights.matrix(), weights.matrix(), weights.count, kRows);
    Product::template multiply<true>(output.matrix(), columns_of(values).from(0, first / 2),
                                     weights.matrix(), {output.count, kRows, weights.count / 2});
  }

  // For the next two.
  template <class T>
  TW_INLINE static void load(Matrix<float> to, const View& tensor, const Block& block,
                             Interval rows, int size) {
    if (std::is_same_v<T, BFloat16> && tensor.column_stride == 1) {
      load_paired_lines(to, tensor, block, rows, size);
    } else {
      Moves::template load<T>(to, tensor, block, rows, size);
      pair_lines(to, to, rows.size(), size);
    }
  }

  template <int kRows>
  TW_INLINE static void add_rows(Matrix<float> sums, Lines<float, kRows> weights,
                                 Matrix<float> rows, int row_count, int size) {
    alignas(kCacheLineBytes) float room[kGradientKeys * kRows / 2];
    const Matrix<float> paired{room, kRows / 2};
    pair_columns(paired, weights.matrix(), weights.count, kRows);
    Product::template multiply<true>(sums, paired, rows,
                                     {weights.count, size, ceil_div(row_count, 2)});
  }

  template <int kRows>
  TW_INLINE static void add_keys(Matrix<float> sums, Lines<float, kRows> weights,
                                 Matrix<float> keys, int first, int row_count, int size) {
    alignas(kCacheLineBytes) float room[kRows * kGradientKeys / 2];
    const Matrix<float> by_row{room, kGradientKeys / 2};
    pair_lines(weights.matrix(), weights.matrix(), weights.count, kRows);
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

// As with_simd_types, for the passes whose tiles have enough rows for products in pairs.
template <class Use>
auto with_tile_types(DType type, Use use) {
#if defined(__x86_64__) && !defined(TILEWISE_ONLY_SHAPE)
  if (type == DType::kBFloat16 && isa() == Isa::kAvx512Bf16) return use(BFloat16{}, Avx512Bf16{});
#endif
#if defined(TILEWISE_HAS_AMX) && !defined(TILEWISE_ONLY_SHAPE)
  if (type == DType::kBFloat16 && isa() == Isa::kAvx512MaybeAmx) {
    static const bool granted = AmxUnit::is_granted();
    if (granted) return use(BFloat16{}, Amx<AmxUnit>{});
  }
#endif
  return with_simd_types(type, use);
}

}  // namespace tw::kokkos
