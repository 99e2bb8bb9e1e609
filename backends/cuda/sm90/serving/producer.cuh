// The producer warpgroup of the serving kernel. Its first warp takes jobs from the scheduler's list
// and posts them. All four then gather each job's K and V.
#pragma once

#include "cuda/sm90/serving/gather.cuh"
#include "cuda/sm90/serving/job_source.cuh"

namespace tw::sm90 {

template <class Config>
class ServingProducer {
 public:
  TW_DEVICE ServingProducer(const ServingArguments& arguments, ServingShared<Config>& shared)
      : arguments_(arguments), problem_(arguments.problem), shared_(shared), gather_(shared) {}

  TW_DEVICE void run(int warp) {
    ptx::wait_for_previous_grid();  // The scheduler's, if there is one.
    const JobSource<Config> source(arguments_);
    const auto blocks = static_cast<int>(gridDim.x);
    auto index = static_cast<int>(blockIdx.x);
    ScheduleEntry entry = warp == 0 ? source.first_entry(index, jobs_) : ScheduleEntry{};
    for (PipelineState<kServingJobStages> slot;; slot.advance()) {
      if (warp == 0) post(slot, index < jobs_ ? source.describe(entry, index) : ServingJob{});
      shared_.job_pipeline.wait(slot);
      const ServingJob& job = shared_.jobs[slot.stage];
      if (cuda::uniform(job.batch) == ServingJob::kNone) break;
      prefetch_queries(job);
      // The next job is claimed late enough to balance the load, and early enough not to wait for.
      int claimed = 0;
      load_keys_and_values(job, [&]() TW_LAMBDA {
        if (threadIdx.x == 0 && jobs_ > blocks) claimed = source.claim();
      });
      __syncwarp();
      shared_.job_pipeline.release(slot);
      index = blocks + cuda::uniform(claimed);
      entry = index < jobs_ ? source.listed_entry(index) : ScheduleEntry{};
    }
    gather_.flush();
    ptx::commit_copies();  // A thread may not end while its copies are in flight.
    ptx::wait_for_copies<0>();
  }

 private:
  using Gather = std::conditional_t<Config::kFp8, WideningGather<Config>, DirectGather<Config>>;

  TW_DEVICE void post(PipelineState<kServingJobStages> slot, const ServingJob& job) {
    ptx::MBarrier& posted = shared_.job_pipeline.acquire(slot);
    if (ptx::elect_one()) {
      shared_.jobs[slot.stage] = job;
      posted.arrive();
    }
  }

  // The consumers load their own queries, which by then are in L2. A thread takes one row, which
  // covers the first two consumers.
  TW_DEVICE void prefetch_queries(const ServingJob& job) const {
    const auto [token, head] = job.row(arguments_.group, static_cast<int>(threadIdx.x));
    if (token >= job.sequence.queries) return;
    const auto* row = problem_.q.at<const typename Config::Element>(
        job.batch, head, job.sequence.query_rows.begin + token);
    TW_UNROLL
    for (int column = 0; column < Config::kHeadSize; column += Config::QueryTile::kPanelColumns) {
      if (column < problem_.head_size) ptx::prefetch_to_l2(row + column);
    }
  }

  template <class NearEnd>
  TW_DEVICE void load_keys_and_values(const ServingJob& job, NearEnd near_end) {
    const Interval keys = cuda::uniform(job.keys);
    if (keys.empty()) {
      near_end();
      return gather_.flush();
    }
    typename Gather::Rows rows(problem_, arguments_.page_size, job.batch, job.kv_head,
                               job.sequence.key_rows.begin, keys);
    for (auto walk = TileWalk<Config::kKeyTile>::over(keys); !walk.done(); walk.advance()) {
      if (walk.is_last()) near_end();
      gather_.load(problem_, rows);
    }
  }

  const ServingArguments& arguments_;
  const Problem& problem_;
  ServingShared<Config>& shared_;
  Gather gather_;
  int jobs_ = 0;  // How many the launch has. Only the first warp learns it.
};

}  // namespace tw::sm90
