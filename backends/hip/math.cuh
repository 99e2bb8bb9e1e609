// The elementary functions of softmax on the transcendental unit, and rounding to 16 bits.
#pragma once

#include <type_traits>

#include "hip/isa.cuh"

namespace tw::hip {

struct Math {
  TW_DEVICE static float exp2(float x) { return isa::exp2(x); }
  TW_DEVICE static float log(float x) { return isa::log2(x) * (1 / kLog2E<float>); }
  TW_DEVICE static float reciprocal(float x) { return isa::reciprocal(x); }
  TW_DEVICE static float abs(float x) { return __builtin_fabsf(x); }
  TW_DEVICE static float max(float a, float b) { return __builtin_fmaxf(a, b); }
  TW_DEVICE static float rounded_product(float a, float b) { return isa::opaque(a * b); }

  // There is no such instruction. Near 0, where the quotient cancels, the series takes over.
  TW_DEVICE static float tanh(float x) {
    const float quotient = 1 - 2 * reciprocal(exp2(x * (2 * kLog2E<float>)) + 1);
    const float series = x * (1 - x * x * (1.0F / 3));
    return abs(x) < 0x1p-4F ? series : quotient;
  }

  TW_DEVICE static float widen(float x) { return x; }
  TW_DEVICE static float widen(BFloat16 x) { return tw::widen(x); }
  TW_DEVICE static float widen(Half x) { return isa::widen(x); }
};

// None of these chips rounds to bfloat16, and doing it properly takes five instructions a value.
enum class Rounding : std::uint8_t {
  kNearestEven,
  kNearestAway,  // Two instructions. Ties round away from zero.
  kQuick,        // One instruction. The same, but a NaN may become anything.
};

template <class Element, Rounding kRounding>
TW_DEVICE Word pack(float low, float high) {
  if constexpr (std::is_same_v<Element, Half>) {
    return isa::pack_halves(low, high);
  } else if constexpr (kRounding == Rounding::kQuick) {
    return isa::high_halves(bit_cast<Word>(low) + 0x8000U, bit_cast<Word>(high) + 0x8000U);
  } else if constexpr (kRounding == Rounding::kNearestAway) {
    const auto add_half_a_place = [](float x) TW_LAMBDA {
      return bit_cast<Word>(bit_cast<float>(bit_cast<Word>(x) & 0xFF800000U) * 0x1p-8F + x);
    };
    return isa::high_halves(add_half_a_place(low), add_half_a_place(high));
  } else {
    return isa::low_halves(narrow<BFloat16>(low).bits, narrow<BFloat16>(high).bits);
  }
}

}  // namespace tw::hip
