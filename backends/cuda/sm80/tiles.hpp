// Tile policies of the sm_80 kernels. cmake/Kernels.cmake lists which are compiled.
//
// An A100 has 163 KB of shared memory for a multiprocessor's blocks. sm_86, sm_89 and sm_120 have
// 99 KB, and get the policies that keep eight warps resident within that.
#pragma once

#include "cuda/common/mma_tiles.hpp"

namespace tw::sm80 {

using Tiles = cuda::MmaTiles;
using BackwardTiles = cuda::MmaBackwardTiles;

inline constexpr int kSharedLimit = 163 * 1024;

namespace tiles {

// clang-format off
//                                     modified head warps rows keys  Q in registers  blocks
inline constexpr Tiles d64_plain      {false,   64,   4,   32,  64,   true,   2,   353};
inline constexpr Tiles d128_plain     {false,  128,   4,   32,  64,   false,  2,   410};
inline constexpr Tiles d128_99k_plain {false,  128,   4,   32,  32,   false,  2,   372};
inline constexpr Tiles d256_plain     {false,  256,   8,   16,  64,   false,  1,   320};
inline constexpr Tiles d256_99k_plain {false,  256,   8,   16,  32,   false,  1,   290};
inline constexpr Tiles d64_modified   {true,    64,   4,   32,  64,   false,  2,   250};
inline constexpr Tiles d128_modified  {true,   128,   4,   16,  64,   true,   2,   250};
inline constexpr Tiles d256_modified  {true,   256,   8,   16,  32,   false,  1,   250};
// clang-format on

}  // namespace tiles

namespace backward_tiles {

// clang-format off
//                                             modified head warps keys sharers rows stages blocks
inline constexpr BackwardTiles d64_plain      {false,   64,   4,   32,    1,    32,   2,    2,   282};
inline constexpr BackwardTiles d64_99k_plain  {false,   64,   8,   32,    1,    32,   2,    1,   252};
inline constexpr BackwardTiles d128_plain     {false,  128,   8,   32,    2,    64,   2,    1,   278};
inline constexpr BackwardTiles d128_99k_plain {false,  128,   8,   16,    1,    16,   2,    1,   182};
inline constexpr BackwardTiles d256_plain     {false,  256,   8,   32,    4,    32,   2,    1,   210};
inline constexpr BackwardTiles d256_99k_plain {false,  256,   8,   16,    4,    16,   2,    1,   120};
inline constexpr BackwardTiles d64_modified   {true,    64,   8,   16,    1,    64,   2,    1,   200};
inline constexpr BackwardTiles d128_modified  {true,   128,   8,   16,    1,    16,   2,    1,   150};
inline constexpr BackwardTiles d256_modified  {true,   256,   8,   16,    4,    16,   2,    1,   110};
// clang-format on

}  // namespace backward_tiles
}  // namespace tw::sm80
