// FlashAttention's forward pass as the common tiled algorithm: what one team does with one query
// tile, on any execution space.
//
// The team stages a tile of K and V in its scratch. Each block of query rows then computes its
// scores, takes an online softmax step, and adds P V to its output accumulator. How tiles are laid
// out and multiplied is the one thing left to the Tiles type: see tiles.hpp.
#pragma once

#include "core/forward.hpp"
#include "core/scheduler.hpp"
#include "kokkos/algorithm/tiles.hpp"
#include "kokkos/algorithm/two_level_accumulator.hpp"

namespace tw::kokkos {

// Takes `queries` through their keys, then calls epilogue(block, state) for each block of rows.
// With a `list`, the keys are its slots.
template <ForwardTiles Tiles, class Epilogue>
TW_INLINE void main_loop(Tiles& tiles, const TypedProblem<typename Tiles::Real>& problem,
                         const Sequence& sequence, const Block& queries, Epilogue epilogue,
                         const KeyList& list = {}) {
  using Element = typename Tiles::Element;
  using Scores = typename Tiles::Scores;
  using State = RowState<Element, Scores, true>;
  constexpr int kKeyTile = Tiles::kKeyTile;
  constexpr int kTilesPerPoll = 16;

  tiles.start(queries);
  const auto cells_seen_by = [&](Interval rows) TW_LAMBDA {
    return problem.cells.seen_by(kCellRows, problem.cells.mask_of(queries.batch, queries.head),
                                 rows);
  };
  const Interval tokens = queries.tokens_of(queries.owned);
  const SeenCells cells = cells_seen_by(tokens);
  const Interval keys = cells.trim(sequence.keys_seen_by_any(tokens));
  const Block cache = Block::of_cache(problem, sequence, queries.batch,
                                      problem.kv_head_of(queries.head), keys, list);
  [[maybe_unused]] const float fp8_scale = scale_of(problem.q_scale, cache.batch, cache.head) *
                                           scale_of(problem.k_scale, cache.batch, cache.head);
  State states[Tiles::kMostBlocks];
  [[maybe_unused]] TwoLevelAccumulator<Scores> levels[Tiles::kMostBlocks];

  [[maybe_unused]] int periods[Tiles::kMostBlocks] = {};  // Of each block's last tile, from 1.
  int visited = 0;

  // Key tiles start at multiples of their size, so a row's bits do not depend on its query tile.
  for (auto walk = TileWalk<kKeyTile>::over(keys, kKeyTile); !walk.done(); walk.advance(cells)) {
    if (++visited % kTilesPerPoll == 0 && tiles.interrupted()) return;
    const Interval staged = cells.trim(keys.within(walk.span()));
    tiles.stage(cache, staged);
    for (int block = 0; block < tiles.blocks(); ++block) {
      const Interval rows = tiles.rows_of(block);
      const Interval seen =
          cells_seen_by(rows).trim(staged.within(sequence.keys_seen_by_any(rows)));
      if (seen.empty()) continue;
      if constexpr (kHasSecondLevel<Element>) {
        const int period = 1 + walk.first() / (kKeyTile * Tiles::kTilesPerPromotion);
        if (periods[block] != 0 && periods[block] != period)
          levels[block].promote(tiles.output(block), tiles.second_level(block));
        periods[block] = period;
      }

      Scores scores = tiles.qk_gemm(block, seen);
      if constexpr (kTakesFloat8Cache<Element>) {
        if (TW_RARELY(fp8_scale != 1))
          for_each_element(scores, [&](float& score, int, int) TW_LAMBDA { score *= fp8_scale; });
      }
      const Tile tile = Tile::of(tiles.span_of(seen), sequence.keys_seen_by_all(rows));
      typename State::Update update;
      const TileCoord at = tiles.coord(block, tile.span.begin);
      State::to_logits(scores, problem, problem.scales, sequence, tile, at);
      mask_by_cells(scores, problem.cells, at);
      if (list) list.mask(scores, at.key, seen);
      states[block].update_max(scores, problem.scales, update);
      states[block].exponentiate(scores, problem, problem.scales, at, update);
      if (!update.rescales) for_each_row<Scores>([&](int r) TW_LAMBDA { update.rescale[r] = 1; });
      tiles.pv_gemm(block, seen, scores, update.rescale);
      if constexpr (kHasSecondLevel<Element>) levels[block].rescale(update.rescale);
    }
  }

  for (int block = 0; block < tiles.blocks(); ++block) {
    if constexpr (kHasSecondLevel<Element>)
      levels[block].restore(tiles.output(block), tiles.second_level(block));
    epilogue(block, states[block]);
  }
}

template <class Scales>
TW_INLINE void apply_value_scale(Scales& scales, const Problem& problem, int batch, int head) {
  if (TW_RARELY(problem.v_scale))
    scales.multiply(scale_of(problem.v_scale, batch, problem.kv_head_of(head)));
}

// The epilogue of a block that has seen all its keys: writes out and lse.
template <ForwardTiles Tiles, class State>
TW_INLINE void write_output(Tiles& tiles, int block, const State& state,
                            const TypedProblem<typename Tiles::Real>& problem,
                            const Sequence& sequence, const Block& rows) {
  const TileCoord at = tiles.coord(block, 0);
  auto scales = state.finish(problem, sequence, at, tiles.writes_lse());
  apply_value_scale(scales, problem, at.batch, at.head);
  auto&& output = tiles.output(block);
  normalise(output, scales);
  tiles.store(block, {problem.out, problem.out_type, rows});
}

// One team's work: the scheduler's tile at `index`, which has `tile_rows` rows.
template <ForwardTiles Tiles, class Index>
TW_INLINE void attend(Tiles& tiles, const TypedProblem<typename Tiles::Real>& problem,
                      const QueryScheduler<Index>& scheduler, Index index, int tile_rows) {
  const QueryBlock tile = scheduler[index];
  if (scheduler.is_idle(problem, tile)) return;
  const Sequence sequence = scheduler.sequence(problem, tile.batch);
  const Block rows =
      Block::of_rows(sequence, tile.batch, tile.head, Interval{0, tile_rows} + tile.first_row);
  main_loop(tiles, problem, sequence, rows, [&](int block, const auto& state) TW_LAMBDA {
    write_output(tiles, block, state, problem, sequence, rows);
  });
}

}  // namespace tw::kokkos
