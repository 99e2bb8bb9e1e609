// Tile policies of the sm_90 kernels. cmake/Kernels.cmake lists which are compiled.
#pragma once

#include "cuda/common/mma_tiles.hpp"

namespace tw::sm90 {

struct Tiles {
  bool modified;  // Whether it takes more than plain scores.
  int head_size;
  int value_size;
  int consumers;  // Warpgroups, with 64 query rows each.
  int key_tile;
  int stages;  // Buffers for K, and as many for V.
  int query_stages;
  bool query_in_registers;
  bool shared_output;  // Whether the warpgroups must share one buffer on the output's way out.
  // Visiting keys first to last lets the blocks of a head share their first loads. The other way
  // meets ALiBi's largest scores first, and so rescales less.
  bool ascends;
  bool speculates;  // Whether it does without the search for high scores: OnlineSoftmax::speculate.
  int teraflops;    // Its rough rate on an H100, by which the planner weighs it against the others.
  bool only_softcap = false;
};

namespace tiles {

// clang-format off
//                                    modified head value WGs keys  stages  Q in   shared ascends specu-
//                                                                  KV  Q   regs   output         lates
inline constexpr Tiles d64_short_plain{false,   64,  64,  2,   64,  8,  4,  true,  false, true,  true,  465};
inline constexpr Tiles d64_plain      {false,   64,  64,  3,  128,  4,  2,  false, false, true,  true,  670};
inline constexpr Tiles d64_tall_plain {false,   64,  64,  4,   64,  6,  2,  false, false, true,  true,  640};
inline constexpr Tiles d96_plain      {false,   96,  96,  3,   96,  2,  1,  false, false, true,  true,  750};
inline constexpr Tiles d128_plain     {false,  128, 128,  2,  128,  2,  1,  true,  false, true,  false, 795};
inline constexpr Tiles d192_plain     {false,  192, 128,  2,   96,  2,  1,  true,  false, true,  false, 795};
inline constexpr Tiles d256_plain     {false,  256, 256,  2,   64,  2,  1,  false, true,  false, false, 840};
inline constexpr Tiles d64_modified   {true,    64,  64,  2,  128,  4,  2,  false, false, false, false, 350};
inline constexpr Tiles d128_modified  {true,   128, 128,  2,  128,  2,  2,  false, false, false, false, 550};
inline constexpr Tiles d256_modified  {true,   256, 256,  2,   64,  2,  1,  false, true,  false, false, 700};
// A softcap doubles the special-function unit's work, and a third warpgroup keeps that unit busier.
inline constexpr Tiles d128_softcap   {true,   128, 128,  3,   64,  3,  1,  false, false, false, true,  665, true};

//                                             modified head warps rows keys  Q in registers  blocks
inline constexpr cuda::MmaTiles d64_tiny_plain{false,   64,   2,   16,  32,   true,   8,   240};
// clang-format on

}  // namespace tiles

// These go last to first, so that a huge score at the start of a sequence, as attention sinks have,
// cannot push the other keys' weights below the range of fp8.
namespace fp8_tiles {

// clang-format off
//                                    modified head value WGs keys  stages  Q in   shared ascends specu-
//                                                                  KV  Q   regs   output         lates
inline constexpr Tiles d64_plain      {false,   64,  64,  3,  128,  4,  2,  false, false, false, false, 660};
inline constexpr Tiles d128_plain     {false,  128, 128,  2,  128,  4,  1,  true,  false, false, false, 905};
inline constexpr Tiles d256_plain     {false,  256, 256,  2,   64,  4,  1,  false, false, false, false, 1080};
inline constexpr Tiles d128_modified  {true,   128, 128,  2,  128,  4,  2,  false, false, false, false, 680};
inline constexpr Tiles d256_modified  {true,   256, 256,  2,   64,  4,  1,  false, false, false, false, 845};
// clang-format on

}  // namespace fp8_tiles

struct BackwardTiles {
  bool modified;
  int head_size;
  int row_tile;
  // With 128, each of the two consumers has 64 keys. With 64 they share them. If they sum dQ,
  // they split the rows of S and dP, and the columns of dK and dV; if not, each takes two products.
  int key_tile;
  int stages;     // Buffers for Q and dO.
  int key_slots;  // Buffers that K and V share. With a third, both arrive before their job starts.
  bool sums_queries;  // Whether key tiles add their shares of dQ. If not, dQ has its own kernel.
  int teraflops;
};

namespace backward_tiles {

// clang-format off
//                                           modified head  rows  keys stages slots sums dQ
inline constexpr BackwardTiles d64_plain    {false,   64,  128,  128,   3,    3,   true,  590};
inline constexpr BackwardTiles d128_plain   {false,  128,   64,  128,   4,    2,   true,  680};
inline constexpr BackwardTiles d256_plain   {false,  256,   64,   64,   2,    2,   false, 540};
inline constexpr BackwardTiles d64_modified {true,    64,  128,  128,   3,    3,   true,  300};
inline constexpr BackwardTiles d128_modified{true,   128,   64,  128,   3,    2,   true,  450};
inline constexpr BackwardTiles d256_modified{true,   256,   64,   64,   2,    2,   true,  350};
// clang-format on

}  // namespace backward_tiles
}  // namespace tw::sm90
