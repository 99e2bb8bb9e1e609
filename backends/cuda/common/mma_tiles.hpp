// What a tile policy of sm75 or sm80 says, and the shared memory that follows from it.
#pragma once

#include "cuda/common/key_job.hpp"
#include "cuda/common/swizzle.hpp"

namespace tw::cuda {

struct MmaTiles {
  bool modified;  // Whether it takes more than plain scores.
  int head_size;
  int warps;
  int warp_rows;  // With 32, each ldmatrix of K or V feeds twice the products.
  int key_tile;
  bool query_in_registers;
  int blocks_per_processor;
  int teraflops;  // Its rough rate on an H100, by which the planner weighs it against the others.
};

template <const MmaTiles& kTiles, bool kSwizzled = true>
struct MmaShared {
  static constexpr int kThreads = kTiles.warps * 32;
  using QueryTile = SharedTile<kTiles.warps * kTiles.warp_rows, kTiles.head_size, kSwizzled>;
  using KeyTile = SharedTile<kTiles.key_tile, kTiles.head_size, kSwizzled>;

  QueryTile q;
  KeyTile k;
  KeyTile v;
};

struct MmaBackwardTiles {
  bool modified;
  int head_size;
  int warps;
  int warp_keys;
  // How many warps share those keys, where one has too few registers for their dK and dV. They
  // split the rows of S and dP, and the columns of dK and dV.
  int sharers;
  int row_tile;
  int stages;  // Buffers for Q and dO.
  int blocks_per_processor;
  int teraflops;
};

template <const MmaBackwardTiles& kTiles, bool kSwizzled = true>
struct MmaBackwardShared {
  static constexpr int kThreads = kTiles.warps * 32;
  static constexpr int kKeys = kTiles.warps / kTiles.sharers * kTiles.warp_keys;
  using KeyTile = SharedTile<kKeys, kTiles.head_size, kSwizzled>;
  using RowTile = SharedTile<kTiles.row_tile, kTiles.head_size, kSwizzled>;
  using ScoreTile = HandedTile<kKeys, kTiles.row_tile>;
  using Terms = TermTile<kTiles.row_tile, kTiles.modified>;

  KeyTile k;
  KeyTile v;
  RowTile q[kTiles.stages];
  RowTile d_out[kTiles.stages];
  ScoreTile handed[kTiles.sharers == 1 ? 1 : 2];  // dS; and P, for the sharers.
  Terms terms[kTiles.stages];
  KeyJob<kTiles.row_tile, kKeys> job;
};

}  // namespace tw::cuda
