// FlashAttention's backward pass as the common tiled algorithm: what one team does, on any
// execution space. The pass is a few stages, each a launch of independent teams:
//
//   preprocess       a query tile       leaves its RowTerms in the workspace
//   compute_dkdv     a block of keys    from every row of every head that sees them
//   (sum)            some columns       of split-Q's partial dK and dV, on a GPU
//   compute_dq       a query tile       from every key that it sees
//   compute_d_bias   a tile of d_bias   from every score that it was added to
//   compute_d_sink   a head
//
// The three in the middle each recompute P and dS. Tiles with kReducesDq add to dQ during
// compute_dkdv, which saves compute_dq and two GEMMs of seven. Either way every sum is taken in a
// fixed order. How tiles are laid out and multiplied is left to the Tiles type: see tiles.hpp.
#pragma once

#include <cstddef>

#include "core/backward.hpp"
#include "core/cell_walks.hpp"
#include "core/scheduler.hpp"
#include "kokkos/algorithm/block_mask.hpp"
#include "kokkos/algorithm/fragment_terms.hpp"
#include "kokkos/algorithm/tiles.hpp"

namespace tw::kokkos {

enum class BackwardStage : std::uint8_t { kPreprocess, kDkDv, kSum, kDq, kBias, kSinks };

// As a plan shows it. Null for the main loop, which goes by its kernel's name.
constexpr const char* name_of(BackwardStage stage) {
  constexpr const char* kNames[] = {"backward_preprocess", nullptr,  "split_q_sum",
                                    "backward_dq",         "d_bias", "d_sinks"};
  return kNames[static_cast<int>(stage)];
}

// The workspace's arrays have `width` entries for each row of each head of q.
inline std::size_t entries_for_rows(const Problem& problem, int width = 1) {
  const std::size_t batch = problem.packed_queries.starts ? 1 : problem.batch;
  return batch * problem.heads * problem.packed_queries.rows * width;
}

inline View array_for_rows(const Problem& problem, void* memory, int width = 1) {
  const std::int64_t head_stride = std::int64_t{problem.packed_queries.rows} * width;
  return {memory, problem.packed_queries.starts ? 0 : problem.heads * head_stride, head_stride,
          width, 1};
}

// How d_bias is divided into tiles. An axis that it sums over is a single tile.
class BiasTiling {
 public:
  BiasTiling(const Problem& problem, int tile_rows, int tile_keys)
      : shape_(problem.d.bias_shape),
        tile_rows_(tile_rows),
        tile_keys_(tile_keys),
        down_(ceil_div(shape_.queries, tile_rows)),
        across_(ceil_div(shape_.keys, tile_keys)),
        size_(problem.d.bias ? std::int64_t{shape_.batch} * shape_.heads * down_ * across_ : 0) {}

  [[nodiscard]] std::int64_t size() const { return size_; }

  template <class Index>
  TW_INLINE TileCoord operator[](Index index) const {
    const Index head = index / across_ / down_;
    return {static_cast<int>(head / shape_.heads), static_cast<int>(head % shape_.heads),
            static_cast<int>(index / across_ % down_) * tile_rows_,
            static_cast<int>(index % across_) * tile_keys_};
  }

 private:
  ScoreShape shape_;
  int tile_rows_, tile_keys_;
  int down_, across_;
  std::int64_t size_;
};

// How many jobs a stage has.
inline std::int64_t count_jobs(BackwardStage stage, const Problem& problem, int tile_rows,
                               int tile_keys) {
  switch (stage) {
    case BackwardStage::kDkDv: return KeyScheduler<int>::count(problem, tile_keys);
    case BackwardStage::kBias: return BiasTiling(problem, tile_rows, tile_keys).size();
    case BackwardStage::kSinks: return problem.d.sinks ? problem.heads : 0;
    default: return QueryScheduler<int>::count(problem, tile_rows);
  }
}

template <GradientTiles Tiles>
class Backward {
 public:
  using Element = typename Tiles::Element;
  using Real = typename Tiles::Real;
  using Scores = typename Tiles::Scores;

  // `terms` is an array_for_rows of RowTerms<Real>.
  TW_INLINE Backward(Tiles& tiles, const TypedProblem<Real>& problem, const View& terms)
      : tiles_(tiles),
        problem_(problem),
        terms_(terms),
        is_modified_(modifies_scores<Tiles>(problem)) {}

