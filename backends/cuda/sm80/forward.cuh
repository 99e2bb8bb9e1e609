// The sm_80 forward kernel.
#pragma once

#include "cuda/common/forward_async.cuh"
#include "cuda/sm80/tiles.hpp"

namespace tw::sm80 {

template <class Element, const Tiles& kTiles>
constexpr Kernel forward(const char* name) {
  static_assert(sizeof(cuda::MmaShared<kTiles>) <= kSharedLimit);
  return cuda::async_forward<Element, kTiles>(name);
}

}  // namespace tw::sm80
