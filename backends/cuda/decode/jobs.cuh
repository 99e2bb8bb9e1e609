// The jobs of one block of a decode kernel. Most blocks have just one.
#pragma once

#include "core/scheduler.hpp"
#include "cuda/decode/grid.hpp"
#include "cuda/tile/accumulator.cuh"

namespace tw::cuda {

struct DecodeArguments {
  TypedProblem<float> problem;
  Divisor page_size;
  DecodeGrid grid;
  // For a launch that does not decode. Where no other kernel reads an fp8 cache, this one also
  // takes prefill over it: one head to a tile, with no split-KV.
  QueryScheduler<unsigned> scheduler;
};

// The splits beyond the usual go to the spare blocks round-robin, in the order of their sequences.
// To find its block's, each warp scans the batch, with a sequence in each lane.
template <bool kTakesLongSequences>
class DecodeJobs {
 public:
  TW_DEVICE explicit DecodeJobs(const DecodeArguments& arguments)
      : problem_(arguments.problem),
        grid_(arguments.grid),
        job_(first_job(arguments)),
        wait_(job_.split + grid_.spares) {}

  [[nodiscard]] TW_DEVICE const DecodeJob& job() const { return job_; }

  [[nodiscard]] TW_DEVICE bool start() {
    if (job_.split < 0) return next();
    first_batch_ = problem_.batch;
    return true;
  }

  [[nodiscard]] TW_DEVICE bool next() {
    unsigned waiting = 0;
    while ((waiting = __ballot_sync(kWholeWarp, split_ < splits_)) == 0) {
      first_batch_ += kWarpSize;
      if (first_batch_ >= problem_.batch) return false;
      scan_sequences();
    }
    const int lane = __ffs(static_cast<int>(waiting)) - 1;
    job_.batch = first_batch_ + lane;
    job_.split = __shfl_sync(kWholeWarp, split_, lane);
    if (lane == lane_index()) split_ += grid_.spares;
    return true;
  }

 private:
  TW_DEVICE static DecodeJob first_job(const DecodeArguments& arguments) {
    if (kTakesLongSequences && TW_RARELY(arguments.grid.tokens == 0)) {
      const QueryBlock tile = arguments.scheduler[blockIdx.x];
      return {tile.batch, arguments.problem.kv_head_of(tile.head), tile.head, {}, tile.first_row,
              0};
    }
    return arguments.grid.job(blockIdx.x);
  }

  TW_DEVICE void scan_sequences() {
    const int batch = first_batch_ + lane_index();
    const Sequence sequence = Sequence::of(problem_, smaller(batch, problem_.batch - 1));
    const bool taken = batch < problem_.batch && sequence.queries <= grid_.tokens;
    splits_ = taken ? grid_.splits.count(sequence.keys) : 0;
    const int extra = larger(splits_ - grid_.splits.usual(), 0);
    const int through = prefix_sum(extra);
    const auto wait_after = [&](int assigned) TW_LAMBDA {
      return grid_.spares - 1 - (grid_.spares - 1 - wait_ + assigned) % grid_.spares;
    };
    split_ = grid_.splits.usual() + wait_after(through - extra);
    wait_ = wait_after(__shfl_sync(kWholeWarp, through, kWarpSize - 1));
  }

  const Problem& problem_;
  const DecodeGrid& grid_;
  DecodeJob job_;
  int wait_;  // How many splits go to other blocks before the next that goes to this one.
  int first_batch_ = -kWarpSize;
  int split_ = 0;   // The next split that this block takes of the lane's sequence.
  int splits_ = 0;  // How many splits that sequence has.
};

}  // namespace tw::cuda