  TW_INLINE void preprocess(QueryBlock tile)
    requires SummingTiles<Tiles>
  {
    const Sequence sequence = Sequence::of(problem_, tile.batch);
    const Block rows = rows_from(sequence, tile.batch, tile.head, tile.first_row);
    if (rows.owned.empty()) return;
    for (int first = rows.owned.begin; first < rows.owned.end; first += Tiles::kGroups) {
      // A group with no row left repeats the last, since a warp must exchange together.
      const int row = smaller(first + tiles_.group(), rows.owned.end - 1);
      const Real dot = out_dot(rows, row);
      if (tiles_.lane() != 0 || row != first + tiles_.group()) continue;
      *rows.row<RowTerms<Real>>(terms_, row) = RowTerms<Real>::template of<typename Scores::Math>(
          problem_, sequence, tile.batch, tile.head, row, dot, true);
    }
    if constexpr (Tiles::kReducesDq) tiles_.preprocess_dq(rows, keys_seen_by(sequence, rows));
  }

  TW_INLINE void compute_dkdv(KeyBlock block, QuerySplits splits = {})
    requires DkDvTiles<Tiles>
  {
    const Sequence sequence = pinned(Sequence::of(problem_, block.batch));
    const Interval span = Interval{0, tiles_.block_keys()} + block.first_key;
    Block keys = Block::of_keys(sequence, block.batch, block.kv_head, span);
    if (keys.owned.empty()) return;
    const Interval heads = splits.heads_of(problem_, block.kv_head, block.split);
    const Interval visited =
        sequence.rows_seeing_any(keys.live).within(splits.rows_of(block.split));
    if constexpr (kKeyTile > kCellSide) {  // One of a tile's two cells may be empty for every row.
      const SparseGroupWalk<kQueryTile> walk(problem_.cells, block.batch, span, {heads, visited});
      keys.live = keys.live.within(walk.live_keys(problem_.cells, block.batch, span));
    }
    tiles_.stage_keys(keys);
    if constexpr (StreamsTerms<Tiles>) tiles_.stream_terms(terms_);
    tiles_.clear_dkdv();
    for (int head = heads.begin; head < heads.end; ++head) {
      // Last rows first: under a causal mask, that is where all the blocks of a head can start.
      auto walk = TileWalk<kQueryTile, Order::kDescending>::over(visited, kQueryTile);
      if constexpr (FetchesAhead<Tiles>)
        tiles_.begin_walk(Block::of_rows(sequence, block.batch, head, {0, kMaxLength}),
                          walk.first());
      for (; !walk.done(); walk.advance()) {
        if (tiles_.interrupted()) return;
        const Block rows = rows_from(sequence, block.batch, head, walk.first());
        if (TW_RARELY(problem_.cells) &&
            masked_for(rows).hides_all(visible_part(sequence, rows, keys)))
          continue;
        tiles_.stage_rows(rows);
        if constexpr (Tiles::kReducesDq) tiles_.clear_dq();
        differentiate<GradientTarget::kOperands>(
            sequence, rows, keys, [&](Interval seen, Scores& weights, Scores& gradients) TW_LAMBDA {
              tiles_.dkdv_gemms(seen, weights, gradients);
              if constexpr (Tiles::kReducesDq) tiles_.dq_gemm(seen, gradients);
            });
        if constexpr (Tiles::kReducesDq) {
          const Interval all = keys_seen_by(sequence, rows);
          tiles_.reduce_dq(masked_for(rows).trim_end({all.begin, keys.owned.begin}), all.end);
        }
      }
    }
    Block result = keys;
    result.head = splits.result_head(block.kv_head, block.split);
    tiles_.store_dkdv(result);
  }

  TW_INLINE void compute_dq(QueryBlock tile)
    requires DqTiles<Tiles>
  {
    const Sequence sequence = pinned(Sequence::of(problem_, tile.batch));
    const Block rows = rows_from(sequence, tile.batch, tile.head, tile.first_row);
    if (rows.owned.empty()) return;
    const Block keys =
        Block::of_keys(sequence, tile.batch, problem_.kv_head_of(tile.head), sequence.keys);
    tiles_.stage_keys(keys);
    tiles_.stage_rows(rows);
    tiles_.clear_dq();
    differentiate<GradientTarget::kOperands>(sequence, rows, keys,
                                             [&](Interval seen, Scores&, Scores& gradients)
                                                 TW_LAMBDA { tiles_.dq_gemm(seen, gradients); });
    tiles_.store_dq();
  }

