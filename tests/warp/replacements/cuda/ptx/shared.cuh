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
  return *static_cast<Layout*>(warp::shared_memory(sizeof(Layout)));
}

using warp::shared_address;

inline Matrices load_matrices(std::uint32_t row_address) {
  Matrices m;
  warp::load_matrices(m.pairs, row_address, false);
  return m;
}

inline Matrices load_matrices_transposed(std::uint32_t row_address) {
  Matrices m;
  warp::load_matrices(m.pairs, row_address, true);
  return m;
}

inline void store_matrices(std::uint32_t row_address, const Matrices& m) {
  warp::store_matrices(m.pairs, row_address);
}

// Inlined, so that the model can tell one call from another.
TW_INLINE uint4 load_shared(std::uint32_t address) {
  uint4 chunk;
  warp::load_shared(&chunk, address, sizeof chunk);
  return chunk;
}

TW_INLINE void store_shared(std::uint32_t address, uint4 chunk) {
  warp::store_shared(address, &chunk, sizeof chunk);
}

TW_INLINE void store_shared(std::uint32_t address, uint2 pair) {
  warp::store_shared(address, &pair, sizeof pair);
}

TW_INLINE void store_shared(std::uint32_t address, std::uint32_t word) {
  warp::store_shared(address, &word, sizeof word);
}

}  // namespace tw::ptx
