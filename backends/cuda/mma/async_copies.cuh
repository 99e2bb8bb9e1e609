// Tiles that travel to shared memory by cp.async, each as one commit group.
#pragma once

#include "core/portability.hpp"
#include "cuda/ptx/copy.cuh"

namespace tw::cuda {

template <class Tile, class Source>
TW_DEVICE void start_copy(Tile& tile, Source&& source) {
  source.take([&](int move, const void* chunk, bool exists)
                  TW_LAMBDA { ptx::copy_async(source.destination(tile, move), chunk, exists); });
  ptx::commit_copies();
}

template <int kStillInFlight>
TW_DEVICE void finish_copies() {
  ptx::wait_for_copies<kStillInFlight>();
  __syncthreads();
}

}  // namespace tw::cuda
