// The special-function unit, and conversions to and from 16-bit types.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "core/numbers.hpp"
#include "cuda/ptx/shared.cuh"

namespace tw::ptx {

// One instruction each. Their errors are far below a 16-bit type's rounding, apart from tanh's,
// which equals fp16's.
struct Math {
  TW_DEVICE static float exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
  TW_DEVICE static float log(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x * (1 / kLog2E<float>);
  }
  TW_DEVICE static float tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  }
  TW_DEVICE static float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
  TW_DEVICE static float abs(float x) { return fabsf(x); }
  TW_DEVICE static float max(float a, float b) { return fmaxf(a, b); }
  TW_DEVICE static float rounded_product(float a, float b) { return __fmul_rn(a, b); }

  TW_DEVICE static float widen(float x) { return x; }
  TW_DEVICE static float widen(BFloat16 x) { return tw::widen(x); }
  TW_DEVICE static float widen(Half x) { return __half2float(__ushort_as_half(x.bits)); }
};

template <class Element>
TW_DEVICE std::uint32_t pack(float low, float high) {
  if constexpr (std::is_same_v<Element, Half>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const std::uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const std::uint32_t&>(pair);
  }
}

}  // namespace tw::ptx
