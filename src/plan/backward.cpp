#include "plan/backward.hpp"

#include <cmath>

#include "plan/assumed.hpp"
#include "plan/estimate.hpp"

namespace tw {
namespace {

// Overheads, in the rows that a block of the fastest kernel gets through meanwhile. They grow with
// the head size and the key tile just as a row's work does.
constexpr double kJobRows = 120;      // Loading K and V, and writing dK and dV.
constexpr double kPartialRows = 110;  // Writing those as partial sums instead, and summing them.
constexpr double kSummingRows = 40;   // Starting the launch that sums.
constexpr double kFastestRate = 650;  // In TFLOP/s.

constexpr double kLeastGain = 1.015;  // Of more splits over fewer.
constexpr double kTailShare = 0.65;  // Of a job, by which blocks finish unevenly if jobs are alike.
constexpr double kMostPartialBytes = 256 << 20;
constexpr int kMostSplits = 64;

// What one query row takes a whole SM, against one key tile. The pass has five GEMMs, whose mean
// depth is that of the two head sizes.
double microseconds_per_row(const Kernel& kernel) {
  return 5e-6 * (kernel.head_size + kernel.value_size) * kernel.key_tile * kRatedSms /
         kernel.teraflops;
}

// The jobs of a problem that is not split.
struct Jobs {
  double count = 0;
  double tiles = 0;        // Query tiles that they visit together, for one head of each group.
  int longest = 0;         // The most query tiles that one visits, likewise.
  int most_key_tiles = 0;  // The most key tiles that one sequence has.
  double most_seen = 0;    // The most key tiles that one query tile sees.

  Jobs(const Kernel& kernel, const Problem& problem) {
    for (const AssumedSequences sequences : assumed_sequences(problem))
      add(kernel, problem, sequences);
  }

