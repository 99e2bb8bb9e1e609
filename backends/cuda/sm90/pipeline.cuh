// A ring of shared-memory slots between the warps that fill them and the warps that use them.
#pragma once

#include "cuda/ptx/barrier.cuh"

namespace tw::sm90 {

// One party's position in a ring: the slot, and the parity of the lap.
template <int kStages>
struct Cursor {
  int stage = 0;
  std::uint32_t lap = 0;

  TW_DEVICE void advance() {
    const bool wraps = stage == kStages - 1;
    stage = wraps ? 0 : stage + 1;
    lap ^= wraps ? 1 : 0;
  }
};

// The barriers of a ring. The slots live apart from them, because tiles need 1024-byte alignment.
template <int kStages>
struct Pipeline {
  using Position = Cursor<kStages>;

  ptx::MBarrier filled[kStages];   // The slot's contents may be read.
  ptx::MBarrier drained[kStages];  // Every reader has finished; it may be overwritten.

  TW_DEVICE void init(int reading_warps, int writing_warps = 1) {
    TW_UNROLL
    for (int stage = 0; stage < kStages; ++stage) {
      filled[stage].init(writing_warps);
      drained[stage].init(reading_warps);
    }
  }

  // The writer: waits for the slot, and gives the barrier that announces its new contents.
  TW_DEVICE ptx::MBarrier& acquire(Position at) {
    drained[at.stage].wait(at.lap ^ 1);
    return filled[at.stage];
  }

  // The readers.
  TW_DEVICE void wait(Position at) { filled[at.stage].wait(at.lap); }
  TW_DEVICE void release(Position at) { drained[at.stage].warp_arrive(); }
};

}  // namespace tw::sm90
