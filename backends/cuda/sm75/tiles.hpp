// Tile policies of the sm_75 kernels. cmake/Kernels.cmake lists which are compiled.
#pragma once

#include "cuda/common/decode_tiles.hpp"
#include "cuda/common/mma_tiles.hpp"

namespace tw::sm75 {

using Tiles = cuda::MmaTiles;
using BackwardTiles = cuda::MmaBackwardTiles;

inline constexpr int kSharedLimit = 64 * 1024;

namespace tiles {

// clang-format off
//                                    modified head warps rows keys  Q in registers  blocks
inline constexpr Tiles d64_plain     {false,   64,   4,   32,  64,   true,   2,   298};
inline constexpr Tiles d128_plain    {false,  128,   8,   16,  64,   true,   1,   268};
inline constexpr Tiles d256_plain    {false,  256,   4,   16,  16,   false,  1,   200};
inline constexpr Tiles d64_modified  {true,    64,   4,   32,  64,   false,  2,   200};
inline constexpr Tiles d128_modified {true,   128,   8,   16,  64,   true,   1,   200};
inline constexpr Tiles d256_modified {true,   256,   4,   16,  16,   false,  1,   170};
// clang-format on

}  // namespace tiles

namespace backward_tiles {

// clang-format off
//                                            modified head warps keys sharers rows stages blocks
inline constexpr BackwardTiles d64_plain     {false,   64,   4,   32,    1,    32,   1,    1,   251};
inline constexpr BackwardTiles d128_plain    {false,  128,   4,   32,    2,    32,   1,    1,   220};
inline constexpr BackwardTiles d256_plain    {false,  256,   4,   16,    2,    16,   1,    1,   100};
inline constexpr BackwardTiles d64_modified  {true,    64,   8,   16,    1,    32,   1,    1,   150};
inline constexpr BackwardTiles d128_modified {true,   128,   4,   16,    1,    32,   1,    1,   150};
inline constexpr BackwardTiles d256_modified {true,   256,   4,   16,    2,    16,   1,    1,    90};
// clang-format on

}  // namespace backward_tiles

namespace decode_tiles {

// clang-format off
//                                      fp8   head slices keys stages blocks
inline constexpr cuda::DecodeTiles d64 {false,  64,   4,   32,   1,    2};
inline constexpr cuda::DecodeTiles d128{false, 128,   4,   16,   1,    2};
inline constexpr cuda::DecodeTiles d256{false, 256,   2,   16,   1,    1};
// clang-format on

}  // namespace decode_tiles
}  // namespace tw::sm75
