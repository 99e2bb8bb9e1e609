// Decoding on sm_90. Memory is the limit, so mma and cp.async do as well as wgmma and TMA would,
// and they take any page size and fp8. Hopper adds the conversion, and starts the second kernel
// early.
#pragma once

#include "cuda/common/decode_async.cuh"

namespace tw::sm90 {

namespace decode_tiles = cuda::decode_tiles;

struct DecodeChip {
  using Mma = ptx::MmaK16;
  static constexpr bool kConvertsFloat8 = true;
  static constexpr bool kOverlapsGrids = true;
};

template <class Element, const cuda::DecodeTiles& kTiles>
constexpr Kernel decode(const char* name) {
  return cuda::async_decode<Element, DecodeChip, kTiles>(name);
}

}  // namespace tw::sm90
