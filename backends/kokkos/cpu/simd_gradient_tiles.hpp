// The tiles of every backward stage for a CPU core, which is a team of one.
//
// A block of keys stays in the core's cache with its dK and dV, while tiles of rows pass by. As in
// the forward pass, scores are transposed, so that a vector's lanes are rows. P' and dS' are then
// the broadcast operands of the other three GEMMs, whose lanes are columns:
//
//   S'  = K Q'      dV += P' dO      dQ += dS K
//   dP' = V dO'     dK += dS' Q
//
// Many blocks of keys contribute to one tile of dQ. A semaphore makes them add in the order of
// their keys.
#pragma once

#include <atomic>
#include <thread>

#include "core/backward.hpp"
#include "kokkos/algorithm/tiles.hpp"
#include "kokkos/cpu/launch.hpp"
#include "kokkos/cpu/score_gemm.hpp"
#include "kokkos/cpu/weight_gemms.hpp"

namespace tw::kokkos {

// Where blocks of keys add up their contributions to dQ. Both views are addressed like q.
struct DqReduction {
  View accumulator;  // dQ so far, unscaled, in the arithmetic type.
  View semaphores;   // An int at a tile's first row: the end of the keys that have contributed.
};

template <class ElementType, class Shape>
class SimdGradientTiles {
 public:
  using Element = ElementType;
  using Real = RealOf<Element>;
  static constexpr int kQueryTile = 256 / sizeof(Real);
  static constexpr int kKeyTile = kGradientKeys;
  static constexpr int kGroups = 1;
  static constexpr int kLanes = 1;
  static constexpr bool kReducesDq = true;
  using Scores = Lines<Real, kQueryTile>;

  // `block_keys` is a multiple of kKeyTile.
  SimdGradientTiles(const TypedProblem<Real>& problem, const DqReduction& dq, int block_keys,
                    const HostThreads& threads, Arena& arena)
      : problem_(problem),
        dq_(dq),
        threads_(threads),
        block_keys_(block_keys),
        q_side_(problem.head_size, block_keys, arena),
        v_side_(problem.value_size, block_keys, arena),
        k_(QkGemm::kPacked ? arena.take<Real>(block_keys, q_side_.keys.pitch) : q_side_.keys),
        d_q_(arena.take<Real>(kQueryTile, q_side_.rows.pitch)),
        d_bias_(arena.take<Real>(kKeyTile, kQueryTile)) {}

  [[nodiscard]] TW_INLINE int block_keys() const { return block_keys_; }
  [[nodiscard]] TW_INLINE static int group() { return 0; }
  [[nodiscard]] TW_INLINE static int lane() { return 0; }
  [[nodiscard]] TW_INLINE static ScorePlace first_score() { return {0, 0}; }
  TW_INLINE static void barrier() {}
  [[nodiscard]] TW_INLINE bool interrupted() const { return threads_.interrupted(); }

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
    QkGemm::load(q_side_.keys, problem_.k, keys, span, q_side_.size);
    QkGemm::load(v_side_.keys, problem_.v, keys, span, v_side_.size);
    load_for_weight_gemms(k_, problem_.k, keys, span, q_side_.size);
  }

  TW_INLINE void stage_rows(const Block& rows) {
    rows_ = rows;
    stage_rows(q_side_, problem_.q);
    stage_rows(v_side_, problem_.d.out);
  }

  [[nodiscard]] TW_INLINE static Interval span_of(Interval keys) {
    return in_whole_steps<PvGemm::kKeyStep>(keys);
  }
  [[nodiscard]] TW_INLINE ScorePair<Scores> score_gemms(Interval keys) const {
    return {dot(q_side_, keys), dot(v_side_, keys)};
  }

  TW_INLINE void clear_dkdv() const {
    q_side_.gradient.clear(span_of(keys_.owned).size());
    v_side_.gradient.clear(span_of(keys_.owned).size());
  }

  TW_INLINE void dkdv_gemms(Interval keys, Scores weights, Scores gradients) const {
    const auto add = [&](const Side& side, Scores factors) TW_LAMBDA {
      PvGemm::add_rows(side.gradient.from(line_of(keys)), factors, side.rows, rows_.owned.size(),
                       side.size);
    };
    add(v_side_, weights);
    add(q_side_, gradients);
  }

  TW_INLINE void store_dkdv(const Block& keys) const {
    store(problem_.d.k, keys, q_side_.size, q_side_.gradient, problem_.typed_scale);
    store(problem_.d.v, keys, v_side_.size, v_side_.gradient, problem_.dropout_gain);
  }

  // Before any block of keys has started. None will visit a tile that sees no key.
  TW_INLINE void preprocess_dq(const Block& rows, Interval seen) const {
    *rows.row<int>(dq_.semaphores, rows.owned.begin) = 0;
    if (!seen.empty()) return;
    Block empty = rows;
    empty.live = {};
    store(problem_.d.q, empty, q_side_.size, d_q_, 0);
  }

