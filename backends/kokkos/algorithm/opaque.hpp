// Ways to hide from nvcc where a value came from, so that it keeps a main loop short. They do
// nothing under other compilers.
#pragma once

#include "core/fragment.hpp"
#include "core/sequence.hpp"

namespace tw::kokkos {

// For a pointer or an integer. What a rare branch computes from it is not hoisted out of the loop,
// where it would take registers from the GEMMs, and a constant added to it stays an immediate.
template <class T>
TW_INLINE T opaque(T value) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == sizeof(int)) {
    asm volatile("" : "+r"(value));
  } else {
    asm volatile("" : "+l"(value));
  }
#endif
  return value;
}

TW_INLINE TileCoord opaque(TileCoord at) {
  return {opaque(at.batch), opaque(at.head), opaque(at.row), opaque(at.key)};
}

// Its window is then kept in registers, rather than worked out from the problem for each tile. A
// whole warp must pass the same sequence.
TW_INLINE Sequence pinned(Sequence sequence) {
#ifdef __CUDA_ARCH__
  sequence.window = {__shfl_sync(~0U, sequence.window.begin, 0),
                     __shfl_sync(~0U, sequence.window.end, 0)};
#endif
  return sequence;
}

}  // namespace tw::kokkos
