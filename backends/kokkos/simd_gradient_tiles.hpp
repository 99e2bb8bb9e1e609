// The tiles of backward.hpp for a CPU core, which is a team of one.
//
// A block of keys stays in the core's cache with its dK and dV, while tiles of rows pass by. As in
// the forward pass, scores are transposed, so that a vector's lanes are rows. P' and dS' are then
// the broadcast operands of the other three products, whose lanes are columns:
//
//   S'  = K Q'      dV += P' dO      dQ += dS K
//   dP' = V dO'     dK += dS' Q
//
// Many blocks of keys have a share in one tile of dQ. They add to it in the order of their keys.
#pragma once

#include <atomic>
#include <thread>

#include "core/backward.hpp"
#include "kokkos/simd_dots.hpp"
#include "kokkos/simd_weighing.hpp"

namespace tw::kokkos {

// Where blocks of keys meet. Both are addressed like q.
struct SharedQueries {
  View sums;   // dQ so far, unscaled, in the arithmetic type.
  View turns;  // An int at a tile's first row: the end of the keys that its sums hold.
};

template <class ElementType, class Shape>
class SimdGradientTiles {
 public:
  using Element = ElementType;
  using Real = RealOf<Element>;
  static constexpr int kRowTile = 256 / sizeof(Real);
  static constexpr int kKeyTile = kGradientKeys;
  static constexpr int kGroups = 1;
  static constexpr int kLanes = 1;
  static constexpr bool kSharesQueries = true;
  using Scores = Lines<Real, kRowTile>;

  // `block_keys` is a multiple of kKeyTile.
  SimdGradientTiles(const TypedProblem<Real>& problem, const SharedQueries& shared, int block_keys,
                    Arena& arena)
      : problem_(problem),
        shared_(shared),
        block_keys_(block_keys),
        q_side_(problem.head_size, block_keys, arena),
        v_side_(problem.value_size, block_keys, arena),
        k_(Dots::kInPairs ? arena.take<Real>(block_keys, q_side_.keys.pitch) : q_side_.keys),
        d_q_(arena.take<Real>(kRowTile, q_side_.rows.pitch)),
        board_(arena.take<Real>(kKeyTile, kRowTile)) {}

  [[nodiscard]] TW_INLINE int block_keys() const { return block_keys_; }
  [[nodiscard]] TW_INLINE static int group() { return 0; }
  [[nodiscard]] TW_INLINE static int lane() { return 0; }
  TW_INLINE static void barrier() {}

  // The sum of term(i) for i < count, as a few sums side by side so that it vectorises.
  template <class Term>
  [[nodiscard]] TW_INLINE static Real sum_in_group(int count, Term term) {
    constexpr int kWays = 32;
    Real sums[kWays] = {};
    for (int first = 0; first < count; first += kWays) {
      const int ways = smaller(kWays, count - first);
      for (int i = 0; i < ways; ++i) sums[i] += term(first + i);
    }
#pragma GCC unroll 5
    for (int half = kWays / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) sums[i] += sums[i + half];
    }
    return sums[0];
  }

  TW_INLINE void stage_keys(const Block& keys) {
    keys_ = keys;
    const Interval span = span_of(keys.owned);
    Dots::load(q_side_.keys, problem_.k, keys, span, q_side_.size);
    Dots::load(v_side_.keys, problem_.v, keys, span, v_side_.size);
    load_for_weighing(k_, problem_.k, keys, span, q_side_.size);
  }

  TW_INLINE void stage_rows(const Block& rows) {
    rows_ = rows;
    stage_rows(q_side_, problem_.q);
    stage_rows(v_side_, problem_.d.out);
  }

  // The keys that the next two give scores for.
  [[nodiscard]] TW_INLINE static Interval span_of(Interval keys) {
    return in_whole_steps<Weighing::kKeyStep>(keys);
  }
  [[nodiscard]] TW_INLINE Scores multiply_keys(Interval keys) const { return dot(q_side_, keys); }
  [[nodiscard]] TW_INLINE Scores multiply_values(Interval keys) const { return dot(v_side_, keys); }

  TW_INLINE void clear_keys() const {
    q_side_.sums.clear(span_of(keys_.owned).size());
    v_side_.sums.clear(span_of(keys_.owned).size());
  }

  TW_INLINE void add_to_keys(Interval keys, Scores weights, Scores gradients) const {
    const auto add = [&](const Side& side, Scores factors) TW_LAMBDA {
      Weighing::add_rows(side.sums.from(line_of(keys)), factors, side.rows, rows_.owned.size(),
                         side.size);
    };
    add(v_side_, weights);
    add(q_side_, gradients);
  }

  TW_INLINE void store_keys() const {
    store(problem_.d.k, keys_, q_side_.size, q_side_.sums, problem_.typed_scale);
    store(problem_.d.v, keys_, v_side_.size, v_side_.sums, problem_.dropout_gain);
  }

