// Warp-level MMA: d (16 x 8, fp32) += a (16 x 16) * b (16 x 8).
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/numbers.hpp"
#include "cuda/ptx/shared.cuh"

namespace tw::ptx {

// Turing's instruction sums over 8 elements, so it takes two.
struct MmaK8 {
  template <class Element>
  TW_DEVICE static void multiply(float* d, const Matrices& a, std::uint32_t b0, std::uint32_t b1) {
    static_assert(std::is_same_v<Element, Half>, "Turing has no bf16");
    half_step(d, a.pairs[0], a.pairs[1], b0);
    half_step(d, a.pairs[2], a.pairs[3], b1);
  }

 private:
  TW_DEVICE static void half_step(float* d, std::uint32_t a0, std::uint32_t a1, std::uint32_t b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a0), "r"(a1), "r"(b));
  }
};

// sm_80 and later.
struct MmaK16 {
  template <class Element>
  TW_DEVICE static void multiply(float* d, const Matrices& a, std::uint32_t b0, std::uint32_t b1) {
#define TW_MMA(TYPE)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "r"(b0), "r"(b1))
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
    __trap();  // In a file that is compiled for every card. The planner never sends Turing here.
#else
    // NOLINTNEXTLINE(bugprone-branch-clone): the branches differ in their assembly.
    if constexpr (std::is_same_v<Element, Half>) {
      TW_MMA("f16");
    } else {
      TW_MMA("bf16");
    }
#endif
#undef TW_MMA
  }
};

}  // namespace tw::ptx
