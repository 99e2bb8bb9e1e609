// Tile policies of the HIP kernels. cmake/Kernels.cmake lists which are compiled.
//
// They follow from the size of LDS and of the register file, and not from any timing.
#pragma once

namespace tw::hip {

// Four waves of 32 rows on CDNA, and eight of 16 on RDNA.
inline constexpr int kThreads = 256;
inline constexpr int kQueryTile = 128;

// A tile of K or V is always 16 KiB, so two workgroups fit in a compute unit's 64 KiB.
struct Tiles {
  bool modified;  // Whether it takes more than plain scores.
  int head_size;  // Of q, k and v.
  int key_tile;
  int waves_per_simd;  // The fewest that the compiler must leave registers for.
};

namespace tiles {

// clang-format off
//                                   modified head  keys  waves
inline constexpr Tiles d64_plain    {false,   64,  128,   2};
inline constexpr Tiles d128_plain   {false,  128,   64,   2};
inline constexpr Tiles d256_plain   {false,  256,   32,   1};
inline constexpr Tiles d64_modified {true,    64,  128,   2};
inline constexpr Tiles d128_modified{true,   128,   64,   2};
inline constexpr Tiles d256_modified{true,   256,   32,   1};
// clang-format on

}  // namespace tiles

// In the backward pass a workgroup owns this many queries or keys, and the others stream past.
inline constexpr int kOwnedTile = kQueryTile;
inline constexpr int kStreamedTile = 32;

struct BackwardTiles {
  bool modified;
  int head_size;
};

namespace backward_tiles {

// clang-format off
//                                           modified head
inline constexpr BackwardTiles d64_plain    {false,   64};
inline constexpr BackwardTiles d128_plain   {false,  128};
inline constexpr BackwardTiles d256_plain   {false,  256};
inline constexpr BackwardTiles d64_modified {true,    64};
inline constexpr BackwardTiles d128_modified{true,   128};
inline constexpr BackwardTiles d256_modified{true,   256};
// clang-format on

}  // namespace backward_tiles
}  // namespace tw::hip