  TW_INLINE void clear_dq() const { d_q_.clear(rows_.owned.size()); }

  TW_INLINE void dq_gemm(Interval keys, Scores gradients) const {
    PvGemm::add_keys(d_q_, gradients, k_, line_of(keys), rows_.owned.size(), q_side_.size);
  }

  // Adds this block's contribution to those of the earlier keys that the rows see. The last of
  // all their keys is before `end`. Blocks start in the order of their keys, so the one that is
  // waited for is running.
  TW_INLINE void reduce_dq(Interval earlier_keys, int end) const {
    const std::atomic_ref semaphore(*rows_.row<int>(dq_.semaphores, rows_.owned.begin));
    if (!earlier_keys.empty()) {
      while (semaphore.load(std::memory_order_acquire) < earlier_keys.end) {
        if (interrupted()) return;
        std::this_thread::yield();
      }
      const std::int64_t stride = dq_.accumulator.column_stride;
      for (int row = rows_.live.begin; row < rows_.live.end; ++row) {
        const Real* earlier = rows_.row<const Real>(dq_.accumulator, row);
        Real* __restrict line = d_q_[row - rows_.owned.begin];
        for (int c = 0; c < q_side_.size; ++c) line[c] += earlier[c * stride];
      }
    }
    if (end <= keys_.owned.end)
      return store(problem_.d.q, rows_, q_side_.size, d_q_, problem_.typed_scale);
    Moves::template store<Real>(dq_.accumulator, rows_, rows_.owned, q_side_.size, d_q_);
    semaphore.store(keys_.owned.end, std::memory_order_release);
  }

  TW_INLINE void clear_d_bias() const { d_bias_.clear(kKeyTile); }

  TW_INLINE void add_to_d_bias(Interval keys, Scores gradients) const {
    const Scores sums{d_bias_[line_of(keys)], gradients.count};
    for_each_element(gradients, [&](Real x, int r, int c) TW_LAMBDA { sums(r, c) += x; });
  }

  TW_INLINE static void publish_d_bias() {}
  [[nodiscard]] TW_INLINE Real& team_tile(int row, int key) const { return d_bias_[key][row]; }

 private:
  using PvGemm = WeightGemms<Real, Shape>;
  using Moves = SimdMoves<Real, Shape>;
  using QkGemm = ScoreGemm<Element, Shape>;

  // Q, K and dK; or dO, V and dV.
  struct Side {
    int size;
    Matrix<Real> rows, keys, gradient;
    Matrix<Real> columns, scores;  // Transposed.

    Side(int head_size, int block_keys, Arena& arena)
        : size(head_size),
          rows(arena.take<Real>(kQueryTile, Matrix<Real>::pitch_for(size))),
          keys(arena.take<Real>(block_keys, rows.pitch)),
          gradient(arena.take<Real>(block_keys, rows.pitch)),
          columns(arena.take<Real>(rows.pitch, kQueryTile)),
          scores(arena.take<Real>(kKeyTile, kQueryTile)) {}
  };

  [[nodiscard]] TW_INLINE int line_of(Interval keys) const {
    return span_of(keys).begin - keys_.owned.begin;
  }

  TW_INLINE void stage_rows(const Side& side, const View& tensor) const {
    const Interval tile = Interval{0, kQueryTile} + rows_.owned.begin;
    QkGemm::load(side.rows, tensor, rows_, tile, side.size);
    Moves::transpose(side.columns, side.rows, kQueryTile, QkGemm::depth(side.size));
    load_for_weight_gemms(side.rows, tensor, rows_, tile, side.size);
  }

  // After QkGemm::load, whose result serves unless it is packed bf16.
  TW_INLINE static void load_for_weight_gemms(Matrix<Real> to, const View& tensor,
                                              const Block& block, Interval rows, int size) {
    if constexpr (QkGemm::kPacked) PvGemm::template load<Element>(to, tensor, block, rows, size);
  }

  [[nodiscard]] TW_INLINE Scores dot(const Side& side, Interval keys) const {
    return QkGemm::multiply(Scores{side.scores.data, span_of(keys).size()},
                            side.keys.from(line_of(keys)), side.columns, side.size);
  }

  TW_INLINE void store(const View& tensor, const Block& block, int columns, Matrix<Real> from,
                       Real factor) const {
    with_type<Element>(problem_.d.type, [&]<class T>(T) TW_LAMBDA {
      Moves::template store<T>(tensor, block, block.owned, columns, from, factor);
    });
  }

  const TypedProblem<Real>& problem_;
  const DqReduction& dq_;
  const HostThreads& threads_;
  int block_keys_;
  Side q_side_, v_side_;
  Matrix<Real> k_;  // K as the operand of dQ += dS K.
  Matrix<Real> d_q_, d_bias_;
  Block rows_, keys_;
};

}  // namespace tw::kokkos
