// Scores between packed bf16 GEMMs, which are so fast that softmax's cost matters.
//
// So these are rescaled lazily, as on a GPU, and their two passes are written for AVX-512.
#pragma once

#include <immintrin.h>

#include "kokkos/cpu/simd_matrix.hpp"

namespace tw::kokkos {

template <int kRowCount>
struct Bf16Scores : Lines<float, kRowCount> {
  static constexpr bool kLazyRescale = true;

  // Weights come in multiples of 32 keys. Four at a time hide the latency of the maximum.
  [[gnu::target("avx512f")]] void raise_to_maxima(float* top) const {
    for (int row = 0; row < kRowCount; row += kLanes) {
      __m512 maxima = _mm512_loadu_ps(top + row);
      for (int key = 0; key < this->count; key += 4) {
        maxima = raised(maxima, raised(raised(at(row, key), at(row, key + 1)),
                                       raised(at(row, key + 2), at(row, key + 3))));
      }
      _mm512_storeu_ps(top + row, maxima);
    }
  }

  [[gnu::target("avx512f,avx512dq")]] void exponentiate(float factor, const float* shift,
                                                        float* sums) const {
    const Bf16Scores scores = *this;  // No store to a vector can change this copy.
    for (int row = 0; row < kRowCount; row += kLanes) {
      const __m512 shifts = _mm512_loadu_ps(shift + row);
      __m512 sum = _mm512_setzero_ps();
#pragma GCC unroll 4
      for (int key = 0; key < scores.count; ++key) {
        __m512& score = scores.at(row, key);
        score = exp2(_mm512_fmadd_ps(score, _mm512_set1_ps(factor), shifts));
        sum += score;
      }
      _mm512_storeu_ps(sums + row, sum);
    }
  }

 private:
  static constexpr int kLanes = 16;

  [[nodiscard]] TW_INLINE __m512& at(int row, int key) const {
    return reinterpret_cast<__m512&>((*this)(row, key));
  }

  [[gnu::target("avx512f")]] TW_INLINE static __m512 raised(__m512 a, __m512 b) {
    return a > b ? a : b;
  }

  // The polynomial is the minimax one for 2^f on [0, 1], and errs by under 1e-7 of the result.
  // Results below the normal range become 0, since the processor is slow to make them.
  [[gnu::target("avx512f,avx512dq")]] TW_INLINE static __m512 exp2(__m512 x) {
    const __m512 f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    __m512 power = f * 1.86713017e-3F + 9.01702978e-3F;
    // NOLINTNEXTLINE(modernize-use-std-numbers): a minimax coefficient is only near ln 2.
    for (const float coefficient : {5.57999127e-2F, 0.240164444F, 0.693151295F, 1.0F})
      power = power * f + coefficient;
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, _mm512_set1_ps(-126), _CMP_NLT_UQ), power,
                                  x);
  }
};

}  // namespace tw::kokkos
