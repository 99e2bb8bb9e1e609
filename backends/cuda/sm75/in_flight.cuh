// Turing has no cp.async, so registers are the second buffer.
#pragma once

#include "core/portability.hpp"
#include "cuda/ptx/copy.cuh"

namespace tw::sm75 {

// A thread's part of a tile on its way to shared memory.
template <class Source>
class InFlight {
 public:
  template <class Given>
  TW_DEVICE void request(Given&& source) {
    source.take([&](int move, const void* chunk, bool exists)
                    TW_LAMBDA { chunks_[move] = ptx::load_global(chunk, exists); });
  }

  template <class Tile>
  TW_DEVICE void store(Tile& tile) const {
    TW_UNROLL
    for (int move = 0; move < kMoves; ++move)
      ptx::store_shared(Source::destination(tile, move), chunks_[move]);
  }

 private:
  static constexpr int kMoves = Source::Pattern::kMoves;
  uint4 chunks_[kMoves];
};

}  // namespace tw::sm75
