// Stands in for backends/cuda/ptx/copy.cuh: the same functions, on the model.
#pragma once

#include <cstdint>
#include <cstring>

#include "cuda/ptx/shared.cuh"

namespace tw::ptx {

inline uint4 load_global(const void* source, bool exists) {
  if (!exists) return {};
  warp::check_alignment(source, sizeof(uint4));
  return *static_cast<const uint4*>(source);
}

inline void prefetch_to_l1(const void* /*address*/) {}
inline void prefetch_to_l2(const void* /*address*/) {}

// Inlined, so that the model can tell one call from another.
TW_INLINE void copy_async(std::uint32_t destination, const void* source, bool exists) {
  const uint4 chunk = load_global(source, exists);
  warp::copy_async(destination, &chunk);
}

TW_INLINE void copy_async(std::uint32_t destination, const void* source, int bytes) {
  uint4 chunk{};
  if (bytes != 0) {
    warp::check_alignment(source, sizeof chunk);
    std::memcpy(&chunk, source, bytes);
  }
  warp::copy_async(destination, &chunk);
}

using warp::commit_copies;

template <int kStillInFlight>
void wait_for_copies() {
  warp::wait_for_copies(kStillInFlight);
}

}  // namespace tw::ptx
