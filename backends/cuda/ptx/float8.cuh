// What it takes to turn e4m3 into pairs of 16-bit elements, and floats into e4m3.
#pragma once

#include "cuda/ptx/math.cuh"

namespace tw::ptx {

// Each of the selector's four digits picks one of the eight bytes of `low` and `high`.
TW_DEVICE std::uint32_t permute_bytes(std::uint32_t low, std::uint32_t high, unsigned selector) {
  return __byte_perm(low, high, selector);
}

// sm_89 and later. Bytes 0 and 1, and bytes 2 and 3, as pairs of fp16.
TW_DEVICE uint2 widen_halves(std::uint32_t word) {
  uint2 pairs;
  asm("{\n.reg .b16 low, high;\nmov.b32 {low, high}, %2;\n"
      "cvt.rn.f16x2.e4m3x2 %0, low;\ncvt.rn.f16x2.e4m3x2 %1, high;\n}"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(word));
  return pairs;
}

// sm_89 and later. To e4m3, first value lowest. It saturates, and keeps a NaN.
TW_DEVICE std::uint32_t pack_bytes(float a, float b, float c, float d) {
  std::uint32_t word = 0;
  asm("{\n.reg .b16 low, high;\ncvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\nmov.b32 %0, {low, high};\n}"
      : "=r"(word)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return word;
}

}  // namespace tw::ptx
