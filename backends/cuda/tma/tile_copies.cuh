// What a producer warp does with whole tiles: TMA loads, L2 prefetches, and zeroing rows.
#pragma once

#include "core/sequence.hpp"
#include "cuda/ptx/tma.cuh"
#include "cuda/tile/accumulator.cuh"
#include "cuda/tile/shared_tile.hpp"

namespace tw::sm90 {

template <class Tile, class Move>
TW_DEVICE void for_each_panel(ptx::BoxCorner at, Move move) {
  TW_UNROLL
  for (int panel = 0; panel < Tile::kPanels; ++panel, at.column += Tile::kPanelColumns) {
    move(at, panel * Tile::kPanelBytes);
  }
}

// One thread starts loading a box into the tile, from `first_row` on. `landed` must already expect
// the bytes.
template <class Tile>
TW_DEVICE void start_load(Tile& tile, const CUtensorMap& map, ptx::BoxCorner corner,
                          ptx::MBarrier& landed, ptx::L2Policy policy, int first_row = 0) {
  const std::uint32_t first = ptx::shared_address(&tile) + first_row * cuda::kPanelRowBytes;
  for_each_panel<Tile>(corner, [&](ptx::BoxCorner at, int offset) TW_LAMBDA {
    ptx::tma_load(first + offset, map, at, landed, policy);
  });
}

// A converged warp starts loading a whole tile, and makes `landed` expect it.
template <class Tile>
TW_DEVICE void load_tile(Tile& tile, const CUtensorMap& map, ptx::BoxCorner corner,
                         ptx::MBarrier& landed, ptx::L2Policy policy) {
  if (ptx::elect_one()) {
    landed.arrive_expecting(Tile::kBytes);
    start_load(tile, map, corner, landed, policy);
  }
  __syncwarp();
}

// Into L2, by one thread.
template <class Tile>
TW_DEVICE void prefetch_tile(const CUtensorMap& map, ptx::BoxCorner corner) {
  for_each_panel<Tile>(corner,
                       [&](ptx::BoxCorner at, int) TW_LAMBDA { ptx::tma_prefetch(map, at); });
}

// TMA stops at the end of the tensor, not of the sequence, and 0 times a stray NaN is NaN. So rows
// that cannot matter are zeroed by a whole warp, before the tile is marked full.
template <class Tile>
TW_DEVICE void zero_rows(Tile& tile, Interval rows) {
#pragma unroll 1
  for (int offset = rows.begin * cuda::kPanelRowBytes + cuda::lane_index() * cuda::kChunkBytes;
       offset < rows.end * cuda::kPanelRowBytes; offset += cuda::kWarpSize * cuda::kChunkBytes) {
    TW_UNROLL
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      ptx::store_shared(ptx::shared_address(&tile) + panel * Tile::kPanelBytes + offset, uint4{});
    }
  }
  ptx::fence_async_proxy();
  __syncwarp();
}

}  // namespace tw::sm90
