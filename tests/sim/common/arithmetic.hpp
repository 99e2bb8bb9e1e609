// Scalar instructions that NVIDIA's and AMD's chips have in common. They are compiled apart from
// the kernels, and so without ASan.
#pragma once

#include <cstdint>

namespace sim {

// The special-function units flush subnormal operands and results to zero.
[[gnu::const]] float exp2(float x) noexcept;
[[gnu::const]] float log2(float x) noexcept;
[[gnu::const]] float reciprocal(float x) noexcept;

// Two 16-bit numbers in one register, each rounded to nearest even.
[[gnu::const]] std::uint32_t pack_fp16(float low, float high) noexcept;
[[gnu::const]] std::uint32_t pack_bf16(float low, float high) noexcept;

}  // namespace sim
