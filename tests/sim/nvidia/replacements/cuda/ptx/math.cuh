// Stands in for backends/cuda/ptx/math.cuh: the same functions, on the model.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/numbers.hpp"
#include "cuda/ptx/shared.cuh"
#include "sim/common/arithmetic.hpp"

namespace tw::ptx {

struct Math {
  static float exp2(float x) { return sim::exp2(x); }
  static float log(float x) { return sim::log2(x) * (1 / kLog2E<float>); }
  static float tanh(float x) { return std::tanh(x); }
  static float reciprocal(float x) { return sim::reciprocal(x); }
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
};

template <class Element>
std::uint32_t pack(float low, float high) {
  return kDTypeOf<Element> == DType::kFloat16 ? sim::pack_fp16(low, high)
                                              : sim::pack_bf16(low, high);
}

}  // namespace tw::ptx
