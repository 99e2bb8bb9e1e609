// The jobs of one block of a decode kernel. Most blocks have just one.
#pragma once

#include "core/schedule.hpp"
#include "cuda/common/accumulator.cuh"
#include "cuda/common/decode_grid.hpp"

namespace tw::cuda {

struct DecodeArguments {
  TypedProblem<float> problem;
  Divisor page_size;
  DecodeGrid grid;
  // Used if the grid is empty. No other kernel reads an fp8 cache, so this one also takes its long
  // sequences: a head at a time, and uncut.
  Schedule<unsigned> schedule;
};

// The spare blocks take turns at the pieces beyond the usual, in the order of their sequences. To
// find its own, each warp goes through the batch, with a sequence in each lane.
template <bool kTakesLongSequences>
class DecodeJobs {
 public:
  TW_DEVICE explicit DecodeJobs(const DecodeArguments& arguments)
      : problem_(arguments.problem),
        grid_(arguments.grid),
        job_(first_job(arguments)),
        wait_(job_.piece + grid_.spares) {}

  [[nodiscard]] TW_DEVICE const DecodeJob& job() const { return job_; }

  [[nodiscard]] TW_DEVICE bool start() {
    if (job_.piece < 0) return next();
    first_batch_ = problem_.batch;
    return true;
  }

  [[nodiscard]] TW_DEVICE bool next() {
    unsigned waiting = 0;
    while ((waiting = __ballot_sync(kWholeWarp, piece_ < pieces_)) == 0) {
      first_batch_ += kWarpSize;
      if (first_batch_ >= problem_.batch) return false;
      deal();
    }
    const int lane = __ffs(static_cast<int>(waiting)) - 1;
    job_.batch = first_batch_ + lane;
    job_.piece = __shfl_sync(kWholeWarp, piece_, lane);
    if (lane == lane_index()) piece_ += grid_.spares;
    return true;
  }

 private:
  TW_DEVICE static DecodeJob first_job(const DecodeArguments& arguments) {
    if (kTakesLongSequences && TW_RARELY(arguments.grid.tokens == 0)) {
      const QueryTile tile = arguments.schedule[blockIdx.x];
      return {tile.batch, arguments.problem.kv_head_of(tile.head), tile.head, {}, tile.first_row,
              0};
    }
    return arguments.grid.job(blockIdx.x);
  }

  TW_DEVICE void deal() {
    const int batch = first_batch_ + lane_index();
    const Sequence sequence = Sequence::of(problem_, smaller(batch, problem_.batch - 1));
    const bool taken = batch < problem_.batch && sequence.queries <= grid_.tokens;
    pieces_ = taken ? grid_.pieces.count(sequence.keys) : 0;
    const int extra = larger(pieces_ - grid_.pieces.usual(), 0);
    int through = extra;  // Those of this lane and the lower ones.
    TW_UNROLL
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int lower = __shfl_sync(kWholeWarp, through, lane_index() - distance);
      if (lane_index() >= distance) through += lower;
    }
    const auto wait_after = [&](int dealt) TW_LAMBDA {
      return grid_.spares - 1 - (grid_.spares - 1 - wait_ + dealt) % grid_.spares;
    };
    piece_ = grid_.pieces.usual() + wait_after(through - extra);
    wait_ = wait_after(__shfl_sync(kWholeWarp, through, kWarpSize - 1));
  }

  const Problem& problem_;
  const DecodeGrid& grid_;
  DecodeJob job_;
  int wait_;  // How many pieces go to other blocks before this one's turn comes.
  int first_batch_ = -kWarpSize;
  int piece_ = 0;   // This block's next, of the lane's sequence,
  int pieces_ = 0;  // which has this many.
};

}  // namespace tw::cuda