  // `at` is from a BiasTiling.
  TW_INLINE void compute_d_bias(TileCoord at)
    requires SummingTiles<Tiles>
  {
    const ScoreShape& shape = problem_.d.bias_shape;
    const auto sources = [](int extent, int first, int count, int all) TW_LAMBDA {
      return extent == 1 ? Interval{0, all} : Interval{first, smaller(first + count, all)};
    };
    const Interval batches = sources(shape.batch, at.batch, 1, problem_.batch);
    const Interval heads = sources(shape.heads, at.head, 1, problem_.heads);
    const Interval all_rows = sources(shape.queries, at.row, kQueryTile, problem_.queries);
    const Interval all_keys = sources(shape.keys, at.key, kKeyTile, problem_.keys);

    tiles_.clear_d_bias();
    for (int batch = batches.begin; batch < batches.end; ++batch) {
      const Sequence sequence = Sequence::of(problem_, batch);
      for (int head = heads.begin; head < heads.end; ++head) {
        for (int key = all_keys.begin; key < all_keys.end; key += kKeyTile) {
          const Block keys =
              Block::of_keys(sequence, batch, problem_.kv_head_of(head), {key, key + kKeyTile});
          auto walk = TileWalk<kQueryTile>::over(
              all_rows.within(sequence.rows_seeing_any(keys.live)), kQueryTile);
          if (tiles_.interrupted()) return;
          if (!walk.done()) tiles_.stage_keys(keys);
          for (; !walk.done(); walk.advance()) {
            const Block rows = rows_from(sequence, batch, head, walk.first());
            if (masked_for(rows).hides_all(keys.live)) continue;
            tiles_.stage_rows(rows);
            differentiate<GradientTarget::kBias>(
                sequence, rows, keys, [&](Interval seen, Scores&, Scores& gradients) TW_LAMBDA {
                  tiles_.add_to_d_bias(seen, gradients);
                });
          }
        }
      }
    }
    tiles_.publish_d_bias();

    reduce_team_tile(shape.queries == 1 ? kQueryTile : 1, shape.keys == 1 ? kKeyTile : 1,
                     kQueryTile, kKeyTile);
    const View& d_bias = problem_.d.bias;
    const int height = smaller(kQueryTile, shape.queries - at.row);
    const int width = smaller(kKeyTile, shape.keys - at.key);
    with_type<Element>(problem_.bias_type, [&](auto zero) TW_LAMBDA {
      using T = decltype(zero);
      for (int r = tiles_.group(); r < height; r += Tiles::kGroups) {
        T* row = d_bias.at<T>(at.batch, at.head, at.row + r);
        for (int c = tiles_.lane(); c < width; c += Tiles::kLanes)
          row[(at.key + c) * d_bias.column_stride] = narrow<T>(tiles_.team_tile(r, c));
      }
    });
  }

  TW_INLINE void compute_d_sink(int head)
    requires SummingTiles<Tiles>
  {
    double sum = 0;
    for (int batch = tiles_.group(); batch < problem_.batch; batch += Tiles::kGroups) {
      const Interval rows = rows_owned(problem_.packed_queries, batch, problem_.queries);
      for (int row = rows.begin + tiles_.lane(); row < rows.end; row += Tiles::kLanes)
        sum += terms_.at<const RowTerms<Real>>(batch, head, row)->d_sink;
    }
    tiles_.barrier();  // No thread still reads the team tile.
    tiles_.team_tile(tiles_.group(), tiles_.lane()) = static_cast<Real>(sum);
    tiles_.barrier();  // Every thread has stored its sum.
    reduce_team_tile(Tiles::kGroups, Tiles::kLanes, Tiles::kGroups, Tiles::kLanes);
    if (tiles_.group() == 0 && tiles_.lane() == 0)
      *problem_.d.sinks.template at<float>(0, head) = static_cast<float>(tiles_.team_tile(0, 0));
  }

 private:
  static constexpr int kQueryTile = Tiles::kQueryTile;
  static constexpr int kKeyTile = Tiles::kKeyTile;

  TW_INLINE static Block rows_from(const Sequence& sequence, int batch, int head, int first) {
    return Block::of_rows(sequence, batch, head, {first, first + kQueryTile});
  }

  [[nodiscard]] TW_INLINE MaskedKeys masked_for(const Block& rows) const {
    return {problem_.cells, rows.batch, rows.head, rows.owned};
  }

  // From the first key that any of the rows may see, to the last.
  [[nodiscard]] TW_INLINE Interval keys_seen_by(const Sequence& sequence, const Block& rows) const {
    return masked_for(rows).trim(sequence.keys_seen_by_any(rows.owned));
  }

  TW_INLINE static Interval visible_part(const Sequence& sequence, const Block& rows,
                                         const Block& keys) {
    return keys.live.within(sequence.keys_seen_by_any(rows.owned));
  }

