// Stands in for backends/cuda/ptx/mma.cuh: the same functions, on the model.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/numbers.hpp"
#include "cuda/ptx/shared.cuh"

namespace tw::ptx {

struct MmaK16 {
  template <class Element>
  static void multiply(float* d, const Matrices& a, std::uint32_t b0, std::uint32_t b1) {
    sim::nvidia::mma(kDTypeOf<Element>, d, a.pairs, b0, b1);
  }
};

// Turing's two m16n8k8 instructions together take the same registers as one m16n8k16.
struct MmaK8 {
  template <class Element>
  static void multiply(float* d, const Matrices& a, std::uint32_t b0, std::uint32_t b1) {
    static_assert(std::is_same_v<Element, Half>, "Turing has no bf16");
    MmaK16::multiply<Element>(d, a, b0, b1);
  }
};

}  // namespace tw::ptx
