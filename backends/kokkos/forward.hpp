// The common tiled algorithm: what one team does with one query tile, on any execution space.
//
// The team stages a tile of keys and values in its scratch. Each block of query rows then takes
// its scores, folds them into its online softmax, and adds the weighted values to its output.
// How tiles are laid out and multiplied is the one thing left to the `Tiles` type: simd_tiles.hpp
// and simd_row_tiles.hpp for a CPU core, register_tiles.hpp for a GPU.
#pragma once

#include "core/forward.hpp"
#include "core/schedule.hpp"
#include "kokkos/block.hpp"

namespace tw::kokkos {

// Takes `queries` through their keys, then calls close(block, state) for each block of their rows.
template <class Tiles, class Close>
TW_INLINE void sweep(Tiles& tiles, const TypedProblem<typename Tiles::Real>& problem,
                     const Sequence& sequence, const Block& queries, Close close) {
  using State = RowState<typename Tiles::Element, typename Tiles::Scores, true>;
  constexpr int kKeyTile = Tiles::kKeyTile;

  tiles.start(queries);
  const Interval keys = sequence.keys_seen_by_any(queries.tokens_of(queries.owned));
  const Block cache =
      Block::of_cache(problem, sequence, queries.batch, problem.kv_head_of(queries.head), keys);
  [[maybe_unused]] const float k_scale = scale_of(problem.k_scale, cache.batch, cache.head);
  State states[Tiles::kMostBlocks];

  // Key tiles start at multiples of their size, so a row's bits do not depend on its query tile.
  for (int first = keys.begin / kKeyTile * kKeyTile; first < keys.end; first += kKeyTile) {
    const Interval staged = keys.within({first, first + kKeyTile});
    tiles.stage(cache, staged);
    for (int block = 0; block < tiles.blocks(); ++block) {
      const Interval rows = tiles.rows_of(block);
      const Interval seen = staged.within(sequence.keys_seen_by_any(rows));
      if (seen.empty()) continue;
      const Interval span = tiles.span_of(seen);
      typename State::Rows rescale;
      auto scores = tiles.multiply_keys(block, seen);
      if constexpr (kTakesFloat8Cache<typename Tiles::Element>) {
        if (TW_RARELY(problem.k_scale))
          for_each_element(scores, [&](float& score, int, int) TW_LAMBDA { score *= k_scale; });
      }
      if (!states[block].weigh(scores, problem, sequence, span, sequence.keys_seen_by_all(rows),
                               tiles.corner(block, span.begin), rescale)) {
        for_each_row<typename Tiles::Scores>([&](int r) TW_LAMBDA { rescale[r] = 1; });
      }
      tiles.accumulate_values(block, seen, scores, rescale);
    }
  }

  for (int block = 0; block < tiles.blocks(); ++block) close(block, states[block]);
}

// A factor from RowState::finish, times v_scale. An empty row's stays 0.
template <class Real>
TW_INLINE Real with_value_scale(Real factor, const Problem& problem, Corner at) {
  if (!problem.v_scale || factor == 0) return factor;
  return factor * scale_of(problem.v_scale, at.batch, problem.kv_head_of(at.head));
}

template <class Tiles>
TW_INLINE void attend(Tiles& tiles, const TypedProblem<typename Tiles::Real>& problem,
                      QueryTile tile) {
  if (is_idle(problem, tile)) return;
  const Sequence sequence = Sequence::of(problem, tile.batch);
  const Block rows = Block::of_rows(sequence, tile.batch, tile.head,
                                    Interval{0, tiles.tile_rows()} + tile.first_row);
  sweep(tiles, problem, sequence, rows, [&](int block, const auto& state) TW_LAMBDA {
    const Corner at = tiles.corner(block, 0);
    auto factors = state.finish(problem, sequence, at, tiles.writes_lse());
    if (TW_RARELY(problem.v_scale)) {
      for_each_row<typename Tiles::Scores>(
          [&](int r) TW_LAMBDA { factors[r] = with_value_scale(factors[r], problem, at); });
    }
    tiles.store(block, factors, {problem.out, problem.out_type, rows});
  });
}

}  // namespace tw::kokkos
