#include "plan/estimate.hpp"

#include <bit>
#include <cmath>
#include <numeric>
#include <utility>

#include "plan/assumed.hpp"
#include "plan/routing.hpp"

namespace tw {
namespace {

// Like each kernel's Overheads, these are fitted to the serving and training sweeps on an H200.
constexpr double kSmBytesPerMicrosecond = 30'700;  // An SM's share of memory bandwidth.
constexpr double kLeastRowsCost = 1.6;   // A tile's first rows have no others to overlap with.
constexpr double kLoneBlockCost = 0.65;  // Of a block that has to itself an SM made for several.
constexpr double kTailShare = 0.5;       // Of a job, by which SMs finish unevenly.
constexpr double kSchedulingMicroseconds = 1.75;  // The launch that sets up a tile scheduler.
constexpr double kPaddingShare = 0.7;  // Of a job's overhead, for a serving tile of padding.
// Over more keys than this a light kernel is hardly ever the fastest, and its rate is not fitted.
constexpr double kMostLightKeys = 1024;
constexpr double kLightMemoryCost = 1.25;  // A light block cannot prefetch the next tile of Q.
constexpr double kShortestSplit = 128;
constexpr double kLongestSplit = 6144;

// What a tile with only so many rows costs, as a part of a whole one.
double share_of_tile(const Kernel& kernel, int rows) {
  if (rows == 0) return 0;
  if (kernel.least_rows == 0) return 1;
  const auto steps = larger<double>(ceil_div(rows, kernel.least_rows), kLeastRowsCost);
  return smaller(steps * kernel.least_rows / kernel.query_tile, 1.0);
}

// For one whole query tile, beside the other blocks of its SM.
double microseconds_per_key(const Kernel& kernel, const Problem& problem) {
  const int contiguous =
      problem.is_paged() ? std::gcd(problem.paging.page_size, kernel.page_multiple) : 0;
  const double slowdown = contiguous == 0 ? 1 : std::sqrt(1.0 * kernel.page_multiple / contiguous);
  const double operations = 2.0 * (kernel.head_size + kernel.value_size) * kernel.query_tile;
  return operations * kernel.blocks_per_sm * kRatedSms / (1e6 * kernel.teraflops) * slowdown;
}

// A light kernel packs whole strips of tokens.
int packed_rows(const Kernel& kernel, int queries, int packed_heads) {
  const int strip = kernel.has(kLight) ? 16 : 1;
  return ceil_div(queries, strip) * strip * packed_heads;
}

// A job is one query tile, before any KV splits.
struct Jobs {
  double count = 0;
  double tiles = 0;      // The count, with a partial tile as its share_of_tile.
  double keys = 0;       // That those tiles visit together, in whole key tiles.
  double most_keys = 0;  // That one visits.
  double bytes = 0;

  Jobs(const Kernel& kernel, const Problem& problem, int packed_heads) {
    for (const AssumedSequences sequences : assumed_sequences(problem))
      add(kernel, problem, packed_heads, sequences);
  }

