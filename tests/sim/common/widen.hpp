// How both models' matrix units read their 16-bit operands.
#pragma once

#include <immintrin.h>

#include "core/numbers.hpp"

namespace sim {

// Eight fp16 or bf16 numbers as floats.
inline __m256 widen_eight(tw::DType type, __m128i bits) {
  if (type == tw::DType::kFloat16) return _mm256_cvtph_ps(bits);
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
}

}  // namespace sim
