// Element types. The narrow ones are storage only: arithmetic happens in float.
#pragma once

#include <cstdint>
#include <limits>
#include <numbers>
#include <type_traits>

#include "core/portability.hpp"

namespace tw {

// The values are those of tw_dtype.
enum class DType : std::uint8_t {
  kAbsent,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kFloat8E4M3,
  kInt32,
  kInt64,
  kBool,
};

struct Half {
  std::uint16_t bits;
};

struct BFloat16 {
  std::uint16_t bits;
};

// e4m3: no infinity, one NaN of each sign, and 448 at most.
struct Float8 {
  std::uint8_t bits;
};

template <class T>
inline constexpr DType kDTypeOf = DType::kAbsent;
template <>
inline constexpr DType kDTypeOf<Float8> = DType::kFloat8E4M3;
template <>
inline constexpr DType kDTypeOf<Half> = DType::kFloat16;
template <>
inline constexpr DType kDTypeOf<BFloat16> = DType::kBFloat16;
template <>
inline constexpr DType kDTypeOf<float> = DType::kFloat32;
template <>
inline constexpr DType kDTypeOf<double> = DType::kFloat64;

TW_INLINE constexpr int bytes_of(DType type) {
  using enum DType;
  if (type == kFloat64 || type == kInt64) return 8;
  if (type == kFloat32 || type == kInt32) return 4;
  return type == kFloat16 || type == kBFloat16 ? 2 : 1;
}

template <class Real>
inline constexpr Real kInfinity = std::numeric_limits<Real>::infinity();

template <class Real>
inline constexpr Real kNotANumber = std::numeric_limits<Real>::quiet_NaN();

template <class Real>
inline constexpr Real kLog2E = std::numbers::log2e_v<Real>;

// The lowest finite value, which in a bias hides a key.
template <class T>
inline constexpr auto kLowestOf = std::numeric_limits<T>::lowest();
template <>
inline constexpr auto kLowestOf<Half> = -65504.0F;
template <>
inline constexpr auto kLowestOf<BFloat16> = -0x1.FEp127F;

// The conversions have no branches, so that loops over them vectorise.

TW_INLINE float widen(float x) { return x; }
TW_INLINE double widen(double x) { return x; }
TW_INLINE float widen(BFloat16 x) { return bit_cast<float>(std::uint32_t{x.bits} << 16); }

TW_INLINE float widen(Half x) {
  const std::uint32_t sign = (x.bits & 0x8000U) << 16;
  const std::uint32_t magnitude = x.bits & 0x7FFFU;
  const std::uint32_t rebias = magnitude >= 0x7C00U ? 224U << 23 : 112U << 23;
  const std::uint32_t normal = (magnitude << 13) + rebias;
  const auto subnormal =
      bit_cast<std::uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
  return bit_cast<float>(sign | (magnitude < 0x0400U ? subnormal : normal));
}

TW_INLINE float widen(Float8 x) {
  const std::uint32_t sign = (x.bits & 0x80U) << 24;
  const std::uint32_t magnitude = x.bits & 0x7FU;
  const std::uint32_t normal = (magnitude << 20) + (magnitude == 0x7FU ? 240U << 23 : 120U << 23);
  const auto subnormal =
      bit_cast<std::uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-9F);
  return bit_cast<float>(sign | (magnitude < 8 ? subnormal : normal));
}

// Rounds to nearest, ties to even. Float8 saturates.
template <class T, class Real>
TW_INLINE T narrow(Real x) {
  if constexpr (std::is_floating_point_v<T>) {
    return static_cast<T>(x);
  } else if constexpr (std::is_same_v<T, Float8>) {
    const auto bits = bit_cast<std::uint32_t>(static_cast<float>(x));
    const std::uint32_t magnitude = bits & 0x7FFFFFFFU;
    const std::uint32_t normal =
        (magnitude - (120U << 23) + 0x7FFFFU + ((magnitude >> 20) & 1U)) >> 20;
    const std::uint32_t subnormal =
        bit_cast<std::uint32_t>(bit_cast<float>(magnitude) + 0x1p14F) - (141U << 23);
    const std::uint32_t rounded = magnitude < (121U << 23) ? subnormal : smaller(normal, 0x7EU);
    return T{static_cast<std::uint8_t>(((bits >> 24) & 0x80U) |
                                       (magnitude > 0x7F800000U ? 0x7FU : rounded))};
  } else {
    const auto bits = bit_cast<std::uint32_t>(static_cast<float>(x));
    const std::uint32_t sign = (bits >> 16) & 0x8000U;
    const std::uint32_t magnitude = bits & 0x7FFFFFFFU;
    std::uint32_t rounded = 0;
    if constexpr (std::is_same_v<T, BFloat16>) {
      rounded = (magnitude + 0x7FFFU + ((magnitude >> 16) & 1U)) >> 16;
    } else {
      const std::uint32_t normal =
          (magnitude - (112U << 23) + 0xFFFU + ((magnitude >> 13) & 1U)) >> 13;
      // A float near 0.5 has the spacing of fp16's subnormals, so this addition does the rounding.
      const std::uint32_t subnormal =
          bit_cast<std::uint32_t>(bit_cast<float>(magnitude) + 0.5F) - (126U << 23);
      rounded = magnitude < (113U << 23) ? subnormal : smaller(normal, 0x7C00U);
    }
    return T{static_cast<std::uint16_t>(sign | (magnitude > 0x7F800000U ? 0x7FFFU : rounded))};
  }
}

}  // namespace tw
