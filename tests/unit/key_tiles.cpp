// The walks over tiles, against brute force.

#include "core/key_tiles.hpp"

#include <algorithm>
#include <vector>

#include "catch.hpp"

namespace {

constexpr int kTile = 4;
constexpr int kRows = 11;
constexpr int kKeys = 14;

// Causal, windowed, padded and empty sequences.
std::vector<tw::Sequence> sequences() {
  std::vector<tw::Sequence> all;
  for (const std::int64_t left : {tw::kUnbounded, std::int64_t{0}, std::int64_t{5}}) {
    for (const std::int64_t right : {tw::kUnbounded, std::int64_t{0}, std::int64_t{2}}) {
      for (int start : {0, 3, kKeys}) {
        for (int queries : {0, 6, kRows}) {
          const tw::Problem problem{.queries = kRows,
                                    .keys = kKeys,
                                    .window_left = left,
                                    .window_right = right,
                                    .q_lengths = {&queries},
                                    .kv_starts = {&start}};
          all.push_back(tw::Sequence::of(problem, 0));
        }
      }
    }
  }
  return all;
}

// How many pairs of these rows and keys are visible.
int visible(const tw::Sequence& sequence, tw::Interval rows, tw::Interval keys) {
  int count = 0;
  for (int row = rows.begin; row < std::min(rows.end, sequence.queries); ++row)
    count += sequence.keys_seen_by(row).within(keys).size();
  return count;
}

template <class Walk>
std::vector<int> firsts(Walk walk) {
  std::vector<int> found;
  for (; !walk.done(); walk.advance()) found.push_back(walk.first());
  return found;
}

}  // namespace

TEST_CASE(
    "A walk over key tiles skips exactly the empty ones, and masks exactly the partial ones") {
  const int alignment = GENERATE(1, kTile);
  int wrong = 0;
  for (const tw::Sequence& sequence : sequences()) {
    for (int first_row = 0; first_row < kRows; ++first_row) {
      const tw::Interval rows = tw::Interval{0, 3} + first_row;
      const int rows_in_use = rows.within({0, sequence.queries}).size();
      int covered = 0;
      auto walk = tw::key_tiles<kTile>(sequence, rows, alignment);
      for (; !walk.done(); walk.advance()) {
        const tw::Tile tile = walk.tile(sequence.keys_seen_by_all(rows));
        const int pairs = visible(sequence, rows, tile.span);
        wrong += pairs == 0 || tile.span.begin % alignment != 0;
        wrong += tile.needs_mask() != (pairs < rows_in_use * kTile);
        covered += pairs;
      }
      wrong += covered != visible(sequence, rows, {0, kKeys});

      auto descending = firsts(tw::key_tiles<kTile, tw::Order::kDescending>(sequence, rows));
      std::ranges::reverse(descending);
      wrong += descending != firsts(tw::key_tiles<kTile>(sequence, rows));
    }
  }
  CHECK(wrong == 0);
}

TEST_CASE("The inverse walks visit exactly the query tiles that see a key, once for each head") {
  constexpr tw::Interval kHeads{6, 9};
  int wrong = 0;
  for (const tw::Sequence& sequence : sequences()) {
    for (int first_key = 0; first_key < kKeys; ++first_key) {
      const tw::Interval keys = tw::Interval{0, 3} + first_key;
      std::vector<int> expected;
      for (int row = kRows / kTile * kTile; row >= 0; row -= kTile) {
        if (visible(sequence, {row, row + kTile}, keys) != 0) expected.push_back(row);
      }
      wrong +=
          firsts(tw::query_tiles<kTile, tw::Order::kDescending>(sequence, keys, kTile)) != expected;

      const auto walk = tw::GroupWalk<kTile>::of(sequence, kHeads, keys);
      wrong += walk.count() != static_cast<int>(expected.size()) * kHeads.size();
      tw::HeadTile at = walk.first();
      for (const int row : expected) {
        for (int head = kHeads.begin; head < kHeads.end; ++head, at = walk.after(at))
          wrong += at.head != head || at.first_row != row || !walk.contains(at);
      }
      wrong += !expected.empty() && walk.contains(at);
    }
  }
  CHECK(wrong == 0);
}

TEST_CASE("Under a window, walks in phase come to a query tile together") {
  constexpr int kAllKeys = 64;
  const int key_tile = kTile * GENERATE(1, 2);
  const int left = GENERATE(0, 5, 13, 16);
  const int right = GENERATE(0, 7);
  const int queries = GENERATE(47, 61);
  const auto sequence = tw::Sequence::of(
      {.queries = queries, .keys = kAllKeys, .window_left = left, .window_right = right}, 0);
  const auto walk_of = [&](tw::Interval keys) {
    return tw::GroupWalk<kTile>::of(sequence, {0, 1}, keys);
  };
  const int period = walk_of(tw::Interval{0, key_tile} + kAllKeys / 2).count();
  for (int first_key = 0; first_key < kAllKeys; first_key += key_tile) {
    const tw::Interval keys = tw::Interval{0, key_tile} + first_key;
    const auto walk = tw::RotatedWalk<kTile>::in_phase(walk_of(keys), sequence, keys);
    std::vector<int> rows;
    tw::HeadTile at = walk.first();
    for (int step = 0; step < walk.count(); ++step, at = walk.after(at)) {
      const int due = ((queries - 1) / kTile - at.first_row / kTile) % period;
      CHECK((walk.count() == period ? step == due : step <= due));
      rows.push_back(at.first_row);
    }
    std::ranges::sort(rows);
    CHECK(rows == firsts(tw::query_tiles<kTile>(sequence, keys, kTile)));
  }
}
