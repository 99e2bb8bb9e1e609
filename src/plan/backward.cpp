#include "plan/backward.hpp"

#include <cmath>

#include "plan/assumed.hpp"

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

// The jobs of a problem that is not split.
struct Jobs {
  double count = 0;
  double tiles = 0;  // Query tiles that they visit together, for one head of each group.
  int longest = 0;   // The most query tiles that one visits, likewise.

  void add(const Kernel& kernel, const Problem& problem, AssumedSequences sequences) {
    const int queries = sequences.queries;
    const auto keys = static_cast<int>(std::ceil(sequences.keys));
    if (sequences.count == 0 || queries == 0 || keys == 0) return;
    const int key_tiles = ceil_div(keys, kernel.key_tile);
    const auto span = static_cast<double>(problem.window_left + problem.window_right);
    const auto most = smaller<double>(queries, span + kernel.key_tile);
    const double hidden = problem.window_right == kUnbounded
                              ? 0
                              : smaller(queries, (key_tiles - 1) * kernel.key_tile) / 2.0;
    const double most_tiles = std::ceil(most / kernel.query_tile);
    const double mean_tiles =
        smaller(most_tiles, ceil_div(queries, kernel.query_tile) - hidden / kernel.query_tile);
    const double jobs = 1.0 * sequences.count * key_tiles * problem.kv_heads;
    count += jobs;
    tiles += jobs * mean_tiles;
    longest = larger(longest, static_cast<int>(most_tiles));
  }
};

}  // namespace

BackwardEstimate estimate_backward(const Kernel& kernel, const Problem& problem, int workers) {
  Jobs jobs;
  for (const AssumedSequences sequences : assumed_sequences(problem))
    jobs.add(kernel, problem, sequences);
  if (jobs.count == 0 || problem.batch == 0 || problem.heads == 0) return {};
  const int group = problem.group_size();
  const int query_tiles = ceil_div(problem.queries, kernel.query_tile);
  const double pace = clamped(kernel.teraflops / kFastestRate, 0.4, 1.0);

  // With so many heads and query tiles in each split.
  const auto estimate = [&](int heads, int tiles) -> BackwardEstimate {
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

  BackwardEstimate best = estimate(group, query_tiles);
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
    const BackwardEstimate other =
        estimate(ceil_div(group, parts), ceil_div(query_tiles, larger(parts / group, 1)));
    if (other.rows * kLeastGain < best.rows) best = other;
  }
  return best;
}

bool fits_one_key_tile(const Kernel& kernel, const Problem& problem) {
  // The host has no bound on a packed sequence's keys, and under batch_invariant may not use one.
  const bool fits =
      problem.keys <= kernel.key_tile && !problem.is_packed() && !problem.batch_invariant;
  const bool is_empty = problem.keys == 0 || problem.queries == 0 || problem.heads == 0;
  const bool needs_other_launches = is_empty || problem.d.bias || problem.d.sinks;
  return fits && !needs_other_launches && problem.out_type == problem.type;
}

// A block takes its query tiles in turn, and waits for memory at each unless others fill the gap.
double estimate_one_key_tile(const Kernel& kernel, const Problem& problem, const Device& device) {
  constexpr double kKeysShare = 0.5;  // Loading K and V and writing dK and dV, in query tiles.
  const double tiles = 1.0 * problem.group_size() * ceil_div(problem.queries, kernel.query_tile);
  const double blocks_on_sm = std::ceil(1.0 * problem.batch * problem.kv_heads / device.sm_count);
  const double per_tile =
      1e-5 * kernel.head_size * kernel.query_tile * kernel.key_tile * kRatedSms / kernel.teraflops;
  return kernel.overheads.call +
         std::hypot(tiles * kernel.overheads.tile, blocks_on_sm * (tiles + kKeysShare) * per_tile);
}

}  // namespace tw
