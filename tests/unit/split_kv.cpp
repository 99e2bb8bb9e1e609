// How decoding splits a sequence's keys.

#include <algorithm>
#include <array>
#include <vector>

#include "catch.hpp"
#include "plan/routing.hpp"

namespace {

using tw::Interval;
using tw::KvSplits;
using tw::Problem;

constexpr std::array kLengths{0,   1,    255,   256,   257,     511,    512,
                              513, 4097, 32768, 32769, 1 << 20, 1 << 29};

Problem step(int capacity, bool invariant) {
  static int length = 0;
  return {.queries = 1, .keys = capacity, .kv_lengths = {&length}, .batch_invariant = invariant};
}

// Where each split ends.
std::vector<int> split_ends(const KvSplits& splits, Interval keys) {
  std::vector<int> ends(splits.count(keys));
  for (int i = 0; i < splits.count(keys); ++i) ends[i] = splits.keys_of(keys, i).end;
  return ends;
}

// In order, none empty, and all but the last in whole tiles.
bool tiles_exactly(const KvSplits& splits, Interval keys, int key_tile) {
  const int count = splits.count(keys);
  if (count < 1 || count > splits.most()) return false;
  if (keys.empty()) return count == 1 && splits.keys_of(keys, 0).empty();
  int next = keys.begin;
  for (int i = 0; i < count; ++i) {
    const Interval split = splits.keys_of(keys, i);
    if (split.begin != next || split.empty()) return false;
    if (i + 1 < count && split.size() % key_tile != 0) return false;
    next = split.end;
  }
  return next == keys.end && splits.keys_of(keys, count).empty();
}

}  // namespace

TEST_CASE("KV splits tile the keys exactly") {
  const bool invariant = GENERATE(false, true);
  const int key_tile = GENERATE(16, 128);
  int wrong = 0;
  for (const int capacity : kLengths) {
    for (const std::int64_t jobs : {0, 1, 8, 1000, 1 << 30}) {
      const KvSplits splits = tw::choose_splits(step(capacity, invariant), 1, jobs, key_tile, 132);
      for (const int end : kLengths) {
        for (const int begin : {0, 7, 300})
          wrong += end <= capacity && !tiles_exactly(splits, {begin, end}, key_tile);
      }
    }
  }
  CHECK(wrong == 0);
  CHECK(split_ends(KvSplits(), {3, 5000}) == std::vector{5000});
}

TEST_CASE("One long sequence is split, and many short ones are not") {
  // Eight heads in 16 splits nearly fill one wave of 132 workers; in 17 they would need a second.
  CHECK(tw::choose_splits(step(32768, false), 1, 8, 64, 132).count({0, 32768}) == 16);
  CHECK(tw::choose_splits(step(32768, true), 1, 8, 64, 132).count({0, 32768}) == 32768 / 512);
  CHECK(tw::choose_splits(step(512, false), 1, 100000, 64, 132).most() == 1);
}

TEST_CASE("Under batch_invariant, KV splits depend on neither capacity, batch nor device") {
  const std::int64_t window = GENERATE(tw::kUnbounded, 1023, 40000);
  int wrong = 0;
  for (const int length : kLengths) {
    const Interval keys{static_cast<int>(std::max<std::int64_t>(length - 1 - window, 0)), length};
    const auto split_ends_in = [&](int capacity, int queries, std::int64_t jobs, int workers) {
      Problem problem = step(capacity, true);
      problem.queries = queries;
      problem.window_left = window;
      problem.window_right = 0;
      return split_ends(tw::choose_splits(problem, 1, jobs, 64, workers), keys);
    };
    const std::vector<int> alone = split_ends_in(length, 1, 1, 132);
    for (const int capacity : kLengths) {
      if (capacity < length) continue;
      wrong += split_ends_in(capacity, 1, 5000, 132) != alone ||
               split_ends_in(capacity, 2048, 64, 8) != alone;
    }
  }
  CHECK(wrong == 0);
}
