// The few spellings that differ between host, CUDA and HIP compilers.
#pragma once

#include <cstdint>

#if defined(__CUDACC__) || defined(__HIPCC__)
#define TW_INLINE __host__ __device__ inline __attribute__((always_inline))
#else
#define TW_INLINE inline __attribute__((always_inline))
#endif

// Follows a lambda's parameter list. A real call would spill a fragment out of its registers.
#define TW_LAMBDA __attribute__((always_inline))

// Keeps a rare branch out of a main loop's instruction stream.
#define TW_RARELY(condition) __builtin_expect(static_cast<bool>(condition), 0)

// On a GPU, loops over a fragment must unroll so that it stays in registers. On a CPU they must
// stay loops so that they vectorise.
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#define TW_UNROLL _Pragma("unroll")
#define TW_KEEP_LOOP _Pragma("unroll 2")  // Where more would overflow the instruction cache.
#define TW_NO_UNROLL _Pragma("unroll 1")  // Where copies of the body would only cost space.
#else
#define TW_UNROLL
#define TW_KEEP_LOOP
#define TW_NO_UNROLL
#endif

namespace tw {

// The standard library's forms take references and are not all callable on a device.
template <class T>
TW_INLINE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
TW_INLINE constexpr T larger(T a, T b) {
  return b > a ? b : a;
}

template <class T>
TW_INLINE constexpr T clamped(T value, T lowest, T highest) {
  return smaller(larger(value, lowest), highest);
}

template <class T>
TW_INLINE constexpr T ceil_div(T numerator, T denominator) {
  return (numerator + denominator - 1) / denominator;
}

TW_INLINE int count_bits(std::uint64_t bits) {
#ifdef __CUDA_ARCH__
  return __popcll(bits);
#else
  return __builtin_popcountll(bits);
#endif
}

// This and the next are for a word that is not 0.
TW_INLINE int highest_bit(unsigned bits) {
#ifdef __CUDA_ARCH__
  return 31 - __clz(static_cast<int>(bits));
#else
  return 31 - __builtin_clz(bits);
#endif
}

TW_INLINE int lowest_bit(unsigned bits) { return highest_bit(bits & (0 - bits)); }

template <class To, class From>
TW_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace tw
