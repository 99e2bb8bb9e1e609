// The serving kernel's tile scheduler. Lengths live on the device, so one block plans the step:
//
//   1. It sizes each sequence's work, in key tiles.
//   2. It tries 64 sizes for a KV split at once, and keeps the one that should finish first.
//   3. It lists the jobs, longest first, by a counting sort.
//
// Every sum that decides a split is taken in a fixed order, so results are bitwise repeatable. The
// order of the list is not fixed, and changes no bit.

#include <cmath>

#include "cuda/ptx/barrier.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/sm90/serving/sequence_work.cuh"

namespace tw::sm90 {
namespace {

using cuda::kWarpSize;
using ptx::Math;

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kCandidates = 64;
constexpr int kLanesPerCandidate = kThreads / kCandidates;
constexpr int kClasses = 64;

// Costs, in the time of one key tile.
constexpr float kJobCost = 2.5F;        // Filling and draining the pipeline.
constexpr float kCombineCost = 1.5F;    // The combine's latency,
constexpr float kSplitCost = 1.F / 32;  // and what each split of a row adds to it.
// Writing a row of partial results, and reading it, takes as long as this many scores.
constexpr float kPartialScores = 300;

struct SchedulerShared {
  SequenceWork work[kMostServedSequences];
  float totals[kWarps];
  float times[kCandidates];
  unsigned entries[kClasses];  // How many each class has.
  unsigned next[kClasses];     // Where in the list its next sequence goes.
  int partials;
  int split_sequences;
  int combine_tasks;
};

template <int kLanes>
TW_DEVICE float sum_of_lanes(float x) {
  return cuda::across_lanes<kLanes>(x, [](float a, float b) TW_LAMBDA { return a + b; });
}

// One size of KV split. The candidates rise from a ninth of an SM's share of the work to twice that
// share, and the last splits nothing. Under batch_invariant all the others are the fixed rule.
class Candidate {
 public:
  TW_DEVICE Candidate(const ServingArguments& arguments, float share, int index)
      : arguments_(arguments), most_splits_(static_cast<float>(arguments.schedule.most_splits)) {
    const float size = Math::max(share * Math::exp2(static_cast<float>(index - 48) / 15), 1);
    per_size_ = index == kCandidates - 1 ? 0 : Math::reciprocal(size);
  }

  [[nodiscard]] TW_DEVICE float splits(const SequenceWork& work) const {
    if (TW_RARELY(arguments_.problem.batch_invariant && per_size_ != 0))
      return static_cast<float>(work.invariant_splits(arguments_));
    return clamped(ceilf(work.longest * per_size_), 1.F, most_splits_);
  }

