// How decoding cuts a sequence's keys.

#include <algorithm>
#include <array>
#include <vector>

#include "catch.hpp"
#include "core/decode.hpp"

namespace {

using tw::Interval;
using tw::Pieces;
using tw::Problem;

constexpr std::array kLengths{0,   1,    255,   256,   257,     511,    512,
                              513, 4097, 32768, 32769, 1 << 20, 1 << 29};

Problem step(int capacity, bool invariant) {
  static int length = 0;
  return {.queries = 1, .keys = capacity, .kv_lengths = {&length}, .batch_invariant = invariant};
}

// Where each piece ends.
std::vector<int> cuts(const Pieces& pieces, Interval keys) {
  std::vector<int> ends(pieces.count(keys));
  for (int i = 0; i < pieces.count(keys); ++i) ends[i] = pieces.piece(keys, i).end;
  return ends;
}

// In order, none empty, and all but the last in whole tiles.
bool tiles_exactly(const Pieces& pieces, Interval keys, int key_tile) {
  const int count = pieces.count(keys);
  if (count < 1 || count > pieces.most()) return false;
  if (keys.empty()) return count == 1 && pieces.piece(keys, 0).empty();
  int next = keys.begin;
  for (int i = 0; i < count; ++i) {
    const Interval piece = pieces.piece(keys, i);
    if (piece.begin != next || piece.empty()) return false;
    if (i + 1 < count && piece.size() % key_tile != 0) return false;
    next = piece.end;
  }
  return next == keys.end && pieces.piece(keys, count).empty();
}

}  // namespace

TEST_CASE("Pieces tile the keys exactly") {
  const bool invariant = GENERATE(false, true);
  const int key_tile = GENERATE(16, 128);
  int wrong = 0;
  for (const int capacity : kLengths) {
    for (const std::int64_t jobs : {0, 1, 8, 1000, 1 << 30}) {
      const Pieces pieces(step(capacity, invariant), jobs, 132, key_tile);
      for (const int end : kLengths) {
        for (const int begin : {0, 7, 300})
          wrong += end <= capacity && !tiles_exactly(pieces, {begin, end}, key_tile);
      }
    }
  }
  CHECK(wrong == 0);
  CHECK(cuts(Pieces(), {3, 5000}) == std::vector{5000});
}

TEST_CASE("One long sequence is cut, and many short ones are not") {
  // Eight heads in 16 pieces nearly fill one wave of 132 workers; in 17 they would need a second.
  CHECK(Pieces(step(32768, false), 8, 132, 64).count({0, 32768}) == 16);
  CHECK(Pieces(step(32768, true), 8, 132, 64).count({0, 32768}) == 32768 / 512);
  CHECK(Pieces(step(512, false), 100000, 132, 64).most() == 1);
}

TEST_CASE("Invariant cuts depend on neither capacity, batch nor device") {
  const std::int64_t window = GENERATE(tw::kUnbounded, 1023, 40000);
  int wrong = 0;
  for (const int length : kLengths) {
    const Interval keys{static_cast<int>(std::max<std::int64_t>(length - 1 - window, 0)), length};
    const auto cuts_in = [&](int capacity, int queries, std::int64_t jobs, int workers) {
      Problem problem = step(capacity, true);
      problem.queries = queries;
      problem.window_left = window;
      problem.window_right = 0;
      return cuts(Pieces(problem, jobs, workers, 64), keys);
    };
    const std::vector<int> alone = cuts_in(length, 1, 1, 132);
    for (const int capacity : kLengths) {
      if (capacity < length) continue;
      wrong += cuts_in(capacity, 1, 5000, 132) != alone || cuts_in(capacity, 2048, 64, 8) != alone;
    }
  }
  CHECK(wrong == 0);
}
