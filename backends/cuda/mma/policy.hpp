// What a tile policy of sm75 or sm80 says, and the shared memory that follows from it.
#pragma once

#include "cuda/backward/key_job.hpp"
#include "cuda/tile/shared_tile.hpp"

namespace tw::cuda {

struct MmaForwardPolicy {
  int head_size;
  bool modified = false;  // Whether it takes score modifiers and dropout.
  int warps;
  int warp_rows;  // With 32, each ldmatrix of K or V feeds twice the MMAs.
  int key_tile;
  bool q_in_registers = false;
  int blocks_per_sm = 1;
  int teraflops;  // Its rough rate on an H100, by which the planner ranks it.
};

template <class Element, const MmaForwardPolicy& kPolicy, bool kSwizzled = true>
struct MmaShared {
  static constexpr int kThreads = kPolicy.warps * 32;
  using QueryTile =
      SharedTile<Element, kPolicy.warps * kPolicy.warp_rows, kPolicy.head_size, kSwizzled>;
  using KeyTile = SharedTile<Element, kPolicy.key_tile, kPolicy.head_size, kSwizzled>;

  QueryTile q;
  KeyTile k;
  KeyTile v;
};

struct MmaBackwardPolicy {
  int head_size;
  bool modified = false;
  bool has_all_keys = false;  // Whether it is for sequences whose keys fit one tile.
  int warps;
  int warp_keys;
  // How many warps work on the same keys, where one has too few registers for their dK and dV.
  // They split the rows of S and dP, and the columns of dK and dV.
  int warps_per_key = 1;
  int query_tile;
  int stages;  // Buffers for Q and dO.
  int blocks_per_sm = 1;
  int teraflops;
};

template <class Element, const MmaBackwardPolicy& kPolicy, bool kSwizzled = true>
struct MmaBackwardShared {
  static constexpr int kThreads = kPolicy.warps * 32;
  static constexpr int kKeys = kPolicy.warps / kPolicy.warps_per_key * kPolicy.warp_keys;
  using KeyTile = SharedTile<Element, kKeys, kPolicy.head_size, kSwizzled>;
  using QueryTile = SharedTile<Element, kPolicy.query_tile, kPolicy.head_size, kSwizzled>;
  using ScoreTile = ExchangeTile<kKeys, kPolicy.query_tile>;
  using Terms = TermTile<kPolicy.query_tile, kPolicy.modified>;

  KeyTile k;
  KeyTile v;
  QueryTile q[kPolicy.stages];
  QueryTile d_out[kPolicy.stages];
  ScoreTile exchange[kPolicy.warps_per_key == 1 ? 1 : 2];  // dS, and P if warps share keys.
  Terms terms[kPolicy.stages];
  KeyJob<kPolicy.query_tile, kKeys, kPolicy.modified> job;
};

}  // namespace tw::cuda