  // When the last job should end, or infinity if the workspace is too small. Full-size jobs end in
  // whole waves. Shorter ones come last, and leave the SMs uneven by about half of one.
  [[nodiscard]] TW_DEVICE float time(const SequenceWork* sequences, int lane) const {
    const auto kv_heads = static_cast<float>(arguments_.problem.kv_heads);
    const float partial_cost =
        kPartialScores * Math::reciprocal(static_cast<float>(arguments_.tile_rows.value() *
                                                             arguments_.key_tile.value()));
    float entries = 0;
    float partials = 0;
    float most_splits = 1;
    float longest = 0;
    float full_jobs = 0;
    float full_time = 0;
    float short_time = 0;
    float short_squares = 0;
    for (int batch = lane; batch < arguments_.problem.batch; batch += kLanesPerCandidate) {
      const SequenceWork work = sequences[batch];
      if (work.rows == 0) continue;
      const float count = splits(work);
      const float per_split = Math::reciprocal(count);
      const auto rows = static_cast<float>(work.rows);
      const auto row_tiles = static_cast<float>(work.row_tiles);
      const float jobs = row_tiles * kv_heads * count;
      const float own_partials = count > 1 ? rows * count : 0;
      const float overhead = kJobCost + partial_cost * own_partials * Math::reciprocal(jobs);
      const float each = work.typical * per_split + overhead;
      const bool is_full = work.typical * per_split * per_size_ > 0.5F;
      entries += row_tiles * count;
      partials += own_partials;
      most_splits = Math::max(most_splits, count);
      longest = Math::max(longest, ceilf(work.longest * per_split - 0.01F) + overhead);
      full_jobs += is_full ? jobs : 0;
      full_time += is_full ? jobs * each : 0;
      short_time += is_full ? 0 : jobs * each;
      short_squares += is_full ? 0 : jobs * each * each;
    }
    const auto sum = sum_of_lanes<kLanesPerCandidate>;
    entries = sum(entries);
    partials = sum(partials);
    full_jobs = sum(full_jobs);
    full_time = sum(full_time);
    short_time = sum(short_time);
    short_squares = sum(short_squares);
    most_splits = cuda::across_lanes<kLanesPerCandidate>(most_splits, Math::max);
    longest = cuda::across_lanes<kLanesPerCandidate>(longest, Math::max);

    const auto workers = static_cast<float>(arguments_.workers);
    float end = longest;
    if (entries * kv_heads > workers) {
      const float waves = ceilf((full_jobs - 0.5F) * Math::reciprocal(workers));
      const float unevenness = 0.5F * short_squares * Math::reciprocal(short_time + 1);
      end = Math::max(end, waves * full_time * Math::reciprocal(Math::max(full_jobs, 1)));
      end = Math::max(end, (full_time + short_time) * Math::reciprocal(workers) + unevenness);
    }
    if (most_splits == 1) return end;
    const bool fits = partials <= static_cast<float>(arguments_.schedule.partial_capacity) &&
                      entries <= static_cast<float>(arguments_.schedule.entry_capacity);
    return fits ? end + kCombineCost + kSplitCost * most_splits : kInfinity<float>;
  }

