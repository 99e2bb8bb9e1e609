// The scheduler of a step so small that each job can have a block. Such a step is mostly latency,
// so it does without the scheduler kernel: one warp of every block works out the same plan, with a
// sequence in each lane, and keeps its own part.
#pragma once

#include "cuda/sm90/serving/sequence_work.cuh"

namespace tw::sm90 {

class OneWave {
 public:
  TW_DEVICE explicit OneWave(const ServingArguments& arguments) : arguments_(arguments) {
    const int batch = arguments.problem.batch;
    work_ = SequenceWork::of(arguments, smaller(cuda::lane_index(), batch - 1));
    if (cuda::lane_index() >= batch || work_.rows == 0) work_ = {};
    if (arguments.schedule.most_splits > 1) split_keys();
    entries_ = place(work_.row_tiles * splits_);
  }

  [[nodiscard]] TW_DEVICE int entries() const { return from_last_lane(entries_.end); }

  [[nodiscard]] TW_DEVICE ScheduleEntry entry(int position) const {
    const int batch = __popc(__ballot_sync(cuda::kWholeWarp, entries_.end <= position));
    const auto own = [&](int value)
                         TW_LAMBDA { return __shfl_sync(cuda::kWholeWarp, value, batch); };
    return {batch, own(entries_.begin), own(splits_), own(first_partial_)};
  }

 private:
  // In key tiles, what splitting must save to pay for the partial results and their combine.
  static constexpr float kLeastSaving = 4;

  TW_DEVICE static int total(int x) {
    return static_cast<int>(__reduce_add_sync(cuda::kWholeWarp, x));
  }

  TW_DEVICE static int from_last_lane(int x) {
    return __shfl_sync(cuda::kWholeWarp, x, cuda::kWarpSize - 1);
  }

  // Where this lane's items lie, after those of the lanes before it.
  TW_DEVICE static Interval place(int count) {
    const int end = cuda::prefix_sum(count);
    return {end - count, end};
  }

  // Only bad offsets give more than the workspace holds.
  TW_DEVICE void take_invariant_splits() {
    const int splits = work_.invariant_splits(arguments_);
    if (total(work_.rows * splits) <= arguments_.schedule.partial_capacity) splits_ = splits;
  }

  TW_DEVICE void take_shortest_splits_that_fit() {
    const Schedule& schedule = arguments_.schedule;
    const int room = arguments_.kv_heads.divide(arguments_.workers).quotient;
    const float longest = cuda::across_lanes<cuda::kWarpSize>(work_.longest, ptx::Math::max);
    const auto tiles = static_cast<float>(total(work_.row_tiles * static_cast<int>(work_.longest)));
    float size = ptx::Math::max(floorf(tiles * ptx::Math::reciprocal(static_cast<float>(room))), 1);
    TW_NO_UNROLL
    while (size + kLeastSaving < longest) {
      const float wanted = ceilf((work_.longest - 0.5F) * ptx::Math::reciprocal(size));
      const int splits = clamped(static_cast<int>(wanted), 1, schedule.most_splits);
      if (total(work_.row_tiles * splits) <= room &&
          total(work_.rows * splits) <= schedule.partial_capacity) {
        splits_ = splits;
        break;
      }
      size += ceilf(size / 32);
    }
  }

  // The first block lists the splits for the combine.
  TW_DEVICE void split_keys() {
    const Schedule& schedule = arguments_.schedule;
    if (TW_RARELY(arguments_.problem.batch_invariant)) {
      take_invariant_splits();
    } else {
      take_shortest_splits_that_fit();
    }
    const int rows = splits_ > 1 ? work_.rows : 0;
    first_partial_ = place(rows * splits_).begin;
    if (blockIdx.x != 0) return;
    const int batch = cuda::lane_index();
    const Interval tasks = place(SplitSequence::tasks_for(rows, splits_));
    if (batch < arguments_.problem.batch)
      schedule.split_sequences[batch] = {batch, splits_, first_partial_, rows, tasks};
    if (batch == arguments_.problem.batch - 1)
      *schedule.counts = {.split_sequences = batch + 1, .combine_tasks = tasks.end};
  }

  const ServingArguments& arguments_;
  SequenceWork work_;
  int splits_ = 1;
  int first_partial_ = 0;
  Interval entries_;
};

}  // namespace tw::sm90
