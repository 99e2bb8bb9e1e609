// Stands in for backends/cuda/ptx/float8.cuh: the same functions, on the model.
#pragma once

#include "cuda/ptx/math.cuh"

namespace tw::ptx {

inline std::uint32_t permute_bytes(std::uint32_t low, std::uint32_t high, unsigned selector) {
  const std::uint64_t bytes = std::uint64_t{high} << 32 | low;
  std::uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> (selector >> 4 * i & 7) * 8 & 0xFFU) << 8 * i;
  return result;
}

inline uint2 widen_halves(std::uint32_t word) {
  const auto byte = [&](int i) { return widen(Float8{static_cast<std::uint8_t>(word >> 8 * i)}); };
  return {pack<Half>(byte(0), byte(1)), pack<Half>(byte(2), byte(3))};
}

inline std::uint32_t pack_bytes(float a, float b, float c, float d) {
  const auto byte = [](float x) { return std::uint32_t{narrow<Float8>(x).bits}; };
  return byte(a) | byte(b) << 8 | byte(c) << 16 | byte(d) << 24;
}

}  // namespace tw::ptx
