// Operands in pairs, the form that a processor's bf16 products take: each float of a Matrix is
// really two bf16 values that are neighbours in the sum.
#pragma once

#include <immintrin.h>

#include "kokkos/simd_matrix.hpp"

namespace tw::kokkos {

[[gnu::target("avx512bw,avx512bf16")]] TW_INLINE __m512i narrow_both(const float* low,
                                                                     const float* high) {
  return reinterpret_cast<__m512i>(_mm512_cvtne2ps_pbh(_mm512_load_ps(high), _mm512_load_ps(low)));
}

// Rounds an even number of lines to bf16, for a sum over lines. It can work in place.
[[gnu::target("avx512bw,avx512bf16")]] inline void pair_lines(Matrix<float> to, Matrix<float> from,
                                                              int lines, int columns) {
  using Halves [[gnu::vector_size(64)]] = std::uint16_t;
  constexpr Halves kInTurns{0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                            8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
  for (int line = 0; line < lines; line += 2) {
    for (int c = 0; c < columns; c += 16) {
      const __m512i both = narrow_both(from[line] + c, from[line + 1] + c);
      _mm512_store_si512(to[line / 2] + c,
                         _mm512_permutexvar_epi16(reinterpret_cast<__m512i>(kInTurns), both));
    }
  }
}

// Likewise for a sum over columns, of which there are a multiple of 32.
[[gnu::target("avx512bw,avx512bf16")]] inline void pair_columns(Matrix<float> to,
                                                                Matrix<float> from, int lines,
                                                                int columns) {
  for (int line = 0; line < lines; ++line) {
    for (int c = 0; c < columns; c += 32)
      _mm512_store_si512(to[line] + c / 2, narrow_both(from[line] + c, from[line] + c + 16));
  }
}

}  // namespace tw::kokkos
