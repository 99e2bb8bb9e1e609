// What a tile policy of sm75 or sm80 says, and the shared memory that follows from it.
#pragma once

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

}  // namespace tw::cuda
