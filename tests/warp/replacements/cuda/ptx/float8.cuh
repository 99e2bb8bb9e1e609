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

template <class Element>
std::uint32_t multiply_pairs(std::uint32_t a, std::uint32_t b) {
  const auto product = [&](int shift) {
    return widen(Element{static_cast<std::uint16_t>(a >> shift)}) *
           widen(Element{static_cast<std::uint16_t>(b >> shift)});
  };
  return pack<Element>(product(0), product(16));
}

template <class Element>
std::uint32_t widen_pair(std::uint16_t bytes) {
  return pack<Element>(widen(Float8{static_cast<std::uint8_t>(bytes)}),
                       widen(Float8{static_cast<std::uint8_t>(bytes >> 8)}));
}

}  // namespace tw::ptx
