// Relaxed atomics on global memory, for the host and both kinds of GPU.
#pragma once

#include <cstdint>

#include "core/portability.hpp"

namespace tw {

// NOLINTBEGIN(readability-non-const-parameter): the builtins write through their pointers.

// Returns the value before.
TW_INLINE int atomic_increment(int* counter) {
#ifdef __CUDA_ARCH__
  return atomicAdd(counter, 1);
#else
  return __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED);
#endif
}

TW_INLINE void atomic_or(unsigned* word, unsigned bits) {
#ifdef __CUDA_ARCH__
  atomicOr(word, bits);
#else
  __atomic_fetch_or(word, bits, __ATOMIC_RELAXED);
#endif
}

// Stores `value` if the slot holds 0. Returns what it held.
TW_INLINE std::uint64_t atomic_claim(std::uint64_t* slot, std::uint64_t value) {
#ifdef __CUDA_ARCH__
  return atomicCAS(reinterpret_cast<unsigned long long*>(slot), 0, value);
#else
  std::uint64_t found = 0;
  __atomic_compare_exchange_n(slot, &found, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return found;
#endif
}

// NOLINTEND(readability-non-const-parameter)

template <class T>
TW_INLINE T atomic_read(const T* source) {
#ifdef __CUDA_ARCH__
  return *static_cast<const volatile T*>(source);
#else
  return __atomic_load_n(source, __ATOMIC_RELAXED);
#endif
}

}  // namespace tw
