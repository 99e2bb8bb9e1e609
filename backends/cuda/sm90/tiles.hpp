// Tile policies of the sm_90 forward kernel. cmake/Kernels.cmake lists which are compiled.
#pragma once

namespace tw::sm90 {

struct Tiles {
  bool modified;  // Whether it takes more than plain scores.
  int head_size;
  int value_size;
  int consumers;  // Warpgroups, with 64 query rows each.
  int key_tile;
  int stages;        // Buffers for K, and as many for V.
  int query_stages;  // With two, the output leaves by TMA through its query's buffer.
  bool query_in_registers;
  int teraflops;  // On an H100, with long sequences and no mask.
};

namespace tiles {

// clang-format off
//                                     modified head value  WGs  keys  stages  Q in registers
inline constexpr Tiles d64_plain      {false,   64,   64,   2,  128,  4, 2,   true,   500};
inline constexpr Tiles d64_tall_plain {false,   64,   64,   3,  128,  4, 2,   false,  640};
inline constexpr Tiles d96_plain      {false,   96,   96,   2,  128,  2, 2,   true,   680};
inline constexpr Tiles d128_plain     {false,  128,  128,   2,  128,  2, 2,   true,   790};
inline constexpr Tiles d192_plain     {false,  192,  128,   2,   96,  2, 2,   false,  790};
inline constexpr Tiles d256_plain     {false,  256,  256,   2,   64,  2, 1,   false,  830};
inline constexpr Tiles d64_modified   {true,    64,   64,   2,  128,  4, 2,   false,  350};
inline constexpr Tiles d128_modified  {true,   128,  128,   2,  128,  2, 2,   false,  550};
inline constexpr Tiles d256_modified  {true,   256,  256,   2,   64,  2, 1,   false,  700};
// clang-format on

}  // namespace tiles
}  // namespace tw::sm90
