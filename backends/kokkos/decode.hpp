// The common algorithm for sequences with few queries, as two stages of independent jobs:
//
//   sweep_piece   the sweep of forward.hpp, for a tile of folded rows and one piece of the keys
//   gather        joins the pieces of a row, if its sequence had several
//
// Both must follow the tiles of the longer sequences, which write a short sequence's padding by
// taking all its rows to be empty.
#pragma once

#include "core/backend.hpp"
#include "core/decode.hpp"
#include "kokkos/forward.hpp"

namespace tw::kokkos {

// Each sequence's own length decides its way, so that its batch mates cannot change its bits.
inline bool has_tiled_sequences(const Problem& problem) {
  return problem.queries > kMostDecodedQueries;
}

inline bool has_decoded_sequences(const Problem& problem) {
  return !has_tiled_sequences(problem) || problem.q_lengths || problem.packed_queries.starts;
}

inline Problem without_decoded_sequences(Problem problem) {
  problem.left_to_decoding = kMostDecodedQueries;
  return problem;
}

template <class PlanTiled, class PlanDecoded>
Plan plan_both_ways(const Problem& problem, PlanTiled plan_tiled, PlanDecoded plan_decoded) {
  const Plan decoded = has_decoded_sequences(problem) ? plan_decoded(problem) : Plan{};
  if (!has_tiled_sequences(problem)) return decoded;
  const Plan tiled = plan_tiled(problem);
  return {.name = tiled.name,
          .blocks = larger(tiled.blocks, decoded.blocks),
          .workspace_bytes = decoded.workspace_bytes};
}

template <class Element>
class Decoding {
 public:
  using Real = RealOf<Element>;

  // A tile has at most `most_rows`. The keys are cut to suit `workers`.
  Decoding(const Problem& problem, int most_rows, int key_tile, int workers, void* workspace)
      : problem_(problem),
        tokens_(clamped(problem.queries, 1, kMostDecodedQueries)),
        tile_rows_(clamped(tokens_ * problem.group_size(), 1, most_rows)),
        row_tiles_(ceil_div(tokens_ * problem.group_size(), tile_rows_)),
        pieces_(problem, uncut_jobs(), workers, key_tile),
        partials_(problem, tokens_, pieces_, workspace) {}

  [[nodiscard]] TW_INLINE const TypedProblem<Real>& problem() const { return problem_; }
  [[nodiscard]] int tile_rows() const { return tile_rows_; }
  [[nodiscard]] std::size_t workspace_bytes() const { return partials_.bytes(); }
  [[nodiscard]] std::int64_t sweeps() const { return uncut_jobs() * pieces_.most(); }
  [[nodiscard]] std::int64_t gathers() const {
    return pieces_.most() == 1 ? 0 : std::int64_t{problem_.batch} * problem_.heads;
  }

  // Neighbouring jobs read the same keys' other heads, which are often their neighbours in memory.
  template <class Tiles, class Index>
  TW_INLINE void sweep_piece(Tiles& tiles, Index job) const {
    const int row_tile = peel(job, row_tiles_);
    const int kv_head = peel(job, problem_.kv_heads);
    const int piece = peel(job, pieces_.most());
    const auto batch = static_cast<int>(job);

    Sequence sequence = Sequence::of(problem_, batch);
    const int pieces = pieces_.count(sequence.keys);
    const int group = problem_.group_size();
    const Block rows = Block::of_rows(sequence, batch, kv_head * group, {0, tokens_})
                           .folded(group, Interval{0, tile_rows_} + row_tile * tile_rows_);
    if (sequence.queries > tokens_ || piece >= pieces || rows.owned.empty()) return;

    sequence.keys = pieces_.piece(sequence.keys, piece);
    sweep(tiles, problem_, sequence, rows, [&](int block, const auto& state) TW_LAMBDA {
      static_assert(Tiles::Scores::kRows == 1, "a fragment's rows must be of one head");
      const Corner at = tiles.corner(block, 0);
      Destination to{problem_.out, problem_.out_type, rows};
      typename Tiles::Real factor = 1;
      if (pieces == 1) {
        factor = state.finish(problem_, sequence, at, tiles.writes_lse())[0];
        factor = with_value_scale(factor, problem_, at);
      } else {
        const Share<Real> share = state.share(0);
        if (tiles.writes_lse() && at.row < tokens_)
          partials_.share(batch, {at.row, at.head}, piece) = share;
        to = partial_outputs(rows, piece);
      }
      tiles.store(block, {factor}, to);
    });
  }

