// Every shared-memory access of the sm75 and sm80 kernels, enumerated with their own layout code.

#include <array>
#include <set>

#include "catch.hpp"
#include "cuda/sm75/tiles.hpp"
#include "cuda/sm80/tiles.hpp"

namespace {

using tw::cuda::MmaShared;
using tw::cuda::MmaTiles;

// All accesses are 16 bytes a lane, which the hardware serves eight lanes at a time. Each group
// takes one wavefront for every different word in its busiest bank; one would be ideal.
template <class Address>
int excess_wavefronts(Address address_of_lane) {
  int excess = 0;
  for (int first = 0; first < 32; first += 8) {
    std::array<std::set<std::uint32_t>, 32> banks;
    for (int lane = first; lane < first + 8; ++lane) {
      for (std::uint32_t i = 0; i < 4; ++i) {
        const std::uint32_t word = address_of_lane(lane) / 4 + i;
        banks.at(word % banks.size()).insert(word);
      }
    }
    excess +=
        static_cast<int>(std::ranges::max(banks, {}, &std::set<std::uint32_t>::size).size()) - 1;
  }
  return excess;
}

struct Excess {
  int fills = 0;
  int query_loads = 0;
  int key_loads = 0;
  int value_loads = 0;
};

template <class Tile, int kThreads>
int excess_in_filling() {
  using Pattern = tw::cuda::CopyPattern<Tile, kThreads>;
  std::set<std::uint32_t> written;
  int misplaced = 0;
  int excess = 0;
  for (int move = 0; move < Pattern::kMoves; ++move) {
    for (int thread = 0; thread < kThreads; ++thread) {
      written.insert(Pattern::offset(thread, move));
      misplaced += Pattern::offset(thread, move) !=
                   Tile::offset(Pattern::first_row(thread) + Pattern::rows(move),
                                Pattern::first_chunk(thread) + Pattern::chunks(move));
      if (thread % 32 == 0)
        excess += excess_wavefronts([&](int lane) { return Pattern::offset(thread + lane, move); });
    }
  }
  CHECK(misplaced == 0);
  CHECK(written.size() * tw::cuda::kChunkBytes == Tile::kBytes);
  CHECK(*written.rbegin() < Tile::kBytes);
  return excess;
}

// ldmatrix of each 16x16 block, addressed as the kernels do: one base, and constant steps.
template <class Tile>
int excess_in_loading(std::uint32_t (*block)(int row, int lane), int head_size) {
  int excess = 0;
  for (int row = 0; row < Tile::kRows; row += 16) {
    for (int chunk = 0; chunk < head_size / 8; chunk += 2) {
      excess += excess_wavefronts([&](int lane) { return Tile::step(block(0, lane), row, chunk); });
      excess += excess_wavefronts([&](int lane) { return Tile::step(block(row, lane), 0, chunk); });
    }
  }
  return excess;
}

template <const MmaTiles& kTiles, bool kSwizzled>
Excess excess_in_kernel() {
  using Shared = MmaShared<kTiles, kSwizzled>;
  using Query = typename Shared::QueryTile;
  using Key = typename Shared::KeyTile;
  return {excess_in_filling<Query, Shared::kThreads>() + excess_in_filling<Key, Shared::kThreads>(),
          excess_in_loading<Query>(Query::column_major_block, kTiles.head_size),
          excess_in_loading<Key>(Key::row_major_block, kTiles.head_size),
          excess_in_loading<Key>(Key::column_major_block, kTiles.head_size)};
}

template <const MmaTiles&... kPolicies>
void check_policies() {
  for (const Excess& excess : {excess_in_kernel<kPolicies, true>()...}) {
    CHECK(excess.fills == 0);
    CHECK(excess.query_loads == 0);
    CHECK(excess.key_loads == 0);
    CHECK(excess.value_loads == 0);
  }
  // The same count must condemn the layout without its swizzle.
  for (const Excess& excess : {excess_in_kernel<kPolicies, false>()...}) {
    CHECK(excess.query_loads > 0);
    CHECK(excess.key_loads > 0);
    CHECK(excess.value_loads > 0);
  }
}

}  // namespace

// The lists come from cmake/Kernels.cmake.
TEST_CASE("sm75 has no bank conflicts") {
  using namespace tw::sm75::tiles;
  check_policies<TILEWISE_SM75_POLICIES>();
}

TEST_CASE("sm80 has no bank conflicts") {
  using namespace tw::sm80::tiles;
  check_policies<TILEWISE_SM80_POLICIES>();
}