  void add(const Kernel& kernel, const Problem& problem, int packed_heads,
           AssumedSequences sequences) {
    const auto [sequence_count, queries, all_keys, are_exact] = sequences;
    const auto in_tiles = [&, exact = are_exact](double length, double tile) {
      return exact ? std::ceil(length / tile) : larger(length / tile + 0.5, 1.0);
    };
    const int rows = packed_rows(kernel, queries, packed_heads);
    const double heads = 1.0 * sequence_count * problem.heads / packed_heads;
    const int whole_tiles = rows / kernel.query_tile;
    const double of_head = whole_tiles == 0 || are_exact || queries == problem.queries
                               ? whole_tiles + share_of_tile(kernel, rows % kernel.query_tile)
                               : in_tiles(rows, kernel.query_tile);

    // A tile sees the window and its own height besides. A diagonal hides most from the first tile.
    const double tokens = smaller(1.0 * queries, 1.0 * kernel.query_tile / packed_heads);
    const auto window = static_cast<double>(problem.window_left + problem.window_right);
    const int spare_rows = ceil_div(rows, kernel.query_tile) * kernel.query_tile - rows;
    const bool shifts =
        kernel.shift_rows != 0 && are_exact && whole_tiles > 0 && !problem.q_lengths;
    const int shift = shifts ? spare_rows - spare_rows % kernel.shift_rows : 0;
    const double hidden = queries - (tokens - shift) - static_cast<double>(problem.window_right);
    const double first = in_tiles(all_keys - clamped(hidden, 0.0, all_keys), kernel.key_tile);
    const double last = in_tiles(all_keys, kernel.key_tile);
    const double most = smaller(last, in_tiles(window + tokens, kernel.key_tile));

    count += heads * ceil_div(rows, kernel.query_tile);
    tiles += heads * of_head;
    keys += heads * of_head * smaller(most, (first + last) / 2) * kernel.key_tile;
    if (sequence_count > 0) most_keys = larger(most_keys, most * kernel.key_tile);
    const double cached = problem.kv_heads * smaller(all_keys, window + queries);
    const double column_bytes =
        cached * bytes_of(problem.kv_type) + 1.0 * queries * problem.heads * bytes_of(problem.type);
    bytes += column_bytes * sequence_count * (problem.head_size + problem.value_size);
  }
};

// Three things overlap, imperfectly: the longest block's chain of steps, the work of all blocks,
// and the traffic of memory.
double estimate_light(const Kernel& kernel, const Problem& problem, const Device& device) {
  const bool rows_fit_int = (problem.queries + 16.0) * problem.group_size() <= kMaxLength;
  const Jobs jobs(kernel, problem, rows_fit_int ? problem.group_size() : 1);
  // Its figures are fitted only to the head sizes that no narrower kernel takes.
  const int width = larger(larger(problem.head_size, problem.value_size), 64);
  const bool is_too_wide = std::cmp_greater(kernel.head_size, std::bit_ceil<unsigned>(width));
  if (is_too_wide || jobs.most_keys > kMostLightKeys) return kInfinity<double>;
  const double chain = kernel.overheads.step * jobs.most_keys / kernel.key_tile;
  const double work = kernel.overheads.tile * jobs.count +
                      jobs.keys * microseconds_per_key(kernel, problem) / kernel.blocks_per_sm;
  const double memory = kLightMemoryCost * jobs.bytes / kSmBytesPerMicrosecond;
  return kernel.overheads.call +
         std::hypot(chain, work / device.sm_count, memory / device.sm_count);
}

}  // namespace

int resident_blocks(const Kernel& kernel, const Device& device) {
  if (kernel.shared_bytes == 0) return kernel.blocks_per_sm;
  return smaller(kernel.blocks_per_sm, device.shared_bytes / kernel.shared_bytes);
}

double estimate_microseconds(const Kernel& kernel, Features route, const Problem& problem,
                             const Device& device) {
  if (kernel.has(kLight)) return estimate_light(kernel, problem, device);
  const int packed_heads = route == kPrefill ? 1 : problem.group_size();
  const Jobs jobs(kernel, problem, packed_heads);

  const Overheads& overheads = kernel.overheads;
  const double workers = 1.0 * device.sm_count * resident_blocks(kernel, device);
  const double wanted =
      larger(std::floor(workers / larger(jobs.count, 1.0)), jobs.most_keys / kLongestSplit);
  const double splits = larger(
      smaller(wanted, smaller(jobs.most_keys / kShortestSplit, 1.0 * most_splits(problem, route))),
      1.0);
  const double crowding =
      kernel.blocks_per_sm == 1 ? 1 : clamped(jobs.count * splits / workers, kLoneBlockCost, 1.0);
  const double per_key = crowding * microseconds_per_key(kernel, problem);

  const double share = share_of_tile(kernel, problem.queries * packed_heads);
  const double job_keys = std::ceil(jobs.most_keys / splits / kernel.key_tile) * kernel.key_tile;
  const double longest_job = share * (overheads.tile + per_key * job_keys);
  const double work = jobs.tiles * overheads.tile + jobs.keys * per_key;
  const double mean_job = work / larger(jobs.count, 1.0);

  // Equal jobs end in whole waves.
  double arithmetic = larger(work / workers, longest_job);
  if (splits == 1 && kernel.blocks_per_sm == 1 && mean_job >= 0.95 * longest_job) {
    arithmetic = std::ceil(jobs.count / workers) * longest_job;
  } else if (jobs.count > workers) {
    arithmetic += kTailShare * smaller(longest_job, mean_job);
  }

  // A serving kernel takes tiles of padding as jobs. The others write them on the side.
  if (route == kServing && problem.q_lengths && !problem.packed_queries.starts) {
    const double all = 1.0 * problem.batch * problem.kv_heads *
                       ceil_div(problem.queries * packed_heads, kernel.query_tile);
    arithmetic += kPaddingShare * overheads.tile * (all - jobs.count) / workers;
  }

  // Arithmetic and memory traffic overlap, but not perfectly.
  double time = overheads.call +
                std::hypot(arithmetic, jobs.bytes / kSmBytesPerMicrosecond / device.sm_count);
  if (splits > 1) time += overheads.splitting;
  const bool is_dealt =
      route == kPrefill && QueryScheduler<int>::can_deal(problem, jobs.count, workers);
  if (kernel.persistent && jobs.count > workers && !problem.is_uniform() && !is_dealt)
    time += kSchedulingMicroseconds;
  return time;
}

}  // namespace tw
