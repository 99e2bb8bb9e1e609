// Warpgroups: their size, a warp's place in one, and taking turns at the tensor cores.
#pragma once

#include "cuda/common/accumulator.cuh"
#include "cuda/ptx/barrier.cuh"

namespace tw::sm90 {

inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupThreads = kGroupWarps * cuda::kWarpSize;
inline constexpr int kGroupRows = 64;
inline constexpr int kSharedLimit = 227 * 1024;

// The first of this warp's 16 rows of a product.
TW_DEVICE int warp_row() {
  return static_cast<int>(threadIdx.x % kGroupThreads / cuda::kWarpSize * 16);
}

// Taking turns keeps one warpgroup's products together, so that its other work falls under the
// next one's products. Barrier 1 + g joins warpgroup g with the one before it; the last one starts
// things off by passing once.
TW_DEVICE void wait_turn(int group) { ptx::barrier_sync(1 + group, 2 * kGroupThreads); }

TW_DEVICE void pass_turn(int group, int groups) {
  ptx::barrier_arrive(1 + (group + 1 == groups ? 0 : group + 1), 2 * kGroupThreads);
}

}  // namespace tw::sm90
