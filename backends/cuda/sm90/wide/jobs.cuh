// How one warp of the wide kernel takes the block's next job, and posts it for the others.
#pragma once

#include "cuda/sm90/serving/job_source.cuh"
#include "cuda/sm90/wide/state.cuh"

namespace tw::sm90 {

template <class Config>
TW_DEVICE void post_job(WideJob& posted, const ServingArguments& arguments, bool is_first) {
  const TypedProblem<float>& problem = arguments.problem;
  const JobSource<Config, /*kTakesTopK=*/true> source(arguments);
  auto index = static_cast<int>(blockIdx.x);
  int jobs = 0;
  ScheduleEntry entry{};
  if (is_first || !arguments.schedule.is_one_wave) {
    if (!is_first)
      index =
          static_cast<int>(gridDim.x) + cuda::uniform(cuda::lane_index() == 0 ? source.claim() : 0);
    entry = source.first_entry(index, jobs);
  }
  const ServingJob job = index < jobs ? source.describe(entry, index) : ServingJob{};
  if (!ptx::elect_one()) return;
  static_cast<ServingJob&>(posted) = job;
  if (index >= jobs) return;
  const Interval tokens = job.tokens_of(arguments.group, {0, kGroupRows});
  posted.list = KeyList(problem, job.batch, job.kv_head, tokens.begin);
  posted.tiles = ceil_div(job.keys.size(), Config::kKeyTile);
  Interval unmasked = job.sequence.keys_seen_by_all(tokens);
  if (problem.tree_mask) unmasked.end = smaller(unmasked.end, job.sequence.q_offset);
  posted.unmasked = unmasked;
  const Interval plain = unmasked.within(job.keys) - job.keys.begin;
  posted.plain_tiles = {
      ceil_div(plain.begin, Config::kKeyTile),
      Config::scales_of(problem).modifiers == 0 ? plain.end / Config::kKeyTile : 0};
}

}  // namespace tw::sm90
