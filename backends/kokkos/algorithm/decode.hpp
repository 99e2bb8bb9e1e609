// Flash-Decoding as the common tiled algorithm, in two stages of independent jobs:
//
//   attend_split   the main loop of forward.hpp, for a tile of GQA-packed rows and one KV split
//   combine        joins the splits of a row, if its sequence has several
#pragma once

#include "core/split_kv.hpp"
#include "kokkos/algorithm/forward.hpp"

namespace tw::kokkos {

// A combine job takes the rows of one head.
inline std::int64_t count_combine_jobs(const Problem& problem, const DecodeTiling& tiling) {
  return tiling.splits.most() == 1 ? 0 : std::int64_t{problem.batch} * problem.heads;
}

template <class Element>
class Decoding {
 public:
  using Real = RealOf<Element>;

  Decoding(const Problem& problem, const DecodeTiling& tiling, void* workspace)
      : problem_(problem), tiling_(tiling), partials_(problem, tiling, workspace) {}

  [[nodiscard]] TW_INLINE const TypedProblem<Real>& problem() const { return problem_; }

  // Neighbouring jobs read the same keys' other heads, which are often their neighbours in memory.
  template <ForwardTiles Tiles, class Index>
  TW_INLINE void attend_split(Tiles& tiles, Index job) const {
    static_assert(Tiles::Scores::kRows == 1, "a fragment's rows must be of one head");
    const int row_tile = peel(job, tiling_.row_tiles);
    const int kv_head = peel(job, problem_.kv_heads);
    const int split = peel(job, tiling_.splits.most());
    const auto batch = static_cast<int>(job);

    Sequence sequence = walked_sequence(problem_, batch);
    const int splits = tiling_.splits.count(sequence.keys);
    const int group = problem_.group_size();
    const Block rows = Block::of_rows(sequence, batch, kv_head * group, {0, tiling_.tokens})
                           .gqa_packed(group, rows_of(row_tile));
    if (sequence.queries > tiling_.tokens || split >= splits || rows.owned.empty()) return;

    sequence.keys = tiling_.splits.keys_of(sequence.keys, split);
    const auto epilogue = [&](int block, const auto& state) TW_LAMBDA {
      if (splits == 1) return write_output(tiles, block, state, problem_, sequence, rows);
      const TileCoord at = tiles.coord(block, 0);
      const PartialState<Real> partial = state.partial_state(0);
      if (tiles.writes_lse() && at.row < tiling_.tokens)
        partials_.of(batch, {at.row, at.head}).state(split) = partial;
      tiles.store(block, partial_outputs(rows, split));
    };
    const KeyList list(problem_, batch, kv_head, rows.owned.begin / group);
    main_loop(tiles, problem_, sequence, rows, epilogue, list);
  }

  // Each of `threads` takes runs of kRun columns.
  template <class Math, int kRun, class Index>
  TW_INLINE void combine(Index job, int thread, int threads) const {
    const int head = peel(job, problem_.heads);
    const auto batch = static_cast<int>(job);
    const Sequence sequence = walked_sequence(problem_, batch);
    if (sequence.queries > tiling_.tokens || tiling_.splits.count(sequence.keys) == 1) return;
    const int runs = ceil_div(problem_.value_size, kRun);
    const int tokens = smaller(tiling_.tokens, sequence.query_rows.size());
    for (int run = thread; run < tokens * runs; run += threads)
      combine_run<Math, kRun>(sequence, batch, {run / runs, head}, run % runs * kRun);
  }

 private:
  // Under top-k a tile ends where its token's heads do.
  [[nodiscard]] TW_INLINE Interval rows_of(int row_tile) const {
    const Interval rows = Interval{0, tiling_.tile_rows} + row_tile * tiling_.tile_rows;
    if (!problem_.top_k) return rows;
    const int padded = problem_.rows_per_token(tiling_.tile_rows);
    const int token = rows.begin / padded;
    return (rows - token * padded).within({0, problem_.group_size()}) +
           token * problem_.group_size();
  }

  // Takes the fastest axis off an index.
  template <class Index>
  TW_INLINE static int peel(Index& index, int extent) {
    const auto position = static_cast<int>(index % static_cast<Index>(extent));
    index /= static_cast<Index>(extent);
    return position;
  }

  // One split's part of the workspace, as a tensor.
  [[nodiscard]] TW_INLINE Destination partial_outputs(Block rows, int split) const {
    Real* first = partials_.of(rows.batch, {0, 0}).output(split);
    const auto stride_to = [&](GqaRow row) TW_LAMBDA {
      return partials_.of(rows.batch, row).output(split) - first;
    };
    rows.origin = 0;
    return {{first, 0, stride_to({0, 1}), stride_to({1, 0}), 1}, kDTypeOf<Real>, rows};
  }

  template <class Math, int kRun>
  TW_INLINE void combine_run(const Sequence& sequence, int batch, GqaRow row, int first) const {
    const int count = smaller(kRun, problem_.value_size - first);
    const auto for_each_column = [&](auto visit) TW_LAMBDA {
      TW_UNROLL
      for (int c = 0; c < kRun; ++c) {
        if (c < count) visit(c);
      }
    };
    Real output[kRun] = {};
    const PartialState<Real> combined = combine_states<Math>(
        tiling_.splits.count(sequence.keys), problem_.scales.softmax,
        [&](int split) TW_LAMBDA { return partials_.of(batch, row).state(split); },
        [&](int split, Real weight) TW_LAMBDA {
          const Real* part = partials_.of(batch, row).output(split) + first;
          for_each_column([&](int c) TW_LAMBDA { output[c] += weight * part[c]; });
        });
    auto scales = finish_combined<Math>(combined, problem_, sequence, batch, row, first == 0);
    apply_value_scale(scales, problem_, batch, row.head);
    with_type<Element>(problem_.out_type, [&](auto zero) TW_LAMBDA {
      using T = decltype(zero);
      const View& out = problem_.out;
      T* target = out.at<T>(batch, row.head, sequence.query_rows.begin + row.token);
      for_each_column([&](int c) TW_LAMBDA {
        target[(first + c) * out.column_stride] =
            narrow<T>(scales.empty[0] ? 0 : output[c] * scales.factor[0]);
      });
    });
  }

  TypedProblem<Real> problem_;
  DecodeTiling tiling_;
  SplitKvWorkspace<Real> partials_;
};

}  // namespace tw::kokkos
