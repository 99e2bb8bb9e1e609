// Stands in for backends/cuda/ptx/math.cuh: the same functions, on the model.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/numbers.hpp"
#include "cuda/ptx/shared.cuh"

namespace tw::ptx {

struct Math {
  static float exp2(float x) { return x < -126 ? 0 : std::exp2(x); }
  static float log(float x) { return std::log2(flushed(x)) * (1 / kLog2E<float>); }
  static float tanh(float x) { return std::tanh(x); }
  static float reciprocal(float x) { return flushed(1 / flushed(x)); }
  static float abs(float x) { return std::fabs(x); }
  static float max(float a, float b) { return b > a || std::isnan(a) ? b : a; }

  static float rounded_product(float a, float b) {
    const volatile float product = a * b;
    return product;
  }

  template <class T>
  static float widen(T x) {
    return tw::widen(x);
  }

 private:
  // The special-function unit has no subnormal numbers.
  static float flushed(float x) { return std::fabs(x) < 0x1p-126F ? std::copysign(0.0F, x) : x; }
};

template <class Element>
std::uint32_t pack(float low, float high) {
  return narrow<Element>(low).bits | std::uint32_t{narrow<Element>(high).bits} << 16;
}

}  // namespace tw::ptx
