// Stands in for what nvcc gives every .cu file: keywords, vector types, intrinsics and launches.
#pragma once

#include <cmath>
#include <cstdint>
#include <utility>

#include "cuda_runtime_api.h"
#include "sim/nvidia/instructions.hpp"

// There is no __shared__: a kernel takes all its shared memory from ptx::shared_memory.
#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

inline constexpr const sim::nvidia::Index& threadIdx = sim::nvidia::position.thread;
inline constexpr const sim::nvidia::Index& blockIdx = sim::nvidia::position.block;
inline constexpr const sim::nvidia::Index& blockDim = sim::nvidia::position.block_size;
inline constexpr const sim::nvidia::Index& gridDim = sim::nvidia::position.grid_size;

// ---- Vectors ----

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

// ---- Arithmetic ----

inline int min(int a, int b) { return tw::smaller(a, b); }
inline int max(int a, int b) { return tw::larger(a, b); }
inline int __vimax3_s32(int a, int b, int c) { return max(max(a, b), c); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __float_as_int(float x) { return tw::bit_cast<int>(x); }
inline unsigned __float_as_uint(float x) { return tw::bit_cast<unsigned>(x); }
inline float __int_as_float(int x) { return tw::bit_cast<float>(x); }
inline float __uint_as_float(unsigned x) { return tw::bit_cast<float>(x); }

// ---- Warps and blocks ----

inline void __syncthreads() { sim::nvidia::sync_threads(); }
inline void __syncwarp(unsigned mask = ~0U) { sim::nvidia::sync_warp(mask); }

inline unsigned __ballot_sync(unsigned mask, bool flag) { return sim::nvidia::ballot(mask, flag); }
inline int __any_sync(unsigned mask, bool flag) { return sim::nvidia::ballot(mask, flag) != 0; }
inline int __all_sync(unsigned mask, bool flag) { return sim::nvidia::ballot(mask, !flag) == 0; }

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  std::uint64_t word = 0;
  __builtin_memcpy(&word, &value, sizeof value);
  word = sim::nvidia::shuffle(mask, word,
                              (sim::nvidia::position.lane & -width) | (source & (width - 1)));
  __builtin_memcpy(&value, &word, sizeof value);
  return value;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const std::uint64_t bytes = std::uint64_t{high} << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return __shfl_sync(mask, value, sim::nvidia::position.lane ^ bits);
}

inline int __reduce_add_sync(unsigned mask, int value) {
  for (int bit = 1; bit < 32; bit *= 2) value += __shfl_xor_sync(mask, value, bit);
  return value;
}

// ---- Global memory. One lane runs at a time, so every access is atomic and in order. ----

inline void __threadfence() {}

template <class T>
T __ldg(const T* source) {
  return *source;
}

template <class T>
T __ldcg(const T* source) {
  return *source;
}

template <class T>
T atomicAdd(T* sum, std::type_identity_t<T> term) {
  return std::exchange(*sum, *sum + term);
}

inline unsigned atomicInc(unsigned* count, unsigned last) {
  return std::exchange(*count, *count >= last ? 0 : *count + 1);
}

// ---- Launches ----

namespace sim::nvidia {
cudaError_t launch(const cudaLaunchConfig_t& config, const void* function,
                   void (*call)(const void* closure), const void* closure);
}

template <class Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Arguments),
                               const std::type_identity_t<Arguments>& arguments) {
  static_assert(sizeof(Arguments) <= 4096);
  const auto closure = [&] { kernel(arguments); };
  return sim::nvidia::launch(
      *config, reinterpret_cast<const void*>(kernel),
      [](const void* erased) { (*static_cast<decltype(&closure)>(erased))(); }, &closure);
}
