// Stands in for backends/cuda/ptx/tma.cuh: the same functions, on the model.
#pragma once

#include <cuda.h>

#include "cuda/ptx/barrier.cuh"

namespace tw::ptx {

struct BoxCorner {
  int column;
  int row;
  int head;
  int batch;
};

enum class L2Policy : std::uint8_t { kNormal, kEvictFirst };

inline void prefetch_tensor_map(const CUtensorMap& /*map*/) {}
inline void tma_prefetch(const CUtensorMap& /*map*/, BoxCorner /*at*/) {}

inline void tma_load(std::uint32_t destination, const CUtensorMap& map, BoxCorner at,
                     MBarrier& landed, L2Policy /*policy*/) {
  sim::nvidia::tma_load(destination, map, {at.column, at.row, at.head, at.batch}, landed.address());
}

inline void tma_store(const CUtensorMap& map, BoxCorner at, std::uint32_t source) {
  sim::nvidia::tma_store(map, {at.column, at.row, at.head, at.batch}, source);
}

inline void bulk_load(std::uint32_t destination, const void* source, int bytes, MBarrier& landed) {
  sim::nvidia::bulk_load(destination, source, bytes, landed.address());
}

inline void bulk_store(void* destination, std::uint32_t source, int bytes) {
  sim::nvidia::bulk_store(destination, source, bytes, false);
}

inline void bulk_add(float* destination, std::uint32_t source, int bytes) {
  sim::nvidia::bulk_store(destination, source, bytes, true);
}

inline void tma_drain_stores() {
  sim::nvidia::commit_stores();
  sim::nvidia::wait_for_stores(0, true);
}

inline void tma_complete_stores() { sim::nvidia::wait_for_stores(0, false); }

inline void fence_async_global() {}

}  // namespace tw::ptx
