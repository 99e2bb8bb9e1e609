// The ForwardTiles for a CPU core, which is a team of one.
//
// Both GEMMs are done transposed, so that a vector's lanes are query rows:
//
//   S'[key][row]    = sum over d   of K[key][d]      * Q'[d][row]
//   O'[column][row] = sum over key of V[key][column] * P'[key][row]
//
// Then K and V need no transposing, and softmax has no reduction across lanes.
#pragma once

#include "core/forward.hpp"
#include "kokkos/algorithm/two_level_accumulator.hpp"
#include "kokkos/cpu/launch.hpp"
#include "kokkos/cpu/score_gemm.hpp"
#include "kokkos/cpu/weight_gemms.hpp"

namespace tw::kokkos {

template <class ElementType, class Shape>
class SimdTiles {
 public:
  using Element = ElementType;
  using Real = RealOf<Element>;
  using PvGemm = WeightGemms<Real, Shape>;
  using Moves = SimdMoves<Real, Shape>;
  using QkGemm = ScoreGemm<Element, Shape>;
  static constexpr int kBlockRows = SimdGemm<Real, Shape>::kPanel;
  using Panel = Lines<Real, kBlockRows>;
  using Scores = typename PvGemm::template Scores<kBlockRows>;

  static constexpr int kKeyTile = PvGemm::kValueLines;
  static constexpr int kTilesPerPromotion = 16;
  static constexpr int kMostRows = 512;
  static constexpr int kMostBlocks = kMostRows / kBlockRows;

  SimdTiles(const Problem& problem, int tile_rows, const HostThreads& threads, Arena& arena)
      : problem_(problem),
        threads_(threads),
        k_(arena.take<Real>(kKeyTile, Matrix<Real>::pitch_for(problem.head_size))),
        v_(arena.take<Real>(kKeyTile, Matrix<Real>::pitch_for(problem.value_size))),
        q_(arena.take<Real>(tile_rows / kBlockRows * k_.pitch, kBlockRows)),
        out_(arena.take<Real>(tile_rows / kBlockRows * v_.pitch, kBlockRows)),
        scores_(arena.take<Real>(kKeyTile, kBlockRows)),
        high_(arena.take<Real>(kHasSecondLevel<Element> ? tile_rows / kBlockRows * v_.pitch : 0,
                               kBlockRows)) {}

  // Loads a tile's queries and clears its output. Rows pass through k_ and v_ to be transposed.
  TW_INLINE void start(const Block& rows) {
    static_assert(kBlockRows <= kKeyTile);
    rows_ = rows;
    for (int block = 0; block < blocks(); ++block) {
      QkGemm::load(k_, problem_.q, rows, Interval{0, kBlockRows} + rows_of(block).begin,
                   problem_.head_size);
      Moves::transpose(queries_of(block), k_, kBlockRows, QkGemm::depth(problem_.head_size));
    }
    out_.clear(blocks() * v_.pitch);
  }

  [[nodiscard]] TW_INLINE int blocks() const { return ceil_div(rows_.owned.size(), kBlockRows); }

  [[nodiscard]] TW_INLINE Interval rows_of(int block) const {
    const int first = rows_.owned.begin + block * kBlockRows;
    return rows_.owned.within({first, first + kBlockRows});
  }

  [[nodiscard]] TW_INLINE TileCoord coord(int block, int key) const {
    return {rows_.batch, rows_.head, rows_of(block).begin, key};
  }

  [[nodiscard]] TW_INLINE bool interrupted() const { return threads_.interrupted(); }
  [[nodiscard]] TW_INLINE static bool writes_lse() { return true; }

  // The keys that qk_gemm gives scores for.
  [[nodiscard]] TW_INLINE static Interval span_of(Interval keys) {
    return in_whole_steps<PvGemm::kKeyStep>(keys);
  }

  TW_INLINE void stage(const Block& all_keys, Interval keys) {
    const Interval span = span_of(keys);
    first_staged_ = span.begin;
    with_cache_type<Element>(problem_.kv_type, [&]<class T>(T) TW_LAMBDA {
      QkGemm::template load<T>(k_, problem_.k, all_keys, span, problem_.head_size);
      PvGemm::template load_values<T>(v_, problem_.v, all_keys, span, problem_.value_size);
    });
  }

  [[nodiscard]] TW_INLINE Scores qk_gemm(int block, Interval keys) const {
    const Interval span = span_of(keys);
    return {QkGemm::multiply(Panel{scores_.data, span.size()}, k_.from(span.begin - first_staged_),
                             queries_of(block), problem_.head_size)};
  }

  TW_INLINE void pv_gemm(int block, Interval keys, Scores weights,
                         const PerRow<Scores>& rescale) const {
    PvGemm::add_values(output(block), weights, v_, span_of(keys).begin - first_staged_,
                       rescale.values);
  }

  [[nodiscard]] TW_INLINE Panel output(int block) const {
    return {out_[block * v_.pitch], problem_.value_size};
  }
  [[nodiscard]] TW_INLINE Panel second_level(int block) const {
    return {high_[block * v_.pitch], problem_.value_size};
  }

  TW_INLINE void store(int block, const Destination& to) const {
    Moves::transpose(v_, output(block).matrix(), problem_.value_size, rows_of(block).size());
    with_type<Element>(to.type, [&]<class T>(T) TW_LAMBDA {
      Moves::template store<T>(to.tensor, to.rows, rows_of(block), problem_.value_size, v_);
    });
  }

 private:
  [[nodiscard]] TW_INLINE Matrix<Real> queries_of(int block) const {
    return q_.from(block * k_.pitch);
  }

  const Problem& problem_;
  const HostThreads& threads_;
  Matrix<Real> k_, v_;                    // A line for each key.
  Matrix<Real> q_, out_, scores_, high_;  // Transposed, one block after another.
  Block rows_;
  int first_staged_ = 0;
};

}  // namespace tw::kokkos
