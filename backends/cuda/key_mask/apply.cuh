// Applies a key mask to a warp's scores, in a tile that meets its holes: see kept_keys.hpp.
#pragma once

#include "core/scores.hpp"
#include "cuda/tile/accumulator.cuh"

namespace tw::cuda {

// Where the tile overhangs the mask, the last entry stands in; those scores are masked anyway.
TW_DEVICE bool keeps(const Problem& problem, int batch, int key) {
  return problem.mask.at<const std::uint8_t>(batch)[smaller(key, problem.keys - 1)] != 0;
}

// A lane has many keys, so the warp fetches each entry once and votes them into one word for each
// lane. Lane c fetches column c for every lane of a quad.
template <int kBlocks, int kWidth>
TW_DEVICE void apply_key_mask(Accumulator<kBlocks, kWidth>& scores, const Problem& problem,
                              TileCoord at) {
  using Scores = Accumulator<kBlocks, kWidth>;
  static_assert(Scores::columns() <= kWarpSize);
  const int lane = ptx::fresh_thread_index() & (kWarpSize - 1);
  const int first = at.key - lane % 4 * 2 + Scores::column_offset(lane);
  bool entries[4];
  TW_UNROLL
  for (int i = 0; i < 4; ++i) entries[i] = keeps(problem, at.batch, first + 2 * i);
  std::uint32_t kept = 0;
  TW_UNROLL
  for (int i = 0; i < 4; ++i) {
    const std::uint32_t votes = __ballot_sync(kWholeWarp, entries[i]);
    if (lane % 4 == i) kept = votes;
  }
  for_each_element(scores, [&](float& score, int, int c) TW_LAMBDA {
    score = (kept & 1U << c) != 0 ? score : -kInfinity<float>;
  });
}

// A lane has few keys, and fetches its own.
template <class Tile>
TW_DEVICE void apply_key_mask(Transposed<Tile>& scores, const Problem& problem, TileCoord at) {
  using Scores = Transposed<Tile>;
  TW_UNROLL
  for (int c = 0; c < Scores::columns(); ++c) {
    const bool kept = keeps(problem, at.batch, at.key + Scores::column_offset(c));
    for_each_row<Scores>([&](int r)
                             TW_LAMBDA { scores(r, c) = kept ? scores(r, c) : -kInfinity<float>; });
  }
}

// mask_by_row, and then the key mask. `tile` must be of an interval that is clear_of the holes.
template <class Scores>
TW_DEVICE void mask_tile(Scores& scores, const Problem& problem, const Sequence& sequence,
                         const Interval& holes, Tile tile, TileCoord at) {
  if (TW_RARELY(tile.needs_mask())) {
    const bool has_holes = !holes.empty();
    // Most of these tiles are then well inside the interval, and only near the holes.
    if (TW_RARELY(has_holes))
      tile =
          Tile::of(tile.span, sequence.keys_seen_by_all(
                                  Interval{0, Scores::row_offset(Scores::kRows - 1) + 1} + at.row));
    mask_by_row(scores, sequence, tile, at);
    if (TW_RARELY(has_holes)) apply_key_mask(scores, problem, at);
  }
}

// The longer part of `keys` on either side of the holes.
TW_DEVICE Interval clear_of(Interval holes, Interval keys) {
  if (holes.within(keys).empty()) return keys;
  const Interval before{keys.begin, holes.begin};
  const Interval after{holes.end, keys.end};
  return before.size() >= after.size() ? before : after;
}

}  // namespace tw::cuda
