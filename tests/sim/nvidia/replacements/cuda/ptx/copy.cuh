// Stands in for backends/cuda/ptx/copy.cuh: the same functions, on the model.
#pragma once

#include <cstdint>
#include <cstring>

#include "cuda/ptx/shared.cuh"

namespace tw::ptx {

inline uint4 load_global(const void* source, bool exists) {
  if (!exists) return {};
  sim::nvidia::check_alignment(source, sizeof(uint4));
  return *static_cast<const uint4*>(source);
}

inline void store_global(void* destination, uint4 chunk, bool exists) {
  if (!exists) return;
  sim::nvidia::check_alignment(destination, sizeof(uint4));
  *static_cast<uint4*>(destination) = chunk;
}

inline void prefetch_to_l1(const void* /*address*/) {}
inline void prefetch_to_l2(const void* /*address*/) {}

// Inlined, because the model tells instructions apart by their return addresses.
TW_INLINE void copy_async(std::uint32_t destination, const void* source, bool exists) {
  const uint4 chunk = load_global(source, exists);
  sim::nvidia::copy_async(destination, &chunk);
}

TW_INLINE void copy_async(std::uint32_t destination, const void* source, int bytes) {
  uint4 chunk{};
  if (bytes != 0) {
    sim::nvidia::check_alignment(source, sizeof chunk);
    std::memcpy(&chunk, source, bytes);
  }
  sim::nvidia::copy_async(destination, &chunk);
}

TW_INLINE void copy_async_streaming(std::uint32_t destination, const void* source) {
  copy_async(destination, source, true);
}

using sim::nvidia::commit_copies;

template <int kStillInFlight>
void wait_for_copies() {
  sim::nvidia::wait_for_copies(kStillInFlight);
}

}  // namespace tw::ptx
