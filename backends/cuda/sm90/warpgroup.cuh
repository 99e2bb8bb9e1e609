// Warpgroups: their size, a warp's place in one, and ping-pong scheduling between them.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/tile/accumulator.cuh"

namespace tw::sm90 {

inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupThreads = kGroupWarps * cuda::kWarpSize;
inline constexpr int kGroupRows = 64;
inline constexpr int kSharedLimit = 227 * 1024;

// The first of this warp's 16 rows of a wgmma.
TW_DEVICE int warp_row() {
  return static_cast<int>(threadIdx.x % kGroupThreads / cuda::kWarpSize * 16);
}

// Where this lane points ldmatrix or stmatrix, in a tile of the warpgroup's 64 rows.
template <class Tile>
TW_DEVICE std::uint32_t warp_block(const Tile& tile) {
  const unsigned thread = ptx::fresh_thread_index() & (kGroupThreads - 1);
  return ptx::shared_address(&tile) +
         Tile::column_major_block(thread / cuda::kWarpSize * 16, thread % cuda::kWarpSize);
}

// FlashAttention-3's ping-pong barrier. Warpgroups issue their GEMMs in rotation, each between a
// wait() and a pass(), so that the softmax of one runs under the GEMMs of the next. Named barrier
// 1 + g joins warpgroup g with the one before it.
template <int kGroups>
struct PingPong {
  int group;

  TW_DEVICE void start() const {
    if (group == kGroups - 1) pass();
  }
  TW_DEVICE void wait() const { ptx::barrier_sync(1 + group, 2 * kGroupThreads); }
  // The rotation may be among the first few groups alone, and their number may change between laps.
  TW_DEVICE void pass(int groups = kGroups) const {
    ptx::barrier_arrive(1 + (group + 1 == groups ? 0 : group + 1), 2 * kGroupThreads);
  }
};

}  // namespace tw::sm90
