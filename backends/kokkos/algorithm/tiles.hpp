// What the common algorithm asks of an execution space. The algorithm decides which tiles are
// visited and does all the mathematics between the GEMMs. A Tiles type decides where a team keeps
// its tiles, and how it multiplies them.
//
// Every thread of a team makes every call, in the same order, so a Tiles type may use team
// barriers.
#pragma once

#include <concepts>

#include "core/scores.hpp"
#include "kokkos/algorithm/block.hpp"

namespace tw::kokkos {

template <class Tiles>
concept TilesBase = requires(Tiles tiles, Interval keys) {
  typename Tiles::Element;  // The type of q.
  typename Tiles::Real;     // The accumulator's type.
  typename Tiles::Scores;   // One thread's fragment of a score tile: see core/fragment.hpp.
  { Tiles::kKeyTile } -> std::convertible_to<int>;

  // The keys that a GEMM for these keys gives scores for: at least these, and within their tile.
  { tiles.span_of(keys) } -> std::same_as<Interval>;
  // Whether the caller has cancelled the call, so that the team may stop with its work unfinished.
  { tiles.interrupted() } -> std::same_as<bool>;
};

// Tiles that fetch ahead are told of each walk: all the rows or keys that it may stage, and where
// its first tile starts. They have one block of rows, and they stage whole tiles, each of which
// lies within one cell of a block mask along the walk.
template <class Tiles>
concept FetchesAhead =
    requires(Tiles tiles, Block all, int first) { tiles.begin_walk(all, first); };

// Tiles that rescale in a call of their own, so that its branch is shared with the softmax's.
template <class Tiles>
concept RescalesApart = requires(Tiles tiles, int block, Interval keys, typename Tiles::Scores p,
                                 PerRow<typename Tiles::Scores> factors) {
  tiles.rescale(block, factors);
  tiles.pv_gemm(block, keys, p);
};

// Whether a tile that needs no mask may still need more than the plain mathematics. On a GPU each
// test for an option is a taken branch. So a main loop has one test for them all, and the vote
// makes the compiler keep its answer.
template <class Tiles>
TW_INLINE bool modifies_scores(const TypedProblem<typename Tiles::Real>& problem,
                               bool others = false) {
  return Tiles::Scores::any(others || problem.scales.modifiers != 0 ||
                            problem.cells.has_patterns());
}

// For forward.hpp and decode.hpp. A query tile is a few blocks of rows, each with its own softmax
// state and output accumulator. The blocks visit a staged key tile one after another.
template <class Tiles>
concept ForwardTiles =
    TilesBase<Tiles> &&
    requires(Tiles tiles, Block rows, int block, Interval keys, typename Tiles::Scores p,
             PerRow<typename Tiles::Scores> rescale, Destination destination) {
      { Tiles::kMostBlocks } -> std::convertible_to<int>;

      // Begins a query tile, with its output accumulators zeroed.
      tiles.start(rows);
      { tiles.blocks() } -> std::same_as<int>;
      // The query tokens of a block, and the coordinates of this thread's first score at a key.
      { tiles.rows_of(block) } -> std::same_as<Interval>;
      { tiles.coord(block, keys.begin) } -> std::same_as<TileCoord>;

      // Makes some of a cache's keys and values, all from one key tile, the operands of the GEMMs.
      tiles.stage(rows, keys);
      // S = Q K, for span_of(keys).
      { tiles.qk_gemm(block, keys) } -> std::same_as<typename Tiles::Scores>;
      // O = rescale * O + P V. It may overwrite P.
      requires RescalesApart<Tiles> || requires { tiles.pv_gemm(block, keys, p, rescale); };

      // The output accumulator as a fragment. See also SecondLevel.
      tiles.output(block);
      { Tiles::kTilesPerPromotion } -> std::convertible_to<int>;

      // True in one of the threads that share a row.
      { tiles.writes_lse() } -> std::same_as<bool>;
      tiles.store(block, destination);
    };

struct ScorePlace {
  int row;
  int key;
};

template <class Scores>
struct ScorePair {
  Scores scores;     // S = Q K
  Scores gradients;  // dP = dO V
};

// For backward.hpp. Every stage that recomputes P and dS needs this much.
template <class Tiles>
concept GradientTiles = TilesBase<Tiles> && requires(Tiles tiles, Block block, Interval keys) {
  { Tiles::kQueryTile } -> std::convertible_to<int>;
  // Where this thread's first score lies in a tile.
  { tiles.first_score() } -> std::same_as<ScorePlace>;
  // These make K and V, and a query tile's Q and dO, the operands of the GEMMs.
  tiles.stage_keys(block);
  tiles.stage_rows(block);
  {
    tiles.score_gemms(keys)
  } -> std::same_as<ScorePair<typename Tiles::Scores>>;  // Of span_of(keys).
};

// Tiles whose warps own keys, of which a team has one tile. A fragment then has too many rows to
// keep their RowTerms in registers, so the shifts and deltas are staged with Q and dO.
template <class Tiles>
concept StreamsTerms = requires(Tiles tiles, View terms, int r) {
  tiles.stream_terms(terms);
  tiles.streamed_terms(r).shift;
  tiles.streamed_terms(r).delta;
};

// dV += P dO and dK += dS Q. With kReducesDq, each block of keys also takes dQ += dS K, and adds
// its contribution to those of the others.
template <class Tiles>
concept DkDvTiles = GradientTiles<Tiles> && requires(Tiles tiles, Block block, Interval keys,
                                                     typename Tiles::Scores scores) {
  // How many keys a team owns: a multiple of kKeyTile.
  { tiles.block_keys() } -> std::same_as<int>;
  tiles.clear_dkdv();
  tiles.dkdv_gemms(keys, scores, scores);
  tiles.store_dkdv(block);
  requires !Tiles::kReducesDq || requires {
    tiles.preprocess_dq(block, keys);
    tiles.reduce_dq(keys, keys.end);
  };
};

// Otherwise a team computes a whole tile of dQ, in a stage of its own.
template <class Tiles>
concept DqTiles =
    GradientTiles<Tiles> && requires(Tiles tiles, Interval keys, typename Tiles::Scores scores) {
      tiles.clear_dq();
      tiles.dq_gemm(keys, scores);
      tiles.store_dq();
    };

// For the stages that sum across a team: the preprocess, d_bias and d_sinks. A team is kGroups
// groups of kLanes threads; on a CPU, one of one.
template <class Tiles>
concept SummingTiles =
    GradientTiles<Tiles> && requires(Tiles tiles, Interval keys, typename Tiles::Scores scores,
                                     typename Tiles::Real (*term)(int)) {
      { Tiles::kGroups* Tiles::kLanes } -> std::convertible_to<int>;
      { tiles.group() } -> std::same_as<int>;
      { tiles.lane() } -> std::same_as<int>;
      tiles.barrier();
      // The sum of term(i) for i below a count, in every thread of a group.
      { tiles.sum_in_group(1, term) } -> std::same_as<typename Tiles::Real>;

      // A tile of d_bias. Publishing puts it in team_tile, which the whole team can reach.
      tiles.clear_d_bias();
      tiles.add_to_d_bias(keys, scores);
      tiles.publish_d_bias();
      { tiles.team_tile(0, 0) } -> std::same_as<typename Tiles::Real&>;
    };

}  // namespace tw::kokkos
