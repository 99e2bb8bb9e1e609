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

// Who arrives when a warp releases a stage: see MBarrier::warp_arrive.
enum class Release : std::uint8_t { kByEveryLane, kByOneLane };

// The barriers of a ring. The buffers live apart from them, because tiles need 1024-byte alignment.
template <int kStages, Release kRelease = Release::kByEveryLane>
struct Pipeline {
  using Position = PipelineState<kStages>;

  ptx::MBarrier full[kStages];   // The stage's contents may be read.
  ptx::MBarrier empty[kStages];  // Every reader has finished; it may be overwritten.

  TW_DEVICE void init(int reading_warps, int writers = 1) {
    TW_UNROLL
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(writers);
      empty[stage].init(reading_warps * (kRelease == Release::kByEveryLane ? 32 : 1));
    }
  }

  // The producer: waits until the stage is empty, and returns the barrier that marks it full.
  TW_DEVICE ptx::MBarrier& acquire(Position at) {
    empty[at.stage].wait(at.phase ^ 1);
    return full[at.stage];
  }

  // The consumers.
  TW_DEVICE void wait(Position at) { full[at.stage].wait(at.phase); }
  TW_DEVICE void release(Position at) {
    kRelease == Release::kByEveryLane ? empty[at.stage].arrive() : empty[at.stage].warp_arrive();
  }
};

// For the tiles of a forward pass's GEMMs, whose main loop is a few percent faster this way.
template <int kStages>
using OperandPipeline = Pipeline<kStages, Release::kByOneLane>;

}  // namespace tw::sm90
