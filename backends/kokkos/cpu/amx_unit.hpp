// Intel's matrix unit, AMX: eight tile registers, which we always use as 16 lines of 64 bytes.
//
// These are not the compiler's intrinsics, because GCC's do not say which memory they touch.
#pragma once

#if defined(__x86_64__) && defined(__linux__)
#define TILEWISE_HAS_AMX

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>

#include "core/portability.hpp"

namespace tw::kokkos {

struct AmxUnit {
  // Whether the processor has it and Linux lets this process use it. Linux refuses if a thread's
  // signal stack has no space for the registers.
  static bool is_granted() {
    constexpr unsigned kTilesAndBFloat16 = 1U << 24 | 1U << 22;
    constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
    constexpr int kTileData = 18;               // XFEATURE_XTILEDATA
    unsigned unused = 0;
    unsigned features = 0;
    return __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) != 0 &&
           (features & kTilesAndBFloat16) == kTilesAndBFloat16 &&
           syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  }

  // A thread does this before it uses the registers, and releases them afterwards.
  static void configure() {
    struct alignas(64) Configuration {
      std::uint8_t palette = 1;
      std::uint8_t reserved[15] = {};
      std::uint16_t line_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      std::uint8_t lines[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    };
    static constexpr Configuration kConfiguration{};
    asm volatile("ldtilecfg %0" : : "m"(kConfiguration));
  }

  static void release() { asm volatile("tilerelease"); }

  template <int kTile>
  TW_INLINE static void clear() {
    asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
  }

  template <int kTile>
  TW_INLINE static void load(const void* first, std::ptrdiff_t pitch_bytes) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2"
                 :
                 : "r"(first), "r"(pitch_bytes), "i"(kTile)
                 : "memory");
  }

  template <int kTile>
  TW_INLINE static void store(void* first, std::ptrdiff_t pitch_bytes) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)"
                 :
                 : "r"(first), "r"(pitch_bytes), "i"(kTile)
                 : "memory");
  }

  // sum[i][j] += a[i][k] . b[k][j], for each k. The accumulator is fp32, and a and b are packed
  // bf16.
  template <int kSum, int kA, int kB>
  TW_INLINE static void multiply_add() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSum), "i"(kA), "i"(kB));
  }
};

}  // namespace tw::kokkos
#endif
