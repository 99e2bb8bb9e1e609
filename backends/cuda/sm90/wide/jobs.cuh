// How the wide kernel's score group takes jobs, and posts them for the whole block.
#pragma once

#include "cuda/ptx/copy.cuh"
#include "cuda/sm90/serving/job_source.cuh"
#include "cuda/sm90/wide/state.cuh"

namespace tw::sm90 {

template <class Config>
class WideJobs {
 public:
  TW_DEVICE WideJobs(const ServingArguments& arguments, WideShared<Config>& shared)
      : arguments_(arguments), problem_(arguments.problem), shared_(shared) {}

  // The first warp posts the block's nth job. The second, in the same code, finds the job that some
  // block will take a wave later, and brings its queries into L2.
  TW_DEVICE void take(int nth, int warp) const {
    const bool is_one_wave = arguments_.schedule.is_one_wave;
    if (warp > (is_one_wave ? 0 : 1)) return;
    const JobSource<Config, /*kTakesTopK=*/true> source(arguments_);
    const auto blocks = static_cast<int>(gridDim.x);
    auto index = static_cast<int>(blockIdx.x);
    if (warp == 1) {
      // Only the last job's index is known by now. One block had each, so no job is left out.
      if (nth > 0) index = cuda::uniform(shared_.jobs[(nth - 1) % 2].index) + blocks;
      index += blocks;
    } else if (nth > 0 && !is_one_wave) {
      index = blocks + cuda::uniform(cuda::lane_index() == 0 ? source.claim() : 0);
    }
    int jobs = 0;
    ScheduleEntry entry{};
    if (nth == 0 || !is_one_wave) entry = source.first_entry(index, jobs);
    const ServingJob job = index < jobs ? source.describe(entry, index) : ServingJob{};
    if (warp == 1) {
      if (index < jobs) prefetch_queries(job);
    } else if (ptx::elect_one()) {
      post(shared_.jobs[nth % 2], job, index);
    }
  }

 private:
  TW_DEVICE void post(WideJob& posted, const ServingJob& job, int index) const {
    static_cast<ServingJob&>(posted) = job;
    if (job.batch == ServingJob::kNone) return;
    posted.index = index;
    const Interval tokens = job.tokens_of(arguments_.group, {0, kGroupRows});
    posted.list = KeyList(problem_, job.batch, job.kv_head, tokens.begin);
    posted.tiles = ceil_div(job.keys.size(), Config::kKeyTile);
    Interval unmasked = job.sequence.keys_seen_by_all(tokens);
    if (problem_.tree_mask) unmasked.end = smaller(unmasked.end, job.sequence.q_offset);
    posted.unmasked = unmasked;
    const Interval plain = unmasked.within(job.keys) - job.keys.begin;
    posted.plain_tiles = {
        ceil_div(plain.begin, Config::kKeyTile),
        Config::scales_of(problem_).modifiers == 0 ? plain.end / Config::kKeyTile : 0};
  }

  TW_DEVICE void prefetch_queries(const ServingJob& job) const {
    TW_NO_UNROLL
    for (int index = cuda::lane_index(); index < kGroupRows; index += cuda::kWarpSize) {
      const auto [token, head] = row_of(arguments_, job, index);
      if (token >= job.sequence.queries) continue;
      const auto* row = problem_.q.at<const typename Config::Element>(
          job.batch, head, job.sequence.query_rows.begin + token);
      TW_UNROLL
      for (int column = 0; column < Config::kHeadSize; column += Config::KeyTile::kPanelColumns) {
        if (column < problem_.head_size) ptx::prefetch_to_l2(row + column);
      }
    }
  }

  const ServingArguments& arguments_;
  const TypedProblem<float>& problem_;
  WideShared<Config>& shared_;
};

}  // namespace tw::sm90
