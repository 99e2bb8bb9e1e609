// The ForwardTiles for a CPU core that decodes. There are too few rows to fill a vector's
// lanes, so a block is a single row, and lanes are columns in both GEMMs.
#pragma once

#include "core/forward.hpp"
#include "kokkos/algorithm/two_level_accumulator.hpp"
#include "kokkos/cpu/launch.hpp"
#include "kokkos/cpu/simd_gemm.hpp"

namespace tw::kokkos {

template <class ElementType, class Shape>
class SimdRowTiles {
 public:
  using Element = ElementType;
  using Real = RealOf<Element>;
  using Scores = Lines<Real, 1>;

  static constexpr int kKeyTile = 32;  // Every row reads the staged keys, so they must stay near.
  static constexpr int kTilesPerPromotion = 16;
  static constexpr int kMostBlocks = 128;

  SimdRowTiles(const Problem& problem, int tile_rows, const HostThreads& threads, Arena& arena)
      : problem_(problem),
        threads_(threads),
        k_(arena.take<Real>(kKeyTile, Matrix<Real>::pitch_for(problem.head_size))),
        v_(arena.take<Real>(kKeyTile, Matrix<Real>::pitch_for(problem.value_size))),
        q_(arena.take<Real>(tile_rows, k_.pitch)),
        out_(arena.take<Real>(tile_rows, v_.pitch)),
        high_(arena.take<Real>(kHasSecondLevel<Element> ? tile_rows : 0, v_.pitch)),
        scores_(arena.take<Real>(1, kKeyTile)) {}

  TW_INLINE void start(const Block& rows) {
    rows_ = rows;
    Moves::template load<Element>(q_, problem_.q, rows, rows.owned, problem_.head_size);
    out_.clear(blocks());
  }

  [[nodiscard]] TW_INLINE int blocks() const { return rows_.owned.size(); }

  [[nodiscard]] TW_INLINE Interval rows_of(int block) const {
    return Interval{0, 1} + coord(block, 0).row;
  }

  [[nodiscard]] TW_INLINE TileCoord coord(int block, int key) const {
    return rows_.coord(rows_.owned.begin + block, key);
  }

  [[nodiscard]] TW_INLINE bool interrupted() const { return threads_.interrupted(); }
  [[nodiscard]] TW_INLINE static bool writes_lse() { return true; }
  [[nodiscard]] TW_INLINE static Interval span_of(Interval keys) { return keys; }

  TW_INLINE void stage(const Block& all_keys, Interval keys) {
    first_staged_ = keys.begin;
    // Keys are multiplied a vector's worth at a time, so the tile is filled up.
    const Interval tile = Interval{0, kKeyTile} + keys.begin;
    with_cache_type<Element>(problem_.kv_type, [&]<class T>(T) TW_LAMBDA {
      Moves::template load<T>(k_, problem_.k, all_keys, tile, problem_.head_size);
      Moves::template load<T>(v_, problem_.v, all_keys, keys, problem_.value_size);
    });
  }

  [[nodiscard]] TW_INLINE Scores qk_gemm(int block, Interval keys) const {
    Gemm::dot_each(scores_.data, q_[block], k_, keys.end - first_staged_, problem_.head_size);
    return {scores_.data + (keys.begin - first_staged_), keys.size()};
  }

  TW_INLINE void pv_gemm(int block, Interval keys, Scores weights,
                         const PerRow<Scores>& rescale) const {
    Scores row = output(block);
    if (rescale[0] != 1) scale_rows(row, rescale);
    Gemm::add(out_.from(block), {weights.data, 0, 1}, v_.from(keys.begin - first_staged_),
              {1, problem_.value_size, keys.size()});
  }

  [[nodiscard]] TW_INLINE Scores output(int block) const {
    return {out_[block], problem_.value_size};
  }
  [[nodiscard]] TW_INLINE Scores second_level(int block) const {
    return {high_[block], problem_.value_size};
  }

  TW_INLINE void store(int block, const Destination& to) const {
    with_type<Element>(to.type, [&]<class T>(T) TW_LAMBDA {
      Moves::template store<T>(to.tensor, to.rows, Interval{0, 1} + (rows_.owned.begin + block),
                               problem_.value_size, out_.from(block));
    });
  }

 private:
  using Gemm = SimdGemm<Real, OneLine<Shape>>;
  using Moves = SimdMoves<Real, Shape>;

  const Problem& problem_;
  const HostThreads& threads_;
  Matrix<Real> k_, v_;           // A line for each key.
  Matrix<Real> q_, out_, high_;  // A line for each row.
  Matrix<Real> scores_;
  Block rows_;
  int first_staged_ = 0;
};

}  // namespace tw::kokkos
