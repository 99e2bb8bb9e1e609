// The common tiled algorithm: what one team does with one query tile, on any execution space.
//
// The team stages a tile of keys and values in its scratch. Each block of query rows then takes
// its scores, folds them into its online softmax, and adds the weighted values to its output.
// How tiles are laid out and multiplied is the one thing left to the `Tiles` type: simd_tiles.hpp
// for a CPU core, register_tiles.hpp for a GPU.
#pragma once

#include "core/forward.hpp"
#include "core/schedule.hpp"
#include "kokkos/block.hpp"

namespace tw::kokkos {

template <class Tiles>
TW_INLINE void attend(Tiles& tiles, const TypedProblem<typename Tiles::Real>& problem,
                      QueryTile tile) {
  using State = RowState<typename Tiles::Element, typename Tiles::Scores, true>;
  constexpr int kKeyTile = Tiles::kKeyTile;

  const Sequence sequence = Sequence::of(problem, tile.batch);
  const Block queries = Block::of_rows(sequence, tile.batch, tile.head,
                                       Interval{0, tiles.tile_rows()} + tile.first_row);
  if (queries.owned.empty()) return;
  tiles.start(queries);
  const Interval keys = sequence.keys_seen_by_any(queries.owned);
  const int kv_head = problem.kv_head_of(tile.head);
  State states[Tiles::kMostBlocks];

  // Key tiles start at multiples of their size, so a row's bits do not depend on its query tile.
  for (int first = keys.begin / kKeyTile * kKeyTile; first < keys.end; first += kKeyTile) {
    const Interval staged = keys.within({first, first + kKeyTile});
    tiles.stage(Block::of_keys(sequence, tile.batch, kv_head, staged));
    for (int block = 0; block < tiles.blocks(); ++block) {
      const Interval rows = tiles.rows_of(block);
      const Interval seen = staged.within(sequence.keys_seen_by_any(rows));
      if (seen.empty()) continue;
      const Interval span = tiles.span_of(seen);
      typename State::Rows rescale;
      auto scores = tiles.multiply_keys(block, seen);
      states[block].weigh(scores, problem, sequence, span, sequence.keys_seen_by_all(rows),
                          tiles.corner(block, span.begin), rescale);
      tiles.accumulate_values(block, seen, scores, rescale);
    }
  }

  for (int block = 0; block < tiles.blocks(); ++block) {
    tiles.store(
        block, states[block].finish(problem, sequence, tiles.corner(block, 0), tiles.writes_lse()));
  }
}

}  // namespace tw::kokkos
