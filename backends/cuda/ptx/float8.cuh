// What it takes to turn e4m3 into pairs of 16-bit elements.
#pragma once

#include "cuda/ptx/math.cuh"

namespace tw::ptx {

// Each of the selector's four digits picks one of the eight bytes of `low` and `high`.
TW_DEVICE std::uint32_t permute_bytes(std::uint32_t low, std::uint32_t high, unsigned selector) {
  return __byte_perm(low, high, selector);
}

// sm_80 and later. Subnormal numbers are kept.
template <class Element>
TW_DEVICE std::uint32_t multiply_pairs(std::uint32_t a, std::uint32_t b) {
  constexpr std::uint32_t kNegativeZeros = 0x80008000U;
  if constexpr (std::is_same_v<Element, Half>) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(kNegativeZeros));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(kNegativeZeros));
  }
  return a;
}

// sm_89 and later.
template <class Element>
TW_DEVICE std::uint32_t widen_pair(std::uint16_t bytes) {
  std::uint32_t halves = 0;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(bytes));
  if constexpr (std::is_same_v<Element, Half>) {
    return halves;
  } else {
    const float2 wide = __half22float2(reinterpret_cast<const __half2&>(halves));
    return pack<Element>(wide.x, wide.y);
  }
}

}  // namespace tw::ptx
