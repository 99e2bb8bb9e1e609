#include "sim/common/arithmetic.hpp"

#include <immintrin.h>

#include <cmath>

#include "core/numbers.hpp"

namespace sim {
namespace {

float flush_subnormal(float x) { return std::fabs(x) < 0x1p-126F ? std::copysign(0.0F, x) : x; }

}  // namespace

float exp2(float x) noexcept { return x < -126 ? 0 : std::exp2(x); }
float log2(float x) noexcept { return std::log2(flush_subnormal(x)); }
float reciprocal(float x) noexcept { return flush_subnormal(1 / flush_subnormal(x)); }

std::uint32_t pack_fp16(float low, float high) noexcept {
  return _mm_cvtsi128_si32(_mm_cvtps_ph(_mm_setr_ps(low, high, 0, 0), _MM_FROUND_TO_NEAREST_INT));
}

std::uint32_t pack_bf16(float low, float high) noexcept {
  return tw::narrow<tw::BFloat16>(low).bits | std::uint32_t{tw::narrow<tw::BFloat16>(high).bits}
                                                  << 16;
}

}  // namespace sim
