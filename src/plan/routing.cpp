#include "plan/routing.hpp"

#include <algorithm>
#include <bit>

namespace tw {
namespace {

constexpr int kMostSplits = 64;
constexpr int kAlwaysDecoded = 8;  // A sequence with up to this many queries is decoded anywhere.
constexpr int kMostDecoded = 512;
constexpr double kWorkspaceBytes = 64 << 20;

// A split shorter than the first size costs more to start and combine than it saves. One longer
// than the second would hold up a batch of shorter sequences.
constexpr Interval kSplitSizes{256, 2048};
// Under batch_invariant only the sequence's own length may decide where its keys are split.
constexpr Interval kInvariantSplitSizes{512, 512};

bool key_lengths_differ(const Problem& problem) {
  return problem.kv_lengths || problem.packed_keys.starts;
}

// The fewest splits for which the blocks nearly fill their last wave. A power of two is preferred,
// since it divides the usual lengths evenly.
int splits_to_fill(std::int64_t tiles, std::int64_t workers) {
  const auto fills = [&](int splits) {
    return 100 * tiles * splits >= 85 * ceil_div(tiles * splits, workers) * workers;
  };
  int splits = static_cast<int>(clamped<std::int64_t>(workers / tiles, 1, kMostSplits));
  const auto power_of_two = static_cast<int>(std::bit_floor(static_cast<unsigned>(splits)));
  if (fills(power_of_two)) return power_of_two;
  while (splits < kMostSplits && !fills(splits)) ++splits;
  return splits;
}

// For one split of every sequence. Never 0.
double split_bytes(const Problem& problem, int tokens) {
  return 4.0 * problem.batch * problem.heads * problem.value_size * tokens + 1;
}

// How many splits every sequence can be given room for, in the grid and in the workspace, in
// case it is much longer than the others. None are needed if one sequence fills half the device.
int split_capacity(const Problem& problem, int tokens, std::int64_t tiles, int workers, int usual) {
  const bool one_fills_half = 2 * tiles * usual >= std::int64_t{workers} * problem.batch;
  if (!key_lengths_differ(problem) || problem.top_k || one_fills_half) return 0;
  return static_cast<int>(smaller(128.0 * workers / static_cast<double>(tiles + 1),
                                  kWorkspaceBytes / split_bytes(problem, tokens)));
}

bool query_lengths_differ(const Problem& problem) {
  const Packing& packing = problem.packed_queries;
  return problem.q_lengths ||
         (packing.starts && packing.rows != std::int64_t{problem.batch} * problem.queries);
}

// Whether tiles of one head would leave most of a GPU idle, for want of rows or of tiles, over keys
// that are long enough to split. A decode kernel has under half the rate of a prefill kernel.
bool prefill_underfills(const Problem& problem, const Device& device) {
  constexpr int kTileRows = 128;
  if (device.type == DeviceType::kCpu || problem.queries > kMostDecoded) return false;
  if (problem.batch_invariant || query_lengths_differ(problem)) return false;
  if (smaller(likely_keys(problem), most_visible_keys(problem)) / 8 < problem.queries) return false;
  const int row_tiles = ceil_div(problem.queries, kTileRows);
  const double tiles = 1.0 * problem.batch * problem.heads * row_tiles;
  return smaller(tiles / device.sm_count, 1.0) * problem.queries / (row_tiles * kTileRows) < 0.4;
}

// In a mixed batch, the most queries of a sequence that are decoded. By the kernels' rates, 48
// decoded queries should cost as much as one prefill tile of 128. The grid and the workspace must
// have room for that many in every sequence, which lowers the limit for a large batch.
int decoded_in_mixed_batch(const Problem& problem, const Device& device) {
  constexpr double kMostQueries = 48;
  constexpr double kMostRows = 256;
  constexpr double kSplitsWanted = 8;
  if (device.type == DeviceType::kCpu || problem.batch_invariant) return kAlwaysDecoded;
  const double keys = smaller(likely_keys(problem), most_visible_keys(problem));
  const double room = kWorkspaceBytes / (kSplitsWanted * split_bytes(problem, 1));
  const double most = std::min({kMostQueries, kMostRows / problem.group_size(), keys / 8, room});
  return larger(static_cast<int>(most), kAlwaysDecoded);
}

}  // namespace

bool reads_cache(const Problem& problem) {
  return problem.is_paged() || (problem.kv_lengths && problem.keys > problem.queries) ||
         (problem.packed_keys.starts && likely_keys(problem) / 4 >= problem.queries);
}

int most_visible_keys(const Problem& problem) {
  if (problem.top_k) return problem.top_k.slots;
  return static_cast<int>(smaller<std::int64_t>(
      problem.keys, problem.window_left + problem.window_right + problem.queries));
}

int likely_keys(const Problem& problem) {
  if (!problem.packed_keys.starts) return problem.keys;
  const Packing& queries = problem.packed_queries;
  const double all_queries = queries.starts ? queries.rows : 1.0 * problem.batch * problem.queries;
  const double keys = 1.0 * problem.packed_keys.rows * problem.queries / larger(all_queries, 1.0);
  return static_cast<int>(smaller<double>(keys, problem.keys));
}

Routes choose_routes(const Problem& problem, const Device& device) {
  const bool rows_fit_int = problem.group_size() <= kMaxLength / kMostDecoded;
  // A block mask gives each head its own tiles to skip, so its rows are not GQA-packed.
  if (problem.pass == Pass::kBackward || problem.cells || !rows_fit_int) return {.prefill = true};
  if (problem.queries <= kAlwaysDecoded || prefill_underfills(problem, device))
    return {.prefill = false, .decoded_queries = larger(problem.queries, 1)};

  // Looking for short sequences among long ones costs two launches and a workspace, which pays in a
  // mixed batch. And under batch_invariant a sequence's route may not depend on its batch mates.
  const bool has_lengths = problem.packed_queries.starts || problem.q_lengths;
  const bool looks =
      problem.batch_invariant ? has_lengths : query_lengths_differ(problem) && reads_cache(problem);
  if (!looks) return {.prefill = true};
  const int decoded = smaller(decoded_in_mixed_batch(problem, device), problem.queries);
  return {.prefill = decoded < problem.queries, .decoded_queries = decoded};
}

bool may_prefill_all(const Problem& problem) { return problem.queries > kAlwaysDecoded; }

// Beyond one row tile, each tile of the decode kernel would read every key that any query sees.
bool may_decode_all(const Problem& problem, int tile_rows) {
  return problem.queries <= kAlwaysDecoded ||
         (problem.queries * problem.group_size() <= tile_rows && !query_lengths_differ(problem));
}

int most_splits(const Problem& problem, Features route) {
  constexpr int kMostServedSplits = 256;
  constexpr int kFewestServedKeys = 768;  // Fewer take less time than a combine does.
  const int keys = most_visible_keys(problem);
  if (route == kDecode) return clamped(ceil_div(keys, kSplitSizes.begin), 1, kMostSplits);
  if (route == kPrefill) return 1;
  if (problem.batch_invariant)
    return clamped(ceil_div(keys, InvariantSplits::kKeys), 1, InvariantSplits::kMost);
  if (keys < kFewestServedKeys) return 1;
  return smaller(keys / kSplitSizes.begin, kMostServedSplits);
}

bool can_serve(const Problem& problem) {
  // A serving kernel numbers rows and tiles in 32 bits.
  return problem.pass == Pass::kForward && !problem.lacks_workspace && !problem.cells &&
         1.0 * problem.queries * problem.heads * larger(problem.batch / 64.0, 1.0) <= kMaxLength;
}

bool may_serve(const Problem& problem) {
  // The decode kernel reads memory at full speed for the rows of one MMA, and needs no scheduler.
  if (problem.queries <= kAlwaysDecoded && 1.0 * problem.queries * problem.group_size() <= 16)
    return false;
  // Weighing the routes looks at the whole batch, which batch_invariant rules out.
  if (!can_serve(problem) || problem.batch_invariant) return false;
  // Where a row sees few keys, a tile of one head wastes much of them on its diagonal or its edge.
  constexpr int kFewKeys = 1024;
  const bool packing_pays =
      problem.group_size() > 1 &&
      smaller<std::int64_t>(likely_keys(problem), problem.window_left + problem.window_right) <=
          kFewKeys;
  return problem.queries <= kAlwaysDecoded || reads_cache(problem) || packing_pays ||
         problem.kv_type != problem.type || likely_keys(problem) / 2 >= problem.queries;
}

KvSplits choose_splits(const Problem& problem, int tokens, std::int64_t tiles, int key_tile,
                       int workers) {
  // Room for the splits of every token of a long prefill would take far more than the cache.
  if (problem.top_k && problem.batch_invariant) return {};
  const int most_keys = most_visible_keys(problem);
  const auto splits_of = [&](int size) {
    return clamped(ceil_div(most_keys, size), 1, kMostSplits);
  };
  const Interval sizes = problem.batch_invariant ? kInvariantSplitSizes : kSplitSizes;
  const int usual =
      smaller(splits_to_fill(larger<std::int64_t>(tiles, 1), workers), splits_of(sizes.begin));
  int most = splits_of(sizes.end);
  if (!problem.batch_invariant)
    most = smaller(most, split_capacity(problem, tokens, tiles, workers, usual));
  return {usual, larger(most, usual), sizes, key_tile};
}

DecodeTiling choose_decode_tiling(const Problem& problem, int tokens, int tile_rows, int key_tile,
                                  int workers) {
  DecodeTiling tiling{.tokens = tokens};
  tiling.tile_rows = clamped((problem.top_k ? 1 : tokens) * problem.group_size(), 1, tile_rows);
  tiling.row_tiles = ceil_div(tokens * problem.rows_per_token(tiling.tile_rows), tiling.tile_rows);
  // Most sequences of a mixed batch use only their first row tile.
  const bool is_mixed = tokens > kAlwaysDecoded && !problem.top_k && query_lengths_differ(problem);
  const std::int64_t busy_tiles = tiling.tiles(problem) / (is_mixed ? tiling.row_tiles : 1);
  tiling.splits = choose_splits(problem, tokens, busy_tiles, key_tile, workers);
  return tiling;
}

}  // namespace tw