 private:
  const ServingArguments& arguments_;
  float most_splits_;
  float per_size_;
};

// Step 1. Returns an SM's share of all the key tiles.
TW_DEVICE float size_sequences(const ServingArguments& arguments, SchedulerShared& shared) {
  const auto thread = static_cast<int>(threadIdx.x);
  float total = 0;
  for (int batch = thread; batch < arguments.problem.batch; batch += kThreads) {
    const SequenceWork work = shared.work[batch] = SequenceWork::of(arguments, batch);
    total += static_cast<float>(work.row_tiles) * work.typical;
  }
  total = sum_of_lanes<kWarpSize>(total);
  if (cuda::lane_index() == 0) shared.totals[thread / kWarpSize] = total;
  __syncthreads();  // Every sequence is sized.
  total = sum_of_lanes<kWarps>(shared.totals[thread % kWarps]);
  return total * static_cast<float>(arguments.problem.kv_heads) *
         Math::reciprocal(static_cast<float>(arguments.workers));
}

// Step 2. Of equally good candidates it takes the largest.
TW_DEVICE Candidate choose_split(const ServingArguments& arguments, SchedulerShared& shared,
                                 float share) {
  if (arguments.schedule.most_splits == 1) return {arguments, share, kCandidates - 1};
  const auto thread = static_cast<int>(threadIdx.x);
  const int index = thread / kLanesPerCandidate;
  const int lane = thread % kLanesPerCandidate;
  if (TW_RARELY(arguments.problem.batch_invariant)) {  // Only bad offsets leave it no room.
    const bool fits = Candidate(arguments, share, 0).time(shared.work, lane) < kInfinity<float>;
    return {arguments, share, fits ? 0 : kCandidates - 1};
  }
  const float time = Candidate(arguments, share, index).time(shared.work, lane);
  if (lane == 0) shared.times[index] = time;
  __syncthreads();  // Every candidate is timed.
  // A time's last bits make way for its index, so that one maximum finds both.
  const auto rank = [&](int i)
                        TW_LAMBDA { return (~__float_as_int(shared.times[i]) & -kCandidates) | i; };
  const int best = cuda::across_lanes<kWarpSize>(
      max(rank(cuda::lane_index()), rank(kWarpSize + cuda::lane_index())),
      [](int a, int b) TW_LAMBDA { return max(a, b); });
  return {arguments, share, best & (kCandidates - 1)};
}

// Step 3. Only bad offsets give more entries than the list can hold.
TW_DEVICE void list_jobs(const ServingArguments& arguments, SchedulerShared& shared,
                         const Candidate& chosen) {
  const Schedule& schedule = arguments.schedule;
  const auto capacity = static_cast<unsigned>(schedule.entry_capacity);
  const auto thread = static_cast<int>(threadIdx.x);
  // A class is a quarter of an octave of job lengths: a float's exponent, and its next two bits.
  const auto for_each_sequence = [&](auto visit) TW_LAMBDA {
    for (int batch = thread; batch < arguments.problem.batch; batch += kThreads) {
      const SequenceWork work = shared.work[batch];
      const float splits = chosen.splits(work);
      const int bits = __float_as_int(work.longest * Math::reciprocal(splits) + 1);
      visit(batch, work, static_cast<int>(splits),
            smaller((bits - __float_as_int(1)) >> 21, kClasses - 1));
    }
  };
  for_each_sequence([&](int, const SequenceWork& work, int splits, int kind)
                        TW_LAMBDA { atomicAdd(&shared.entries[kind], work.row_tiles * splits); });
  __syncthreads();  // The counts are complete.

  if (thread < kClasses) {
    unsigned longer = 0;
    TW_UNROLL
    for (int kind = 0; kind < kClasses; ++kind) longer += kind > thread ? shared.entries[kind] : 0;
    shared.next[thread] = longer;
  }
  __syncthreads();  // Each class has its place.

  for_each_sequence([&](int batch, const SequenceWork& work, int splits, int kind) TW_LAMBDA {
    const unsigned count = work.row_tiles * splits;
    const unsigned first = atomicAdd(&shared.next[kind], count);
    int first_partial = 0;
    if (splits > 1) {
      first_partial = atomicAdd(&shared.partials, work.rows * splits);
      const int tasks = SplitSequence::tasks_for(work.rows, splits);
      const int first_task = atomicAdd(&shared.combine_tasks, tasks);
      schedule.split_sequences[atomicAdd(&shared.split_sequences, 1)] = {
          batch, splits, first_partial, work.rows, {first_task, first_task + tasks}};
    }
    for (unsigned entry = first; entry < smaller(first + count, capacity); ++entry)
      schedule.entries[entry] = {batch, static_cast<int>(first), splits, first_partial};
  });
  __syncthreads();  // The lists are complete.
  if (thread == 0) {
    *schedule.counts = {.entries = static_cast<int>(smaller(shared.next[0], capacity)),
                        .split_sequences = shared.split_sequences,
                        .combine_tasks = shared.combine_tasks};
  }
}

__global__ void __launch_bounds__(kThreads)
    scheduler_kernel(const __grid_constant__ ServingArguments arguments) {
  ptx::start_next_grid();
  auto& shared = ptx::shared_memory<SchedulerShared>();
  if (threadIdx.x < kClasses) shared.entries[threadIdx.x] = 0;
  if (threadIdx.x == 0) shared.partials = shared.split_sequences = shared.combine_tasks = 0;
  const float share = size_sequences(arguments, shared);
  list_jobs(arguments, shared, choose_split(arguments, shared, share));
}

}  // namespace

const Stage kScheduleServing{
    .name = "tile_scheduler",
    .blocks = [](const Problem& problem, const Launch& launch) -> std::int64_t {
      return Schedule(problem, launch, nullptr).is_one_wave ? 0 : 1;
    },
    .enqueue =
        [](const Problem& problem, const Launch& launch, const LaunchContext& context) {
          cuda::launch_kernel(scheduler_kernel, {problem, launch, context.workspace},
                              {1, kThreads, sizeof(SchedulerShared)}, context.stream);
        },
    .load = [] { cuda::load_kernel(scheduler_kernel, sizeof(SchedulerShared)); }};

}  // namespace tw::sm90
