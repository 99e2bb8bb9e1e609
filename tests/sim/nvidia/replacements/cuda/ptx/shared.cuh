// Stands in for backends/cuda/ptx/shared.cuh: the same functions, on the model.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#define TW_DEVICE inline

namespace tw::ptx {

struct Matrices {
  std::uint32_t pairs[4];
};

template <class Layout>
Layout& shared_memory() {
  return *static_cast<Layout*>(sim::nvidia::shared_memory(sizeof(Layout)));
}

using sim::nvidia::shared_address;

inline Matrices load_matrices(std::uint32_t row_address) {
  Matrices m;
  sim::nvidia::load_matrices(m.pairs, row_address, false);
  return m;
}

inline Matrices load_matrices_transposed(std::uint32_t row_address) {
  Matrices m;
  sim::nvidia::load_matrices(m.pairs, row_address, true);
  return m;
}

inline void store_matrices(std::uint32_t row_address, const Matrices& m) {
  sim::nvidia::store_matrices(m.pairs, row_address);
}

// Inlined, because the model tells instructions apart by their return addresses.
TW_INLINE uint4 load_shared(std::uint32_t address) {
  uint4 chunk;
  sim::nvidia::load_shared(&chunk, address, sizeof chunk);
  return chunk;
}

TW_INLINE uint2 load_shared_pair(std::uint32_t address) {
  uint2 pair;
  sim::nvidia::load_shared(&pair, address, sizeof pair);
  return pair;
}

TW_INLINE void store_shared(std::uint32_t address, uint4 chunk) {
  sim::nvidia::store_shared(address, &chunk, sizeof chunk);
}

TW_INLINE void store_shared(std::uint32_t address, uint2 pair) {
  sim::nvidia::store_shared(address, &pair, sizeof pair);
}

TW_INLINE void store_shared(std::uint32_t address, std::uint32_t word) {
  sim::nvidia::store_shared(address, &word, sizeof word);
}

inline int fresh_thread_index() { return static_cast<int>(threadIdx.x); }

template <class T>
T* opaque(T* pointer) {
  return pointer;
}

}  // namespace tw::ptx