  void add(const Kernel& kernel, const Problem& problem, AssumedSequences sequences) {
    const int queries = sequences.queries;
    const auto keys = static_cast<int>(std::ceil(sequences.keys));
    if (sequences.count == 0 || queries == 0 || keys == 0) return;
    const int key_tiles = ceil_div(keys, kernel.key_tile);
    const auto span = static_cast<double>(problem.window_left + problem.window_right);
    const auto most = smaller<double>(queries, span + kernel.key_tile);
    // The rows that come too early to see a key tile form a triangle. `hidden` is their mean.
    const double last_key = smaller(queries, (key_tiles - 1) * kernel.key_tile);
    const double side = last_key - static_cast<double>(problem.window_right);
    const double hidden = side > 0 ? side * side / (2 * last_key) : 0;
    const double most_tiles = std::ceil(most / kernel.query_tile);
    const double mean_tiles =
        smaller(most_tiles, ceil_div(queries, kernel.query_tile) - hidden / kernel.query_tile);
    const double jobs = 1.0 * sequences.count * key_tiles * problem.kv_heads;
    count += jobs;
    tiles += jobs * mean_tiles;
    longest = larger(longest, static_cast<int>(most_tiles));
    most_key_tiles = larger(most_key_tiles, key_tiles);
    most_seen = larger(most_seen, smaller(1.0 * key_tiles, span / kernel.key_tile + 2));
  }
};

struct SplitsAndRows {
  QuerySplits splits;
  double rows;  // The time until the last block ends, in query rows against one key tile.
};

// `workers` of the kernel's blocks run at once.
SplitsAndRows split_rows(const Kernel& kernel, const Problem& problem, int workers) {
  const Jobs jobs(kernel, problem);
  if (jobs.count == 0 || problem.batch == 0 || problem.heads == 0) return {};
  const int group = problem.group_size();
  const int query_tiles = ceil_div(problem.queries, kernel.query_tile);
  const double pace = clamped(kernel.teraflops / kFastestRate, 0.4, 1.0);

  // With so many heads and query tiles in each split.
  const auto estimate = [&](int heads, int tiles) -> SplitsAndRows {
    const QuerySplits splits{ceil_div(group, heads), ceil_div(query_tiles, tiles), heads,
                             tiles * kernel.query_tile};
    const bool is_split = splits.count() > 1;
    const double count = jobs.count * splits.count();
    const double longest =
        1.0 * heads * smaller(tiles, jobs.longest) * kernel.query_tile + pace * kJobRows;
    const double work = jobs.tiles * group * kernel.query_tile + count * pace * kJobRows;
    const double mean = work / count;
    const bool are_equal = mean >= 0.95 * longest;
    const double main = are_equal
                            ? std::ceil(count / workers) * longest
                            : larger(longest, work / workers + kTailShare * mean * mean / longest);
    const double summing = pace * (kSummingRows + kPartialRows * count / workers);
    return {is_split ? splits : QuerySplits{}, main + (is_split ? summing : 0)};
  };

  SplitsAndRows best = estimate(group, query_tiles);
  // The splits decide the last bits of dK and dV, and depend on the whole batch.
  if (!kernel.has(kSplitQ) || problem.batch_invariant) return best;
  const double element_bytes = problem.type == DType::kFloat64 ? 2 : 1;
  for (int parts = 2; parts <= kMostSplits; parts += ceil_div(parts, 4)) {
    const double fixed_rows = pace * (kJobRows + kPartialRows) * jobs.count * parts;
    const double least = (jobs.tiles * group * kernel.query_tile + fixed_rows) / workers;
    if (least > best.rows || parts > 2.0 * group * query_tiles ||
        element_bytes * SplitQWorkspace<float>::bytes(problem, parts) > kMostPartialBytes) {
      break;
    }
    const SplitsAndRows other =
        estimate(ceil_div(group, parts), ceil_div(query_tiles, larger(parts / group, 1)));
    if (other.rows * kLeastGain < best.rows) best = other;
  }
  return best;
}

// The memory traffic beside the GEMMs: the preprocess reading O and dO, and the padding's zeros.
// Both weigh only on short sequences, where they are what a light kernel saves.
double microseconds_beside_gemms(const Problem& problem) {
  constexpr double kPerElementRead = 0.5e-6;
  constexpr double kPerZeroWritten = 1.5e-6;
  double rows = 0;
  for (const AssumedSequences sequences : assumed_sequences(problem))
    rows += 1.0 * sequences.count * sequences.queries;
  const double padding = problem.is_packed() ? 0 : 1.0 * problem.batch * problem.queries - rows;
  return kPerElementRead * rows * problem.heads * (problem.head_size + problem.value_size) +
         kPerZeroWritten * padding * (problem.heads + 2.0 * problem.kv_heads) * problem.head_size;
}

// A block takes its query tiles in turn, and waits for memory at each unless others fill the gap.
double estimate_one_key_tile(const Kernel& kernel, const Problem& problem, const Device& device) {
  constexpr double kKeysShare = 0.5;  // Loading K and V and writing dK and dV, in query tiles.
  const double tiles = 1.0 * problem.group_size() * ceil_div(problem.queries, kernel.query_tile);
  const double blocks_on_sm = std::ceil(1.0 * problem.batch * problem.kv_heads / device.sm_count);
  const double per_tile = kernel.query_tile * microseconds_per_row(kernel);
  return kernel.overheads.call +
         std::hypot(tiles * kernel.overheads.tile, blocks_on_sm * (tiles + kKeysShare) * per_tile);
}

bool every_row_sees_every_key(const Problem& problem) {
  return problem.sequences_are_alike() && !problem.has_key_mask() &&
         smaller(problem.window_left, problem.window_right) >=
             larger(problem.queries, problem.keys);
}

// The part of its last wave that a grid of equal blocks leaves empty, unless it has only one.
double empty_part_of_last_wave(double blocks, int slots) {
  const double waves = blocks / slots;
  return waves > 1 ? std::ceil(waves) - waves : 0;
}

// Key blocks are split by heads alone, since the sequences are short. Query blocks have as many
// steps in all, so the kernel's rate and overheads are for both.
BackwardEstimate estimate_light(const Kernel& kernel, const Problem& problem,
                                const Device& device) {
  constexpr double kPartialBytesPerMicrosecond = 2.5e6;  // Written, and read back.
  constexpr double kEmptyWaveCost = 0.8;  // Of a key block's steps. Query blocks fill the rest.
  const Jobs jobs(kernel, problem);
  const Overheads& overheads = kernel.overheads;
  const int group = problem.group_size();
  const int slots = device.sm_count * resident_blocks(kernel, device);
  const auto key_tiles =
      problem.packed_keys.starts
          ? jobs.count
          : static_cast<double>(KeyScheduler<int>::count(problem, kernel.key_tile));
  const double row_tiles = ceil_div(problem.queries, kernel.query_tile);
  const double query_tiles = key_tiles * group * row_tiles / larger(jobs.most_key_tiles, 1);
  const double steps = jobs.tiles * group * kernel.query_tile * microseconds_per_row(kernel);

  BackwardEstimate best{{}, kInfinity<double>};
  for (int parts = 1; parts < 2 * group && parts <= kMostSplits; parts *= 2) {
    const int heads = ceil_div(group, parts);
    const int splits = ceil_div(group, heads);
    const double partial_bytes = SplitQWorkspace<float>::bytes(problem, splits);
    if (partial_bytes > kMostPartialBytes) break;
    const double chain = overheads.step * larger(1.0 * heads * jobs.longest, 0.5 * jobs.most_seen);
    const double work = overheads.tile * (key_tiles * splits + query_tiles) + steps;
    const double empty =
        every_row_sees_every_key(problem) ? empty_part_of_last_wave(key_tiles * splits, slots) : 0;
    const double tail = kEmptyWaveCost * empty * chain;
    const double time = overheads.call + std::hypot(chain, work / device.sm_count + tail) +
                        (splits > 1 ? overheads.splitting : 0) +
                        partial_bytes / kPartialBytesPerMicrosecond;
    if (time < best.microseconds) best = {{.across_heads = splits, .heads = heads}, time};
  }
  return best;
}

}  // namespace

bool fits_one_launch(const Problem& problem) {
  const bool is_empty =
      problem.batch == 0 || problem.keys == 0 || problem.queries == 0 || problem.heads == 0;
  const bool needs_other_launches = is_empty || problem.d.bias || problem.d.sinks;
  // Whether one launch is fastest depends on the whole batch, which batch_invariant rules out.
  return !needs_other_launches && !problem.batch_invariant && problem.out_type == problem.type;
}

bool fits_one_key_tile(const Kernel& kernel, const Problem& problem) {
  // The host has no bound on a packed sequence's keys.
  return problem.keys <= kernel.key_tile && !problem.is_packed() && fits_one_launch(problem);
}

BackwardEstimate estimate_backward(const Kernel& kernel, const Problem& problem,
                                   const Device& device) {
  if (kernel.has(kOnlyOneKeyTile)) return {{}, estimate_one_key_tile(kernel, problem, device)};
  if (kernel.has(kLight)) return estimate_light(kernel, problem, device);
  const Overheads& overheads = kernel.overheads;
  const int workers = device.sm_count * resident_blocks(kernel, device);
  const auto [splits, rows] = split_rows(kernel, problem, workers);
  const auto dq_tiles = static_cast<double>(QueryScheduler<int>::count(problem, kernel.query_tile));
  return {splits, overheads.call + microseconds_beside_gemms(problem) +
                      overheads.dq_tile * dq_tiles / workers +
                      (splits.count() > 1 ? overheads.splitting : 0) +
                      (problem.keys > kernel.key_tile ? overheads.dq_sum : 0) +
                      rows * kernel.blocks_per_sm * microseconds_per_row(kernel)};
}

}  // namespace tw
