// How one warp of a block takes its jobs from the scheduler's list, or works out its own.
#pragma once

#include "cuda/sm90/serving/one_wave.cuh"
#include "cuda/sm90/serving/state.cuh"

namespace tw::sm90 {

template <class Config, bool kTakesTopK = false>
class JobSource {
 public:
  TW_DEVICE explicit JobSource(const ServingArguments& arguments)
      : arguments_(arguments), problem_(arguments.problem) {}

  // The compiler would turn atomicAdd into a sum over the warp, which waits for the result at once.
  [[nodiscard]] TW_DEVICE int claim() const {
    return static_cast<int>(atomicInc(&arguments_.schedule.counts->claimed, ~0U));
  }

  [[nodiscard]] TW_DEVICE ScheduleEntry listed_entry(int index) const {
    const Schedule& schedule = arguments_.schedule;
    const int position = arguments_.kv_heads.divide(index).quotient;
    return schedule.entries[smaller(position, schedule.entry_capacity - 1)];
  }

  // Also counts the launch's jobs. Loading the entry before it is known to exist saves a trip to
  // L2.
  TW_DEVICE ScheduleEntry first_entry(int index, int& jobs) const {
    if (!arguments_.schedule.is_one_wave) {
      jobs = arguments_.schedule.counts->entries * problem_.kv_heads;
      return listed_entry(index);
    }
    const OneWave wave(arguments_);
    jobs = smaller(wave.entries() * problem_.kv_heads, static_cast<int>(gridDim.x));
    return wave.entry(arguments_.kv_heads.divide(index).quotient);
  }

  // A sequence's jobs go split by split, and within one, in bands of KV heads whose keys fit L2
  // together. A band goes from its last row tile, the longest under a causal mask, to its first.
  [[nodiscard]] TW_DEVICE ServingJob describe(const ScheduleEntry& entry, int index) const {
    constexpr unsigned kBandKeys = (24 << 20) / (Config::kHeadSize + Config::kValueSize) / 2;
    ServingJob job{.batch = entry.batch,
                   .splits = entry.splits,
                   .first_partial = entry.first_partial,
                   .sequence = kTakesTopK ? walked_sequence(problem_, entry.batch)
                                          : Sequence::of(problem_, entry.batch)};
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

 private:
  const ServingArguments& arguments_;
  const Problem& problem_;
};

}  // namespace tw::sm90
