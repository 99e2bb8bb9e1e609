// The workspace through which the serving kernel's launches talk: the list of jobs, the list
// of sequences whose keys are split, and the partial results of those splits.
#pragma once

#include <cstddef>

#include "plan/kernel.hpp"

namespace tw::sm90 {

inline constexpr int kMostServedSequences = 2048;  // What the scheduler holds in shared memory.

// One row tile and one KV split of a sequence, which makes a job for each KV head. All the entries
// of a sequence are neighbours, and equal.
struct alignas(16) ScheduleEntry {
  int batch;
  int first_entry;
  int splits;
  int first_partial;
};

// A sequence with several splits. Each of its tasks is for one warp of the combine kernel.
struct SplitSequence {
  // A task is one row if it has many splits, and otherwise this many, to keep more loads in flight.
  static constexpr int kBundledRows = 4;
  TW_INLINE static bool is_bundled(int splits) { return splits <= 16; }
  TW_INLINE static int tasks_for(int rows, int splits) {
    return is_bundled(splits) ? ceil_div(rows, kBundledRows) : rows;
  }

  int batch;
  int splits;
  int first_partial;
  int rows;        // Of every head.
  Interval tasks;  // Among those of all sequences.
};

struct alignas(16) ScheduleCounts {
  unsigned claimed;  // The jobs that blocks have taken after their first.
  int entries;
  int split_sequences;
  int combine_tasks;
};

class Schedule {
 public:
  Schedule() = default;

  Schedule(const Problem& problem, const Launch& launch, void* workspace)
      : most_splits(launch.decode.splits.most()),
        heads_(problem.heads),
        stride_(ceil_div(SplitKvRow<float>::stride_for(problem.value_size), kSector) * kSector) {
    const std::int64_t tokens = problem.packed_queries.starts
                                    ? problem.packed_queries.rows
                                    : std::int64_t{problem.batch} * problem.queries;
    // Each sequence may end in a partial tile, and none has more tiles than the longest.
    const int tile_rows = launch.decode.tile_rows;
    const int group = problem.rows_per_token(tile_rows);
    const auto row_tiles = smaller<std::int64_t>(
        tokens * group / tile_rows + problem.batch,
        std::int64_t{problem.batch} * ceil_div(problem.queries * group, tile_rows));
    const std::int64_t all_partials = most_splits > 1 ? tokens * problem.heads * most_splits : 0;
    std::int64_t added_entries = kMostWaves * launch.workers;
    const int budget = kPartialBytesPerSm / (stride_ * static_cast<int>(sizeof(float)));
    std::int64_t room = std::int64_t{launch.workers} * budget;
    // Over half a wave of long jobs could be better split into several waves.
    int spread = most_splits > 1 ? 2 : 1;
    if (problem.batch_invariant) {  // No sequence may go short of splits for the sake of another.
      room = std::int64_t{problem.batch} * InvariantSplits::kMostPartials;
      added_entries = smaller(row_tiles * (most_splits - 1), room);
      spread = most_splits;
    }
    is_one_wave = problem.batch <= kMostOneWaveSequences &&
                  row_tiles * problem.kv_heads <= launch.workers / spread;
    entry_capacity = static_cast<int>(row_tiles + added_entries);
    partial_capacity = static_cast<int>(smaller(all_partials, room));
    const auto take = [&]<class T>(T*& array, std::size_t count) {
      if (workspace != nullptr) array = reinterpret_cast<T*>(static_cast<char*>(workspace) + size_);
      size_ += count * sizeof(T);
    };
    take(counts, 1);
    // With the counts and its header before it, each partial output starts a sector.
    static_assert(sizeof(ScheduleCounts) / sizeof(float) + SplitKvRow<float>::kHeader == kSector);
    take(partials_, static_cast<std::size_t>(partial_capacity) * stride_);
    take(entries, entry_capacity);
    take(split_sequences, problem.batch);
  }

  static std::size_t bytes(const Problem& problem, const Launch& launch) {
    return Schedule(problem, launch, nullptr).size_;
  }

  // The partial results of one row, of a sequence that has `splits` of them.
  [[nodiscard]] TW_INLINE SplitKvRow<float> partials(int first_partial, int splits,
                                                     GqaRow row) const {
    const std::int64_t first = first_partial + (row.token * heads_ + row.head) * splits;
    return {partials_ + first * stride_, stride_};
  }

  ScheduleCounts* counts = nullptr;
  ScheduleEntry* entries = nullptr;
  SplitSequence* split_sequences = nullptr;
  int entry_capacity = 0;
  int partial_capacity = 0;  // In rows of one split.
  int most_splits = 1;
  bool is_one_wave = false;  // See one_wave.cuh.

 private:
  static constexpr int kMostOneWaveSequences = 32;
  static constexpr int kSector = 8;      // The floats that L2 reads or writes at once.
  static constexpr int kMostWaves = 10;  // That splitting may add.
  static constexpr int kPartialBytesPerSm = 320 << 10;

  float* partials_ = nullptr;
  int heads_ = 0;
  int stride_ = 0;
  std::size_t size_ = 0;
};

struct ServingArguments {
  ServingArguments(const Problem& served, const Launch& launch, void* workspace)
      : problem(served),
        schedule(served, launch, workspace),
        page_size(served.paging.page_size),
        group(served.rows_per_token(launch.decode.tile_rows)),
        heads(served.heads),
        kv_heads(served.kv_heads),
        tile_rows(launch.decode.tile_rows),
        key_tile(launch.kernel->key_tile),
        workers(launch.workers) {}

  TypedProblem<float> problem;
  Schedule schedule;
  Divisor page_size, group, heads, kv_heads, tile_rows, key_tile;
  int workers;
};

extern const Stage kScheduleServing;
extern const Stage kCombineServing;

}  // namespace tw::sm90
