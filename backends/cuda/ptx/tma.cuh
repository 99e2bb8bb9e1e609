// The Tensor Memory Accelerator. One thread moves a box of a rank-4 tensor; what lies outside the
// tensor is read as zeros and never written.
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

// The encodings that createpolicy gives for a fraction of 1.
enum class L2Policy : std::uint64_t {
  kNormal = 0x1000000000000000,
  kEvictFirst = 0x12F0000000000000,
};

TW_DEVICE void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

TW_DEVICE void tma_load(std::uint32_t destination, const CUtensorMap& map, BoxCorner at,
                        MBarrier& landed, L2Policy policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(destination),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.batch), "r"(landed.address()),
      "l"(static_cast<std::uint64_t>(policy))
      : "memory");
}

TW_DEVICE void tma_prefetch(const CUtensorMap& map, BoxCorner at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.batch)
               : "memory");
}

TW_DEVICE void tma_store(const CUtensorMap& map, BoxCorner at, std::uint32_t source) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(
          &map),
      "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.batch), "r"(source)
      : "memory");
}

// Plain runs of bytes, with no map. Addresses and sizes are multiples of 16.
TW_DEVICE void bulk_load(std::uint32_t destination, const void* source, int bytes,
                         MBarrier& landed) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(destination),
      "l"(source), "r"(bytes), "r"(landed.address())
      : "memory");
}

TW_DEVICE void bulk_store(void* destination, std::uint32_t source, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(destination),
               "r"(source), "r"(bytes)
               : "memory");
}

// Adds each float to its counterpart, atomically. It counts as a store.
TW_DEVICE void bulk_add(float* destination, std::uint32_t source, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(
                   destination),
               "r"(source), "r"(bytes)
               : "memory");
}

// Returns when this thread's stores have left shared memory.
TW_DEVICE void tma_drain_stores() {
  asm volatile("cp.async.bulk.commit_group;\ncp.async.bulk.wait_group.read 0;" ::: "memory");
}

// After that: returns when they have arrived, and orders them before its later accesses.
TW_DEVICE void tma_complete_stores() {
  asm volatile("cp.async.bulk.wait_group 0;\nfence.proxy.async.global;" ::: "memory");
}

// Orders what this thread has seen of global memory before its later TMA operations.
TW_DEVICE void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

}  // namespace tw::ptx
