// The producer warpgroup of the serving kernel. Its first warp takes jobs from the scheduler's list
// and posts them. All four then gather each job's K and V.
#pragma once

#include "cuda/sm90/serving/gather.cuh"
#include "cuda/sm90/serving/one_wave.cuh"

namespace tw::sm90 {

template <class Config>
class ServingProducer {
 public:
  TW_DEVICE ServingProducer(const ServingArguments& arguments, ServingShared<Config>& shared)
      : arguments_(arguments), problem_(arguments.problem), shared_(shared), gather_(shared) {}

  TW_DEVICE void run(int warp) {
    ptx::wait_for_previous_grid();  // The scheduler's, if there is one.
    const auto blocks = static_cast<int>(gridDim.x);
    auto index = static_cast<int>(blockIdx.x);
    ScheduleEntry entry = warp == 0 ? first_entry(index) : ScheduleEntry{};
    for (PipelineState<kServingJobStages> slot;; slot.advance()) {
      if (warp == 0) post(slot, index < jobs_ ? describe(entry, index) : ServingJob{});
      shared_.job_pipeline.wait(slot);
      const ServingJob& job = shared_.jobs[slot.stage];
      if (cuda::uniform(job.batch) == ServingJob::kNone) break;
      prefetch_queries(job);
      // The next job is claimed late enough to balance the load, and early enough not to wait for.
      int claimed = 0;
      load_keys_and_values(job, [&]() TW_LAMBDA {
        if (threadIdx.x == 0 && jobs_ > blocks) claimed = claim();
      });
      __syncwarp();
      shared_.job_pipeline.release(slot);
      index = blocks + cuda::uniform(claimed);
      entry = index < jobs_ ? listed_entry(index) : ScheduleEntry{};
    }
    gather_.flush();
    ptx::commit_copies();  // A thread may not end while its copies are in flight.
    ptx::wait_for_copies<0>();
  }

 private:
  using Gather = std::conditional_t<Config::kFp8, WideningGather<Config>, DirectGather<Config>>;

  // The compiler would turn atomicAdd into a sum over the warp, which waits for the result at once.
  [[nodiscard]] TW_DEVICE int claim() const {
    return static_cast<int>(atomicInc(&arguments_.schedule.counts->claimed, ~0U));
  }

  [[nodiscard]] TW_DEVICE ScheduleEntry listed_entry(int index) const {
    const Schedule& schedule = arguments_.schedule;
    const int position = arguments_.kv_heads.divide(index).quotient;
    return schedule.entries[smaller(position, schedule.entry_capacity - 1)];
  }

  // Also counts the jobs. Loading the entry before it is known to exist saves a trip to L2.
  TW_DEVICE ScheduleEntry first_entry(int index) {
    if (!arguments_.schedule.is_one_wave) {
      jobs_ = arguments_.schedule.counts->entries * problem_.kv_heads;
      return listed_entry(index);
    }
    const OneWave wave(arguments_);
    jobs_ = smaller(wave.entries() * problem_.kv_heads, static_cast<int>(gridDim.x));
    return wave.entry(arguments_.kv_heads.divide(index).quotient);
  }

  TW_DEVICE void post(PipelineState<kServingJobStages> slot, const ServingJob& job) {
    ptx::MBarrier& posted = shared_.job_pipeline.acquire(slot);
    if (ptx::elect_one()) {
      shared_.jobs[slot.stage] = job;
      posted.arrive();
    }
  }

  // A sequence's jobs go split by split, and within one, in bands of KV heads whose keys fit L2
  // together. A band goes from its last row tile, the longest under a causal mask, to its first.
  [[nodiscard]] TW_DEVICE ServingJob describe(const ScheduleEntry& entry, int index) const {
    constexpr unsigned kBandKeys = (24 << 20) / (Config::kHeadSize + Config::kValueSize) / 2;
    ServingJob job{.batch = entry.batch,
                   .splits = entry.splits,
                   .first_partial = entry.first_partial,
                   .sequence = Sequence::of(problem_, entry.batch)};
    const unsigned kv_heads = problem_.kv_heads;
    const unsigned splits = entry.splits;
    const int rows = job.sequence.query_rows.size() * arguments_.group.value();
    const unsigned row_tiles = ceil_div(rows, Config::kTileRows);
    const unsigned within = index - entry.first_entry * kv_heads;
    const unsigned split = within / (row_tiles * kv_heads);
    const unsigned from_end = (split + 1) * row_tiles * kv_heads - 1 - within;
    const unsigned band =
        clamped(kBandKeys * splits / (job.sequence.keys.size() + 1U), 1U, kv_heads);
    const unsigned first_head = from_end / (band * row_tiles) * band;
    const unsigned width = smaller(band, kv_heads - first_head);
    const unsigned in_band = from_end - first_head * row_tiles;
    job.split = static_cast<int>(split);
    job.kv_head = static_cast<int>(first_head + in_band % width);
    job.first_row = static_cast<int>(in_band / width) * Config::kTileRows;
    job.consumers = smaller(ceil_div(rows - job.first_row, kGroupRows), Config::kConsumers);

    // Splits are whole tiles, so that only the sequence's own edges need a mask.
    const Interval keys =
        job.sequence.keys_seen_by_any(job.tokens_of(arguments_.group, {0, Config::kTileRows}));
    const unsigned tiles = ceil_div(keys.size(), Config::kKeyTile);
    const auto start_of = [&](unsigned nth) TW_LAMBDA {
      return keys.begin + static_cast<int>(tiles * nth / splits) * Config::kKeyTile;
    };
    job.keys = keys.within({start_of(split), start_of(split + 1)});
    return job;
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
