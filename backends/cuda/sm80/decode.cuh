// Decoding on sm_80, which widens fp8 with integer instructions.
#pragma once

#include "cuda/common/decode_async.cuh"

namespace tw::sm80 {

namespace decode_tiles = cuda::decode_tiles;

struct DecodeChip {
  using Mma = ptx::MmaK16;
  static constexpr bool kConvertsFloat8 = false;
  static constexpr bool kOverlapsGrids = false;
};

template <class Element, const cuda::DecodeTiles& kTiles>
constexpr Kernel decode(const char* name) {
  return cuda::async_decode<Element, DecodeChip, kTiles>(name);
}

}  // namespace tw::sm80
