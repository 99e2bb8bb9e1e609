// The walks under a block mask, and the parts of its builder that a result cannot show.

#include <algorithm>
#include <random>
#include <set>
#include <span>
#include <tuple>
#include <vector>

#include "catch.hpp"
#include "core/cell_walks.hpp"
#include "core/tasks/build_mask.hpp"

namespace {

using tw::Interval;
using tw::kCellSide;

// One mask for each of two heads, built on this thread.
class Mask {
 public:
  static constexpr int kHeads = 2;

  template <class Sees>
  Mask(int queries, int keys, Sees sees) : buffer_(1 << 16), map({1, kHeads, queries, keys}, 8) {
    std::vector<std::uint8_t> booleans;
    booleans.reserve(std::size_t{kHeads} * queries * keys);
    for (int i = 0; i < kHeads * queries * keys; ++i)
      booleans.push_back(sees(i / keys / queries, i / keys % queries, i % keys) ? 1 : 0);
    map.place_at(buffer_.data());
    const tw::View view{booleans.data(), 0, std::int64_t{queries} * keys, keys, 1};
    tw::for_each_step({map, {.rows = {0, queries}, .keys = keys, .booleans = view}},
                      [](const tw::MaskBuild& step) {
                        for (std::int64_t task = 0; task < step.tasks(); ++task)
                          run_task(step, task);
                      });
  }

 private:
  std::vector<std::uint64_t> buffer_;

 public:
  tw::CellMap map;
};

constexpr int kLength = 35 * kCellSide;  // A line of cells is more than one word.

bool sees_cell(int head, int row, int key) {
  return (head * 5 + row / kCellSide * 7 + key / kCellSide * (key / kCellSide)) % 9 < 2;
}

const tw::CellMap& scattered() {
  static const Mask mask(kLength, kLength, sees_cell);
  return mask.map;
}

bool any_seen(int head, Interval rows, Interval keys) {
  bool seen = false;
  for (int row = rows.begin; row < rows.end; ++row) {
    for (int key = keys.begin; key < keys.end; key = (key | (kCellSide - 1)) + 1)
      seen |= sees_cell(head, row, key);
  }
  return seen;
}

Interval random_interval(std::mt19937& random) {
  const auto [begin, end] = std::minmax({random() % kLength, random() % (kLength + 1)});
  return {static_cast<int>(begin), static_cast<int>(end)};
}

}  // namespace

TEST_CASE("A walk under a block mask visits the key tiles that are not empty, and no others") {
  constexpr int kTile = 96;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 300; ++trial) {
    const Interval rows = Interval{0, 100} + static_cast<int>(random() % (kLength - 100));
    const Interval keys = random_interval(random);
    std::vector<int> expected;
    for (int first = 0; first < kLength; first += kTile) {
      if (any_seen(1, rows, keys.within({first, first + kTile}))) expected.push_back(first);
    }
    const tw::SeenCells cells = scattered().seen_by(tw::kCellRows, 1, rows);
    const auto firsts = [&](auto walk) {
      std::vector<int> found;
      for (; !walk.done(); walk.advance(cells)) found.push_back(walk.first());
      return found;
    };
    CHECK(firsts(tw::TileWalk<kTile>::over(cells.trim(keys), kTile)) == expected);
    CHECK(firsts(tw::TileWalk<kTile, tw::Order::kDescending>::over(cells.trim(keys), kTile)) ==
          std::vector(expected.rbegin(), expected.rend()));
  }
}

TEST_CASE("The inverse walk visits each head's query tiles that are not empty, and counts them") {
  constexpr int kTile = 16;
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 300; ++trial) {
    const Interval keys = Interval{0, 128} + static_cast<int>(random() % 17 * 128);
    const Interval rows = random_interval(random);
    std::vector<std::pair<int, int>> expected;
    for (int first = kLength - kTile; first >= 0; first -= kTile) {
      for (int head = 0; head < Mask::kHeads; ++head) {
        if (any_seen(head, rows.within({first, first + kTile}), keys))
          expected.emplace_back(head, first);
      }
    }
    const tw::SparseGroupWalk<kTile> walk(scattered(), 0, keys, {{0, Mask::kHeads}, rows});
    std::vector<std::pair<int, int>> found;
    for (tw::HeadTile at = walk.first(); walk.contains(at); at = walk.after(at))
      found.emplace_back(at.head, at.first_row);
    CHECK(found == expected);
    CHECK(walk.count() == std::ssize(expected));
  }
}

TEST_CASE("The long tiles are listed once each, for every sequence that shares the mask") {
  const Mask mask(20 * kCellSide, 20 * kCellSide, [](int head, int row, int key) {
    const int line = row / kCellSide;
    return line == key / kCellSide || line == 4 || line == 5 + head;
  });
  const tw::LongTiles<tw::kCellRows, 128> early(mask.map, 2, Mask::kHeads);
  std::multiset<std::tuple<int, int, int>> listed;
  for (unsigned index = 0; index < early.size(); ++index) {
    if (decltype(early)::Place at{}; early.find(mask.map, index, at))
      listed.emplace(at.batch, at.head, at.first);
  }
  CHECK(listed ==
        decltype(listed){
            {0, 0, 256}, {0, 1, 256}, {0, 1, 384}, {1, 0, 256}, {1, 1, 256}, {1, 1, 384}});
  CHECK(early.contains(mask.map, {1, 1, 384}));
  CHECK(!early.contains(mask.map, {1, 0, 384}));
}

TEST_CASE("Cells whose hashes collide keep their own patterns") {
  // The second row of each cell cancels what its first did to the hash.
  const auto word = [](int cell, int row) -> std::uint64_t {
    if (row == 0) return cell + 1;
    return row == 1 ? tw::MaskBuild::mix(0, cell + 1) : 0;
  };
  const Mask mask(kCellSide, kCellSide,
                  [&](int head, int row, int key) { return (word(head, row) >> key & 1) != 0; });
  const std::span buckets(mask.map.bucket_hashes(), mask.map.buckets());
  REQUIRE(std::ranges::count(buckets, 0U) == mask.map.buckets() - 1);
  for (int head = 0; head < Mask::kHeads; ++head)
    CHECK(mask.map.bits_of(mask.map.cell_at(head, 0, 0), tw::kCellRows, 1) == word(head, 1));
}
