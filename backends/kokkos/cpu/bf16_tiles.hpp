// bf16 on a processor that has instructions for it: AVX512-BF16 or AMX. The tiles are those of any
// CPU core, with other GEMMs and scores. As on a GPU, P is rounded to bf16, and accumulators are
// fp32.
#pragma once

#include <algorithm>

#include "kokkos/cpu/amx_unit.hpp"
#include "kokkos/cpu/score_gemm.hpp"
#include "kokkos/cpu/weight_gemms.hpp"

#ifdef __x86_64__
#include "kokkos/cpu/amx_gemm.hpp"
#include "kokkos/cpu/bf16_dot_gemm.hpp"
#include "kokkos/cpu/bf16_scores.hpp"
#include "kokkos/cpu/packed_bf16.hpp"
#endif

namespace tw::kokkos {

#ifdef __x86_64__
template <class Shape>
concept PacksBf16 = requires { typename Shape::PackedGemm; };

template <PacksBf16 Shape>
class ScoreGemm<BFloat16, Shape> {
 public:
  static constexpr bool kPacked = true;

  [[nodiscard]] TW_INLINE static int depth(int size) { return ceil_div(size, 2); }

  template <class T = BFloat16>
  TW_INLINE static void load(Matrix<float> to, const View& tensor, const Block& block,
                             Interval rows, int size) {
    SimdMoves<float, Shape>::template load<T, BFloat16>(to, tensor, block, rows, size);
  }

  template <int kRows>
  TW_INLINE static Lines<float, kRows> multiply(Lines<float, kRows> scores, Matrix<float> keys,
                                                Matrix<float> columns, int size) {
    Shape::PackedGemm::template multiply<false>(scores.matrix(), keys, columns,
                                                {scores.count, kRows, depth(size)});
    return scores;
  }
};

// add_values and add_keys overwrite their weights.
template <PacksBf16 Shape>
class WeightGemms<float, Shape> {
  using Gemm = typename Shape::PackedGemm;
  using Moves = SimdMoves<float, Shape>;

 public:
  static constexpr int kKeyStep = 32;  // The depth of an AMX tile.
  static constexpr int kValueLines = 128;
  template <int kRows>
  using Scores = Bf16Scores<kRows>;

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
    pack_lines(weights.matrix(), weights.matrix(), weights.count, kRows);
    Gemm::template multiply<true>(output.matrix(), columns_of(values).from(0, first / 2),
                                  weights.matrix(), {output.count, kRows, weights.count / 2});
  }

  // For add_rows and add_keys.
  template <class T>
  TW_INLINE static void load(Matrix<float> to, const View& tensor, const Block& block,
                             Interval rows, int size) {
    if (std::is_same_v<T, BFloat16> && tensor.column_stride == 1) {
      load_packed_lines(to, tensor, block, rows, size);
    } else {
      Moves::template load<T>(to, tensor, block, rows, size);
      pack_lines(to, to, rows.size(), size);
    }
  }

  template <int kRows>
  TW_INLINE static void add_rows(Matrix<float> gradient, Lines<float, kRows> weights,
                                 Matrix<float> rows, int row_count, int size) {
    alignas(kCacheLineBytes) float buffer[kGradientKeys * kRows / 2];
    const Matrix<float> packed{buffer, kRows / 2};
    pack_columns(packed, weights.matrix(), weights.count, kRows);
    Gemm::template multiply<true>(gradient, packed, rows,
                                  {weights.count, size, ceil_div(row_count, 2)});
  }

  template <int kRows>
  TW_INLINE static void add_keys(Matrix<float> gradient, Lines<float, kRows> weights,
                                 Matrix<float> keys, int first, int row_count, int size) {
    alignas(kCacheLineBytes) float buffer[kRows * kGradientKeys / 2];
    const Matrix<float> by_row{buffer, kGradientKeys / 2};
    pack_lines(weights.matrix(), weights.matrix(), weights.count, kRows);
    Moves::transpose(by_row, weights.matrix(), weights.count / 2, row_count);
    Gemm::template multiply<true>(gradient, by_row, keys.from(first / 2),
                                  {row_count, size, weights.count / 2});
  }

 private:
  // Packed, the values fill half of their matrix. Transposed, they fill the other half.
  TW_INLINE static Matrix<float> columns_of(Matrix<float> values) {
    return {values[kValueLines / 2], kValueLines / 2};
  }
};
#endif

// As with_simd_types, for the passes whose tiles have enough rows for packed bf16.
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