  // Calls use(seen, P, dS) for each tile of the staged keys that the staged rows see.
  template <GradientTarget kTarget, class Use>
  TW_INLINE void differentiate(const Sequence& sequence, const Block& rows, const Block& keys,
                               Use use) {
    const FragmentTerms<Tiles> terms(tiles_, terms_, rows,
                                     rows.owned.begin + tiles_.first_score().row);
    if constexpr (StreamsTerms<Tiles>) {
      differentiate_tile<kTarget>(sequence, rows, keys.owned, terms, use);
    } else {
      const MaskedKeys masked = masked_for(rows);
      const Interval visible = masked.trim(visible_part(sequence, rows, keys));
      auto walk = TileWalk<kKeyTile>::over(visible, kKeyTile);
      if constexpr (FetchesAhead<Tiles>) tiles_.begin_walk(keys, walk.first());
      for (; !walk.done(); masked.advance(walk)) {
        const Interval seen = FetchesAhead<Tiles> ? walk.span() : visible.within(walk.span());
        differentiate_tile<kTarget>(sequence, rows, seen, terms, use);
      }
    }
  }

  template <GradientTarget kTarget, class Use>
  TW_INLINE void differentiate_tile(const Sequence& sequence, const Block& rows, Interval seen,
                                    const FragmentTerms<Tiles>& terms, Use use) {
    const Interval span = tiles_.span_of(seen);
    const ScorePlace first = tiles_.first_score();
    const TileCoord at{rows.batch, rows.head, rows.owned.begin + first.row, span.begin + first.key};
    ScorePair<Scores> pair = tiles_.score_gemms(seen);
    Scores& weights = pair.scores;
    Scores& gradients = pair.gradients;
    const bool needs_mask =
        !sequence.rows_seeing_all(span).contains(Interval{0, kQueryTile} + rows.owned.begin);
    const auto nothing = []() TW_LAMBDA {};
    // Beside matrix cores the general form would set the pace, so plain tiles have their own.
    if (!FetchesAhead<Tiles> || TW_RARELY(is_modified_ | needs_mask)) {
      const TileCoord here = opaque(at);
      const auto mask = [&]() TW_LAMBDA {
        if (needs_mask) mask_by_column(weights, sequence, here);
        mask_by_cells(weights, problem_.cells, here);
      };
      differentiate_scores<Element, kGeneral, kTarget>(weights, gradients, terms, problem_,
                                                       sequence.q_offset, here, mask, nothing);
    } else if constexpr (FetchesAhead<Tiles>) {
      differentiate_scores<Element, kPlain, kTarget>(weights, gradients,
                                                     InBase2<FragmentTerms<Tiles>>{terms}, problem_,
                                                     sequence.q_offset, at, nothing, nothing);
    }
    use(seen, weights, gradients);
  }

  // dO.O. An empty row's out is 0, and whatever its dO holds must not reach the sink's gradient.
  [[nodiscard]] TW_INLINE Real out_dot(const Block& rows, int row) const {
    const auto* d_out = rows.row<const Element>(problem_.d.out, row);
    const std::int64_t d_stride = problem_.d.out.column_stride;
    const std::int64_t stride = problem_.out.column_stride;
    Real dot = 0;
    with_type<Element>(problem_.out_type, [&](auto zero) TW_LAMBDA {
      const auto* out = rows.row<const decltype(zero)>(problem_.out, row);
      dot = tiles_.sum_in_group(problem_.value_size, [&](int c) TW_LAMBDA {
        const Real value = widen(out[c * stride]);
        const Real gradient = widen(d_out[c * d_stride]);
        return value * (value == 0 ? 0 : gradient);
      });
    });
    return dot;
  }

  // Within the team tile's first `height` rows and `width` columns, this sums `columns` columns
  // into column 0, and then `rows` rows into row 0.
  TW_INLINE void reduce_team_tile(int rows, int columns, int height, int width) {
    const int rank = tiles_.group() * Tiles::kLanes + tiles_.lane();
    const auto reduce = [&](int lines, int count, auto entry) TW_LAMBDA {
      if (count == 1) return;
      for (int line = rank; line < lines; line += Tiles::kGroups * Tiles::kLanes) {
        double sum = 0;
        for (int i = 0; i < count; ++i) sum += *entry(line, i);
        *entry(line, 0) = static_cast<Real>(sum);
      }
      tiles_.barrier();  // The sums are stored.
    };
    reduce(height, columns, [&](int r, int c) TW_LAMBDA { return &tiles_.team_tile(r, c); });
    reduce(width, rows, [&](int c, int r) TW_LAMBDA { return &tiles_.team_tile(r, c); });
  }

  Tiles& tiles_;
  const TypedProblem<Real>& problem_;
  const View& terms_;
  bool is_modified_;
};

}  // namespace tw::kokkos
