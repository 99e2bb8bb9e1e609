// A producer-consumer pipeline: a ring of shared-memory stages, each with a full and an empty
// mbarrier.
#pragma once

#include "cuda/ptx/barrier.cuh"

namespace tw::sm90 {

// A producer's or a consumer's position in the ring: the stage, and the parity of its phase.
template <int kStages>
struct PipelineState {
  int stage = 0;
  std::uint32_t phase = 0;

  TW_DEVICE void advance() {
    const bool wraps = stage == kStages - 1;
    stage = wraps ? 0 : stage + 1;
    phase ^= wraps ? 1 : 0;
  }

  // By no more than kStages.
  TW_DEVICE void advance(int steps) {
    const bool wraps = stage + steps >= kStages;
    stage += wraps ? steps - kStages : steps;
    phase ^= wraps ? 1 : 0;
  }
};

// The barriers of a ring. The buffers live apart from them, because tiles need 1024-byte alignment.
template <int kStages>
struct Pipeline {
  using Position = PipelineState<kStages>;

  ptx::MBarrier full[kStages];   // The stage's contents may be read.
  ptx::MBarrier empty[kStages];  // Every reader has finished; it may be overwritten.

  TW_DEVICE void init(int reading_warps, int writing_warps = 1) {
    TW_UNROLL
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(writing_warps);
      empty[stage].init(reading_warps);
    }
  }

  // The producer: waits until the stage is empty, and returns the barrier that marks it full.
  TW_DEVICE ptx::MBarrier& acquire(Position at) {
    empty[at.stage].wait(at.phase ^ 1);
    return full[at.stage];
  }

  // The consumers.
  TW_DEVICE void wait(Position at) { full[at.stage].wait(at.phase); }
  TW_DEVICE void release(Position at) { empty[at.stage].warp_arrive(); }
  // For a stage that only wgmma has read.
  TW_DEVICE void release_operand(Position at) { empty[at.stage].elected_arrive(); }
};

}  // namespace tw::sm90
