#include "plan/estimate.hpp"

#include <array>
#include <cmath>
#include <numeric>

#include "plan/routing.hpp"

namespace tw {
namespace {

// Like each kernel's Overheads, these are fitted to the serving sweep on an H200.
constexpr double kSmBytesPerMicrosecond = 32'800;  // An SM's share of memory bandwidth.
constexpr double kUsualOccupancy = 0.38;           // Of a cache's capacity, if lengths differ.
constexpr double kLeastRowsCost = 1.55;  // A tile's first rows have no others to overlap with.
constexpr double kFixedSplitting =
    0.27;                           // The part of Overheads::splitting that few rows cost too.
constexpr double kTailShare = 0.4;  // Of a job, by which SMs finish unevenly.
constexpr double kShortestSplit = 128;
constexpr double kLongestSplit = 6144;

struct Sequences {
  int count;
  int queries;  // Of each.
  double keys;
};

std::array<Sequences, 2> assumed_sequences(const Problem& problem) {
  const Packing& packing = problem.packed_queries;
  const int others = problem.batch - 1;
  const int queries =
      packing.starts && others > 0
          ? clamped(ceil_div(packing.rows - problem.queries, others), 1, larger(problem.queries, 1))
          : problem.queries;
  const double keys = likely_keys(problem);
  double usual = problem.kv_lengths ? larger(kUsualOccupancy * keys, 1.0 * queries) : keys;
  if (!reads_cache(problem) && problem.packed_keys.starts)
    usual = keys * queries / larger(problem.queries, 1);
  return {{{1, problem.queries, keys}, {others, queries, usual}}};
}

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

}  // namespace

double estimate_microseconds(const Kernel& kernel, Features route, const Problem& problem,
                             const Device& device) {
  const int packed_heads = route == kPrefill ? 1 : problem.group_size();
  const auto window = static_cast<double>(problem.window_left + problem.window_right);
  const double per_key = microseconds_per_key(kernel, problem);
  const Overheads& overheads = kernel.overheads;
  const auto tile_tokens = [&](int queries) {
    return smaller(1.0 * queries, 1.0 * kernel.query_tile / packed_heads);
  };

  double jobs = 0;
  double work = 0;
  double bytes = 0;
  const std::array sequences = assumed_sequences(problem);
  for (const auto [count, queries, keys] : sequences) {
    const int rows = queries * packed_heads;
    const int whole_tiles = rows / kernel.query_tile;
    const double heads = 1.0 * count * problem.heads / packed_heads;
    const double hidden = (smaller(1.0 * queries, keys) - tile_tokens(queries)) / 2;
    const double mean_keys = smaller(keys - (problem.window_right == kUnbounded ? 0 : hidden),
                                     window + tile_tokens(queries));
    jobs += heads * ceil_div(rows, kernel.query_tile);
    work += heads * (whole_tiles + share_of_tile(kernel, rows % kernel.query_tile)) *
            (overheads.tile + per_key * (mean_keys + kernel.key_tile / 2.0));
    bytes += 1.0 * count * problem.kv_heads * smaller(keys, window + queries) *
             (problem.head_size + problem.value_size) * bytes_of(problem.kv_type);
  }

  const double workers = 1.0 * device.sm_count * kernel.blocks_per_sm;
  const double keys = smaller(sequences[0].keys, window + tile_tokens(problem.queries));
  const double wanted = larger(std::floor(workers / larger(jobs, 1.0)), keys / kLongestSplit);
  const double splits = larger(
      smaller(wanted, smaller(keys / kShortestSplit, 1.0 * most_splits(problem, route))), 1.0);
  const double share = share_of_tile(kernel, problem.queries * packed_heads);
  const double job_keys = std::ceil(keys / splits / kernel.key_tile) * kernel.key_tile;
  const double longest_job = share * (overheads.tile + per_key * job_keys);

  // Arithmetic and memory traffic overlap, but not perfectly.
  double time = overheads.call + std::hypot(larger(work / workers, longest_job),
                                            bytes / kSmBytesPerMicrosecond / device.sm_count);
  if (splits > 1) time += overheads.splitting * std::lerp(kFixedSplitting, 1, share);
  if (jobs > workers) time += kTailShare * smaller(longest_job, work / jobs);
  return time;
}

}  // namespace tw
