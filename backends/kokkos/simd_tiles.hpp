// The tiles of forward.hpp for a CPU core, which is a team of one.
//
// Both products are done transposed, so that a vector's lanes are query rows:
//
//   S'[key][row]    = sum over d   of K[key][d]      * Q'[d][row]
//   O'[column][row] = sum over key of V[key][column] * P'[key][row]
//
// Then K and V need no transposing, and softmax has no reduction across lanes.
#pragma once

#include "core/forward.hpp"
#include "kokkos/simd_dots.hpp"
#include "kokkos/simd_weighing.hpp"

namespace tw::kokkos {

template <class ElementType, class Shape>
class SimdTiles {
 public:
  using Element = ElementType;
  using Real = RealOf<Element>;
  using Weighing = SimdWeighing<Real, Shape>;
  using Moves = SimdMoves<Real, Shape>;
  using Dots = SimdDots<Element, Shape>;
  static constexpr int kBlockRows = SimdProduct<Real, Shape>::kPanel;
  using Panel = Lines<Real, kBlockRows>;
  using Scores = typename Weighing::template Scores<kBlockRows>;

  static constexpr int kKeyTile = Weighing::kValueLines;
  static constexpr int kMostRows = 512;
  static constexpr int kMostBlocks = kMostRows / kBlockRows;

  SimdTiles(const Problem& problem, int tile_rows, Arena& arena)
      : problem_(problem),
        tile_rows_(tile_rows),
        k_(arena.take<Real>(kKeyTile, Matrix<Real>::pitch_for(problem.head_size))),
        v_(arena.take<Real>(kKeyTile, Matrix<Real>::pitch_for(problem.value_size))),
        q_(arena.take<Real>(tile_rows / kBlockRows * k_.pitch, kBlockRows)),
        out_(arena.take<Real>(tile_rows / kBlockRows * v_.pitch, kBlockRows)),
        scores_(arena.take<Real>(kKeyTile, kBlockRows)) {}

  [[nodiscard]] TW_INLINE int tile_rows() const { return tile_rows_; }

  // Loads a tile's queries and clears its output. Rows pass through k_ and v_ to be transposed.
  TW_INLINE void start(const Block& rows) {
    static_assert(kBlockRows <= kKeyTile);
    rows_ = rows;
    for (int block = 0; block < blocks(); ++block) {
      Dots::load(k_, problem_.q, rows, Interval{0, kBlockRows} + rows_of(block).begin,
                 problem_.head_size);
      Moves::transpose(queries_of(block), k_, kBlockRows, Dots::depth(problem_.head_size));
    }
    out_.clear(blocks() * v_.pitch);
  }

  [[nodiscard]] TW_INLINE int blocks() const { return ceil_div(rows_.owned.size(), kBlockRows); }

  [[nodiscard]] TW_INLINE Interval rows_of(int block) const {
    const int first = rows_.owned.begin + block * kBlockRows;
    return rows_.owned.within({first, first + kBlockRows});
  }

  [[nodiscard]] TW_INLINE Corner corner(int block, int key) const {
    return {rows_.batch, rows_.head, rows_of(block).begin, key};
  }

  [[nodiscard]] TW_INLINE static bool writes_lse() { return true; }

  // The keys that multiply_keys gives scores for.
  [[nodiscard]] TW_INLINE static Interval span_of(Interval keys) {
    return in_whole_steps<Weighing::kKeyStep>(keys);
  }

  TW_INLINE void stage(const Block& all_keys, Interval keys) {
    const Interval span = span_of(keys);
    first_staged_ = span.begin;
    with_cache_type<Element>(problem_.kv_type, [&]<class T>(T) TW_LAMBDA {
      Dots::template load<T>(k_, problem_.k, all_keys, span, problem_.head_size);
      Weighing::template load_values<T>(v_, problem_.v, all_keys, span, problem_.value_size);
    });
  }

  [[nodiscard]] TW_INLINE Scores multiply_keys(int block, Interval keys) const {
    const Interval span = span_of(keys);
    return {Dots::multiply(Panel{scores_.data, span.size()}, k_.from(span.begin - first_staged_),
                           queries_of(block), problem_.head_size)};
  }

  TW_INLINE void accumulate_values(int block, Interval keys, Scores weights,
                                   const PerRow<Scores>& rescale) const {
    Weighing::add_values(output_of(block), weights, v_, span_of(keys).begin - first_staged_,
                         rescale.values);
  }

  TW_INLINE void store(int block, const PerRow<Scores>& factors, const Destination& to) const {
    Panel output = output_of(block);
    normalise(output, factors);
    Moves::transpose(v_, output.matrix(), problem_.value_size, rows_of(block).size());
    with_type<Element>(to.type, [&]<class T>(T) TW_LAMBDA {
      Moves::template store<T>(to.tensor, to.rows, rows_of(block), problem_.value_size, v_);
    });
  }

 private:
  [[nodiscard]] TW_INLINE Matrix<Real> queries_of(int block) const {
    return q_.from(block * k_.pitch);
  }

  [[nodiscard]] TW_INLINE Panel output_of(int block) const {
    return {out_[block * v_.pitch], problem_.value_size};
  }

  const Problem& problem_;
  int tile_rows_;
  Matrix<Real> k_, v_;             // A line for each key.
  Matrix<Real> q_, out_, scores_;  // Transposed, one block after another.
  Block rows_;
  int first_staged_ = 0;
};

}  // namespace tw::kokkos