  // Before any block of keys has started. None will visit a tile that has no live row.
  TW_INLINE void open_queries(const Block& rows) const {
    *rows.row<int>(shared_.turns, rows.owned.begin) = 0;
    if (rows.live.empty()) store(problem_.d.q, rows, q_side_.size, d_q_, 0);
  }

  TW_INLINE void clear_queries() const { d_q_.clear(rows_.owned.size()); }

  TW_INLINE void add_to_queries(Interval keys, Scores gradients) const {
    Weighing::add_keys(d_q_, gradients, k_, line_of(keys), rows_.owned.size(), q_side_.size);
  }

  // Adds this block's share to those of the blocks before it, among all the keys that the rows
  // see. Blocks start in the order of their keys, so the one that is waited for is running.
  TW_INLINE void share_queries(Interval all_keys) const {
    const std::atomic_ref turn(*rows_.row<int>(shared_.turns, rows_.owned.begin));
    if (all_keys.begin < keys_.owned.begin) {
      while (turn.load(std::memory_order_acquire) != keys_.owned.begin) std::this_thread::yield();
      const std::int64_t stride = shared_.sums.column_stride;
      for (int row = rows_.live.begin; row < rows_.live.end; ++row) {
        const Real* earlier = rows_.row<const Real>(shared_.sums, row);
        Real* __restrict line = d_q_[row - rows_.owned.begin];
        for (int c = 0; c < q_side_.size; ++c) line[c] += earlier[c * stride];
      }
    }
    if (all_keys.end <= keys_.owned.end)
      return store(problem_.d.q, rows_, q_side_.size, d_q_, problem_.typed_scale);
    Moves::template store<Real>(shared_.sums, rows_, rows_.owned, q_side_.size, d_q_);
    turn.store(keys_.owned.end, std::memory_order_release);
  }

  TW_INLINE void clear_board() const { board_.clear(kKeyTile); }

  TW_INLINE void add_to_board(Interval keys, Scores gradients) const {
    const Scores sums{board_[line_of(keys)], gradients.count};
    for_each_element(gradients, [&](Real x, int r, int c) TW_LAMBDA { sums(r, c) += x; });
  }

  TW_INLINE static void post_board() {}
  [[nodiscard]] TW_INLINE Real& board(int row, int key) const { return board_[key][row]; }

 private:
  using Weighing = SimdWeighing<Real, Shape>;
  using Moves = SimdMoves<Real, Shape>;
  using Dots = SimdDots<Element, Shape>;

  // Q, K and dK; or dO, V and dV.
  struct Side {
    int size;
    Matrix<Real> rows, keys, sums;
    Matrix<Real> columns, scores;  // Transposed.

    Side(int head_size, int block_keys, Arena& arena)
        : size(head_size),
          rows(arena.take<Real>(kRowTile, Matrix<Real>::pitch_for(size))),
          keys(arena.take<Real>(block_keys, rows.pitch)),
          sums(arena.take<Real>(block_keys, rows.pitch)),
          columns(arena.take<Real>(rows.pitch, kRowTile)),
          scores(arena.take<Real>(kKeyTile, kRowTile)) {}
  };

  [[nodiscard]] TW_INLINE int line_of(Interval keys) const {
    return span_of(keys).begin - keys_.owned.begin;
  }

  TW_INLINE void stage_rows(const Side& side, const View& tensor) const {
    const Interval tile = Interval{0, kRowTile} + rows_.owned.begin;
    Dots::load(side.rows, tensor, rows_, tile, side.size);
    Moves::transpose(side.columns, side.rows, kRowTile, Dots::depth(side.size));
    load_for_weighing(side.rows, tensor, rows_, tile, side.size);
  }

  // After Dots::load, whose result serves unless it is in pairs.
  TW_INLINE static void load_for_weighing(Matrix<Real> to, const View& tensor, const Block& block,
                                          Interval rows, int size) {
    if constexpr (Dots::kInPairs) Weighing::template load<Element>(to, tensor, block, rows, size);
  }

  [[nodiscard]] TW_INLINE Scores dot(const Side& side, Interval keys) const {
    return Dots::multiply(Scores{side.scores.data, span_of(keys).size()},
                          side.keys.from(line_of(keys)), side.columns, side.size);
  }

  TW_INLINE void store(const View& tensor, const Block& block, int columns, Matrix<Real> from,
                       Real factor) const {
    with_type<Element>(problem_.d.type, [&]<class T>(T) TW_LAMBDA {
      Moves::template store<T>(tensor, block, block.owned, columns, from, factor);
    });
  }

  const TypedProblem<Real>& problem_;
  const SharedQueries& shared_;
  int block_keys_;
  Side q_side_, v_side_;
  Matrix<Real> k_;  // For Weighing.
  Matrix<Real> d_q_, board_;
  Block rows_, keys_;
};

}  // namespace tw::kokkos
