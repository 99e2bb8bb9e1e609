// FlashAttention's forward pass as the common tiled algorithm: what one team does with one query
// tile, on any execution space.
//
// The team stages a tile of K and V in its scratch. Each block of query rows then computes its
// scores, takes an online softmax step, and adds P V to its output accumulator. How tiles are laid
// out and multiplied is the one thing left to the Tiles type: see tiles.hpp.
#pragma once

#include "core/forward.hpp"
#include "core/scheduler.hpp"
#include "kokkos/algorithm/block_mask.hpp"
#include "kokkos/algorithm/opaque.hpp"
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
  const auto masked_for = [&](Interval rows) TW_LAMBDA {
    return MaskedKeys(problem.cells, queries.batch, queries.head, rows);
  };
  const Interval tokens = queries.tokens_of(queries.owned);
  const MaskedKeys masked = masked_for(tokens);
  const Interval keys = masked.trim(sequence.keys_seen_by_any(tokens));
  const Block cache = Block::of_cache(problem, sequence, queries.batch,
                                      problem.kv_head_of(queries.head), keys, list);
  const float fp8_scale = kTakesFloat8Cache<Element>
                              ? scale_of(problem.q_scale, cache.batch, cache.head) *
                                    scale_of(problem.k_scale, cache.batch, cache.head)
                              : 1;
  const bool is_modified = modifies_scores<Tiles>(problem, list || fp8_scale != 1);
  State states[Tiles::kMostBlocks];
  [[maybe_unused]] TwoLevelAccumulator<Scores> levels[Tiles::kMostBlocks];
  [[maybe_unused]] SecondLevel<Tiles> high;

  [[maybe_unused]] int periods[Tiles::kMostBlocks] = {};  // Of each block's last tile, from 1.
  int visited = 0;

  // Key tiles start at multiples of their size, so a row's bits do not depend on its query tile.
  auto walk = TileWalk<kKeyTile>::over(keys, kKeyTile);
  if constexpr (FetchesAhead<Tiles>) tiles.begin_walk(cache, walk.first());
  for (; !walk.done(); masked.advance(walk)) {
    if (++visited % kTilesPerPoll == 0 && tiles.interrupted()) return;
    const Interval staged =
        FetchesAhead<Tiles> ? walk.span() : masked.trim(keys.within(walk.span()));
    tiles.stage(cache, staged);
    for (int block = 0; block < tiles.blocks(); ++block) {
      const Interval rows = tiles.rows_of(block);
      Interval seen = keys.within(staged);
      if constexpr (!FetchesAhead<Tiles>) {
        seen = masked_for(rows).trim(staged.within(sequence.keys_seen_by_any(rows)));
        if (seen.empty()) continue;
      }
      if constexpr (kHasSecondLevel<Element>) {
        const int period = 1 + walk.first() / (kKeyTile * Tiles::kTilesPerPromotion);
        if (TW_RARELY(periods[block] != 0 && periods[block] != period))
          levels[block].promote(tiles.output(block), high.of(tiles, block, queries.batch));
        periods[block] = period;
      }

      Scores scores = tiles.qk_gemm(block, seen);
      const Tile tile = Tile::of(tiles.span_of(FetchesAhead<Tiles> ? staged : seen),
                                 sequence.keys_seen_by_all(rows));
      const TileCoord at = tiles.coord(block, tile.span.begin);
      if (TW_RARELY(is_modified | tile.masks_begin | tile.masks_end)) {
        const TileCoord here = opaque(at);
        if (fp8_scale != 1)
          for_each_element(scores, [&](auto& score, int, int) TW_LAMBDA { score *= fp8_scale; });
        State::to_logits(scores, problem, problem.scales, sequence, tile, here);
        mask_by_cells(scores, problem.cells, here);
        if (list) list.mask(scores, here.key, seen);
      }
      typename State::Update update;
      states[block].update_max(scores, problem.scales, update);
      if constexpr (RescalesApart<Tiles>) {
        if (update.rescales) tiles.rescale(block, update.rescale);
      }
      states[block].exponentiate(scores, problem, problem.scales, opaque(at), update);
      if (!update.rescales) for_each_row<Scores>([&](int r) TW_LAMBDA { update.rescale[r] = 1; });
      if constexpr (RescalesApart<Tiles>) {
        tiles.pv_gemm(block, seen, scores);
      } else {
        tiles.pv_gemm(block, seen, scores, update.rescale);
      }
      if constexpr (kHasSecondLevel<Element>) levels[block].rescale(update.rescale);
    }
  }

  for (int block = 0; block < tiles.blocks(); ++block) {
    if constexpr (kHasSecondLevel<Element>)
      levels[block].restore(tiles.output(block), high.of(tiles, block, queries.batch));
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
  const Sequence sequence = pinned(scheduler.sequence(problem, tile.batch));
  const Block rows =
      Block::of_rows(sequence, tile.batch, tile.head, Interval{0, tile_rows} + tile.first_row);
  main_loop(tiles, problem, sequence, rows, [&](int block, const auto& state) TW_LAMBDA {
    write_output(tiles, block, state, problem, sequence, rows);
  });
}

}  // namespace tw::kokkos
