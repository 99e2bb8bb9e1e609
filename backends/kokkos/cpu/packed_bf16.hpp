// Packed bf16 (VNNI layout), the form that a processor's bf16 dot products take: each float of a
// Matrix is really two bf16 values that are neighbours along the GEMM's K axis.
#pragma once

#include <immintrin.h>

#include "kokkos/cpu/simd_matrix.hpp"

namespace tw::kokkos {

// Takes values from the lower and the upper half of a vector alternately.
[[gnu::target("avx512bw")]] TW_INLINE __m512i interleave_halves(__m512i both) {
  using Halves [[gnu::vector_size(64)]] = std::uint16_t;
  constexpr Halves kOrder{0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                          8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
  return _mm512_permutexvar_epi16(reinterpret_cast<__m512i>(kOrder), both);
}

[[gnu::target("avx512bw,avx512bf16")]] TW_INLINE __m512i narrow_both(const float* low,
                                                                     const float* high) {
  return reinterpret_cast<__m512i>(_mm512_cvtne2ps_pbh(_mm512_load_ps(high), _mm512_load_ps(low)));
}

// Rounds an even number of lines to bf16, for a sum over lines. It can work in place.
[[gnu::target("avx512bw,avx512bf16")]] inline void pack_lines(Matrix<float> to, Matrix<float> from,
                                                              int lines, int columns) {
  for (int line = 0; line < lines; line += 2) {
    for (int c = 0; c < columns; c += 16) {
      const __m512i both = narrow_both(from[line] + c, from[line + 1] + c);
      _mm512_store_si512(to[line / 2] + c, interleave_halves(both));
    }
  }
}

// What SimdMoves::load and then pack_lines would give, for rows of neighbouring bf16 values.
[[gnu::target("avx512bw,avx512vl")]] inline void load_packed_lines(Matrix<float> to,
                                                                   const View& tensor,
                                                                   const Block& block,
                                                                   Interval rows, int columns) {
  const auto find = [&](int row) TW_LAMBDA {
    prefetch_ahead<BFloat16>(tensor, block, row, columns);
    return block.is_live(row) ? block.row<const BFloat16>(tensor, row) : nullptr;
  };
  for (int line = 0; line < rows.size(); line += 2) {
    const BFloat16* even = find(rows.begin + line);
    const BFloat16* odd = find(rows.begin + line + 1);
    for (int c = 0; c < columns; c += 16) {
      const __mmask16 present = (1U << std::min(columns - c, 16)) - 1;
      const __m256i low = even != nullptr ? _mm256_maskz_loadu_epi16(present, even + c) : __m256i{};
      const __m256i high = odd != nullptr ? _mm256_maskz_loadu_epi16(present, odd + c) : __m256i{};
      _mm512_store_si512(to[line / 2] + c,
                         interleave_halves(__m512i{low[0], low[1], low[2], low[3], high[0], high[1],
                                                   high[2], high[3]}));
    }
  }
}

// As pack_lines, for a sum over columns, of which there are a multiple of 32.
[[gnu::target("avx512bw,avx512bf16")]] inline void pack_columns(Matrix<float> to,
                                                                Matrix<float> from, int lines,
                                                                int columns) {
  for (int line = 0; line < lines; ++line) {
    for (int c = 0; c < columns; c += 32)
      _mm512_store_si512(to[line] + c / 2, narrow_both(from[line] + c, from[line] + c + 16));
  }
}

}  // namespace tw::kokkos