  // For the rows of one head. Each of `threads` takes runs of kRun columns.
  template <class Math, int kRun, class Index>
  TW_INLINE void gather(Index job, int thread, int threads) const {
    const int head = peel(job, problem_.heads);
    const auto batch = static_cast<int>(job);
    const Sequence sequence = Sequence::of(problem_, batch);
    if (sequence.queries > tokens_ || pieces_.count(sequence.keys) == 1) return;
    const int runs = ceil_div(problem_.value_size, kRun);
    const int tokens = smaller(tokens_, sequence.query_rows.size());
    for (int run = thread; run < tokens * runs; run += threads)
      gather_run<Math, kRun>(sequence, batch, {run / runs, head}, run % runs * kRun);
  }

 private:
  [[nodiscard]] std::int64_t uncut_jobs() const {
    return std::int64_t{problem_.batch} * problem_.kv_heads * row_tiles_;
  }

  // Takes the fastest axis off an index.
  template <class Index>
  TW_INLINE static int peel(Index& index, int extent) {
    const auto position = static_cast<int>(index % static_cast<Index>(extent));
    index /= static_cast<Index>(extent);
    return position;
  }

  // One piece's part of the workspace, as a tensor.
  [[nodiscard]] TW_INLINE Destination partial_outputs(Block rows, int piece) const {
    Real* first = partials_.output(rows.batch, {0, 0}, piece);
    const auto stride_to = [&](FoldedRow row) TW_LAMBDA {
      return partials_.output(rows.batch, row, piece) - first;
    };
    rows.origin = 0;
    return {{first, 0, stride_to({0, 1}), stride_to({1, 0}), 1}, kDTypeOf<Real>, rows};
  }

  template <class Math, int kRun>
  TW_INLINE void gather_run(const Sequence& sequence, int batch, FoldedRow row, int first) const {
    const int count = smaller(kRun, problem_.value_size - first);
    const auto for_each_column = [&](auto visit) TW_LAMBDA {
      TW_UNROLL
      for (int c = 0; c < kRun; ++c) {
        if (c < count) visit(c);
      }
    };
    Real sums[kRun] = {};
    const Share<Real> whole = gather_shares<Math>(
        pieces_.count(sequence.keys), problem_.scales.softmax,
        [&](int piece) TW_LAMBDA { return partials_.share(batch, row, piece); },
        [&](int piece, Real weight) TW_LAMBDA {
          const Real* part = partials_.output(batch, row, piece) + first;
          for_each_column([&](int c) TW_LAMBDA { sums[c] += weight * part[c]; });
        });
    const Real factor =
        with_value_scale(finish_gathered<Math>(whole, problem_, sequence, batch, row, first == 0),
                         problem_, {batch, row.head, row.token, 0});
    with_type<Element>(problem_.out_type, [&](auto zero) TW_LAMBDA {
      using T = decltype(zero);
      const View& out = problem_.out;
      T* target = out.at<T>(batch, row.head, sequence.query_rows.begin + row.token);
      for_each_column([&](int c) TW_LAMBDA {
        target[(first + c) * out.column_stride] = narrow<T>(factor == 0 ? 0 : sums[c] * factor);
      });
    });
  }

  TypedProblem<Real> problem_;
  int tokens_;  // The most that a decoded sequence has.
  int tile_rows_;
  int row_tiles_;
  Pieces pieces_;
  Partials<Real> partials_;
};

}  // namespace tw::kokkos
