// TMA loads that zero the rows that cannot matter, so that a NaN in one never reaches a GEMM.
#pragma once

#include "cuda/tma/tile_copies.cuh"

namespace tw::sm90 {

// The rows of a tile that can matter. TMA itself gives zeros from row `present` on.
struct LiveRows {
  Interval live;
  int present;
};

// For one warp. A ragged tile lands on the warp's own barrier, and is marked full once it is
// zeroed.
class CleanLoader {
 public:
  // At a full barrier: one for the tile, and one from each lane for any zeros that it wrote.
  static constexpr int kArrivals = 1 + cuda::kWarpSize;

  TW_DEVICE explicit CleanLoader(ptx::MBarrier& landed) : landed_(landed) {}

  // start(barrier) is called by one lane.
  template <class Start, class... Tiles>
  TW_DEVICE void load(Start start, LiveRows rows, ptx::MBarrier& full, Tiles&... tiles) {
    constexpr int kRows = (Tiles::kRows + ...) / sizeof...(Tiles);
    const bool ragged = !rows.live.contains({0, smaller(rows.present, kRows)});
    if (ptx::elect_one()) start(ragged ? landed_ : full);
    __syncwarp();
    if (ragged) {
      landed_.wait(parity_);
      parity_ ^= 1;
      (zero_rows(tiles, {0, smaller(rows.live.begin, kRows)}), ...);
      (zero_rows(tiles, {larger(rows.live.end, 0), kRows}), ...);
      full.warp_arrive();
    }
    full.arrive();
  }

  template <class Tile>
  TW_DEVICE void load_tile(Tile& tile, const CUtensorMap& map, ptx::BoxCorner at, LiveRows rows,
                           ptx::MBarrier& full, ptx::L2Policy policy) {
    const auto start = [&](ptx::MBarrier& landed) TW_LAMBDA {
      landed.arrive_expecting(Tile::kBytes);
      start_load(tile, map, at, landed, policy);
    };
    load(start, rows, full, tile);
  }

 private:
  ptx::MBarrier& landed_;
  std::uint32_t parity_ = 0;
};

}  // namespace tw::sm90
