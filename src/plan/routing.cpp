#include "plan/routing.hpp"

#include <bit>

namespace tw {
namespace {

constexpr int kMostSplits = 64;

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

// How many splits every sequence can be given room for, in the grid and in 64 MB of workspace, in
// case it is much longer than the others. None are needed if one sequence fills half the device.
int split_capacity(const Problem& problem, std::int64_t tiles, int workers, int usual) {
  const bool one_fills_half = 2 * tiles * usual >= std::int64_t{workers} * problem.batch;
  if (!key_lengths_differ(problem) || one_fills_half) return 0;
  const double split_bytes = 4.0 * problem.batch * problem.heads * problem.value_size *
                             smaller(problem.queries, kMaxDecodeQueries);
  return static_cast<int>(
      smaller(128.0 * workers / static_cast<double>(tiles + 1), (64 << 20) / (split_bytes + 1)));
}

}  // namespace

Routes choose_routes(const Problem& problem) {
  const bool rows_fit_int = problem.group_size() <= kMaxLength / kMaxDecodeQueries;
  if (problem.pass == Pass::kBackward || !rows_fit_int) return {.prefill = true, .decode = false};
  if (problem.queries <= kMaxDecodeQueries) return {.prefill = false, .decode = true};

  // Looking for short sequences among long ones costs two launches and a workspace. That pays for a
  // serving batch, which has more keys than queries since it reads a cache. And under
  // batch_invariant a sequence's route may not depend on its batch mates.
  const bool query_lengths_differ = problem.packed_queries.starts || problem.q_lengths;
  const bool reads_cache =
      problem.is_paged() || (problem.kv_lengths && problem.keys > problem.queries);
  return {.prefill = true,
          .decode = query_lengths_differ && (reads_cache || problem.batch_invariant)};
}

KvSplits choose_splits(const Problem& problem, std::int64_t tiles, int key_tile, int workers) {
  const auto most_keys = static_cast<int>(smaller<std::int64_t>(
      problem.keys, problem.window_left + problem.window_right + problem.queries));
  const auto splits_of = [&](int size) {
    return clamped(ceil_div(most_keys, size), 1, kMostSplits);
  };
  const Interval sizes = problem.batch_invariant ? kInvariantSplitSizes : kSplitSizes;
  const int usual =
      smaller(splits_to_fill(larger<std::int64_t>(tiles, 1), workers), splits_of(sizes.begin));
  int most = splits_of(sizes.end);
  if (!problem.batch_invariant)
    most = smaller(most, split_capacity(problem, tiles, workers, usual));
  return {usual, larger(most, usual), sizes, key_tile};
}

DecodeTiling choose_decode_tiling(const Problem& problem, int tile_rows, int key_tile,
                                  int workers) {
  DecodeTiling tiling{.tokens = clamped(problem.queries, 1, kMaxDecodeQueries)};
  const int rows = tiling.tokens * problem.group_size();
  tiling.tile_rows = clamped(rows, 1, tile_rows);
  tiling.row_tiles = ceil_div(rows, tiling.tile_rows);
  tiling.splits = choose_splits(problem, tiling.tiles(problem), key_tile, workers);
  return tiling;
}

}  // namespace tw
