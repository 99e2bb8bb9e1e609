// The pipeline of jobs in a persistent backward block. One warp takes jobs from an atomic counter,
// and the other warps follow it.
#pragma once

#include "cuda/tile/accumulator.cuh"
#include "cuda/tma/pipeline.cuh"

namespace tw::sm90 {

// For one lane. Where the grid has a block for every job, a block's job is its index. Otherwise
// even the first comes from the counter, so that a job that waits on the dQ semaphore always waits
// for one that a running block has taken.
class JobClaims {
 public:
  TW_DEVICE JobClaims(unsigned* counter, unsigned jobs) : counter_(counter), jobs_(jobs) {}

  // The preprocess may still be running, but has zeroed the counter.
  TW_DEVICE bool take(unsigned& index) {
    if (jobs_ == gridDim.x) {
      index = taken_ ? jobs_ : blockIdx.x;
      taken_ = true;
    } else {
      index = atomicAdd(counter_, 1U);
    }
    return index < jobs_;
  }

 private:
  unsigned* counter_;
  unsigned jobs_;
  bool taken_ = false;
};

template <class Job>
class JobRing {
 public:
  TW_DEVICE void init(int following_warps) { pipeline_.init(following_warps); }

  // claim(job) is called by one lane, and says whether there was another.
  template <class Claim, class Body>
  TW_DEVICE void lead(Claim claim, Body body) {
    for (PipelineState<kStages> slot;; slot.advance()) {
      ptx::MBarrier& posted = pipeline_.acquire(slot);
      Job& job = jobs_[slot.stage];
      if (cuda::lane_index() == 0) {
        if (!claim(job)) job.batch = kNone;
        posted.arrive();
      }
      __syncwarp();
      if (job.batch == kNone) return;
      body(job);
    }
  }

  template <class Body>
  TW_DEVICE void follow(Body body) {
    for (PipelineState<kStages> slot;; slot.advance()) {
      pipeline_.wait(slot);
      const Job& job = jobs_[slot.stage];
      if (cuda::uniform(job.batch) == kNone) return;
      body(job);
      __syncwarp();
      pipeline_.release(slot);
    }
  }

 private:
  static constexpr int kStages = 4;
  static constexpr int kNone = -1;

  Job jobs_[kStages];
  Pipeline<kStages> pipeline_;
};

}  // namespace tw::sm90
