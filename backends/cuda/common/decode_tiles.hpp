// What a tile policy of a decode kernel says, and the shared memory that follows from it.
#pragma once

#include "core/softmax.hpp"
#include "cuda/common/swizzle.hpp"

namespace tw::cuda {

inline constexpr int kDecodeWarps = 4;
inline constexpr int kDecodeThreads = kDecodeWarps * 32;
inline constexpr int kDecodeRows = kDecodeWarps * 16;

struct DecodeTiles {
  bool fp8_cache;
  int head_size;
  int slices;      // In a stage. So many warps can share the same rows.
  int slice_keys;  // What a warp takes at a time.
  int stages;
  int blocks_per_processor;
};

template <const DecodeTiles& kTiles, bool kSwizzled = true>
struct DecodeShared {
  // Two fp8 elements pass for one of 16 bits.
  using Slice =
      SharedTile<kTiles.slice_keys, kTiles.head_size / (kTiles.fp8_cache ? 2 : 1), kSwizzled>;

  struct Stage {
    Slice k[kTiles.slices];
    Slice v[kTiles.slices];
  };

  // Eight rows of output from each warp. The padding makes the rows that one store spans fill the
  // banks, when each lane has a run of two floats; or, over fp8, of four.
  struct Handover {
    static constexpr int kRows = 8 * kDecodeWarps;
    static constexpr int kRun = kTiles.fp8_cache ? 4 : 2;
    static constexpr int kStride = kTiles.head_size + (kSwizzled ? 4 * kRun : 0);

    TW_INLINE static constexpr std::uint32_t offset(int row, int column) {
      return (row * kStride + column) * sizeof(float);
    }

    float outputs[kRows * kStride];
    Share<float> shares[kRows];
  };

  union {
    Stage stages[kTiles.stages];
    Handover handover;
  };
};

// For sm80 and sm90. Every stage is 32 KB.
namespace decode_tiles {

// clang-format off
//                                    fp8   head slices keys stages blocks
inline constexpr DecodeTiles d64     {false,  64,   4,   32,   2,    2};
inline constexpr DecodeTiles d128    {false, 128,   4,   16,   2,    2};
inline constexpr DecodeTiles d256    {false, 256,   2,   16,   3,    2};
inline constexpr DecodeTiles d128_fp8{true,  128,   4,   32,   3,    2};
inline constexpr DecodeTiles d256_fp8{true,  256,   4,   16,   3,    2};
// clang-format on

}  // namespace decode_tiles
}  // namespace tw::cuda
