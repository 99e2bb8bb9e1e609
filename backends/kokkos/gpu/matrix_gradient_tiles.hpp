// The DkDvTiles and the DqTiles for matrix cores. Each side of the scores has a pair of tensors.
// The warps own rows of one pair, (A0, A1), and panels of the other, (X0, X1), stream past:
//
//           A0  A1    X0  X1    A0 X0^T   A1 X1^T   += dS X0   += P X1
//   dQ      Q   dO    K   V     S         dP        dQ
//   dK, dV  K   V     Q   dO    S^T       dP^T      dK         dV
//
// So P and dS are operands as they lie in the registers. A team computes one panel's columns of
// each gradient. It streams that panel last, which is then still in the scratch for the second
// GEMMs.
#pragma once

#include "kokkos/algorithm/tiles.hpp"
#include "kokkos/gpu/matrix_gemm.hpp"

namespace tw::kokkos {

// A fragment whose rows are keys, as one of scores.
template <class Fragment, int kRowCount>
struct TransposedFragment {
  using Real = float;
  using Math = typename Fragment::Math;
  static constexpr int kRows = kRowCount;
  static constexpr bool kTransposed = true;

  Fragment tile;

  TW_INLINE static constexpr int columns() { return Fragment::kRows; }
  TW_INLINE static constexpr int row_offset(int r) { return Fragment::column_offset(r); }
  TW_INLINE static constexpr int column_offset(int c) { return Fragment::row_offset(c); }
  TW_INLINE float& operator()(int r, int c) { return tile(c, r); }
  TW_INLINE static bool any(bool flag) { return Fragment::any(flag); }
};

template <MatrixUnit Unit, class ElementType, class Team, MatrixShape kShape, bool kOwnsKeys>
class MatrixGradientTiles {
  using Gemm = MatrixGemm<Unit, ElementType, Team, kShape, 2>;
  using Accumulator = typename Gemm::Scores;
  static constexpr int kStreamed = Gemm::kStreamedRows;
  static_assert(kShape.width == kShape.panel_columns);

 public:
  using Element = ElementType;
  using Real = float;
  using Scores = std::conditional_t<
      kOwnsKeys,
      TransposedFragment<Accumulator, sizeof(Accumulator) / sizeof(float) / Accumulator::kRows>,
      Accumulator>;
  using Scratch = typename Gemm::Scratch;
  static constexpr int kThreads = kShape.threads;
  static constexpr int kTeamsPerSm = kShape.teams_per_sm;
  static constexpr int kWidth = kShape.width;
  static constexpr int kQueryTile = kOwnsKeys ? kStreamed : Gemm::kOwnRows;
  static constexpr int kKeyTile = kOwnsKeys ? Gemm::kOwnRows : kStreamed;
  static constexpr bool kReducesDq = false;

  TW_INLINE MatrixGradientTiles(const Team& team, const TypedProblem<float>& problem,
                                int first_column, Scratch& scratch)
      : gemm_(team, scratch),
        problem_(problem),
        first_column_(kShape.resident ? 0 : first_column) {}

  [[nodiscard]] TW_INLINE static bool interrupted() { return false; }
  [[nodiscard]] TW_INLINE static int block_keys() { return kKeyTile; }

  [[nodiscard]] TW_INLINE ScorePlace first_score() const {
    return kOwnsKeys ? ScorePlace{Unit::first_column(), gemm_.first_row()}
                     : ScorePlace{gemm_.first_row(), Unit::first_column()};
  }
  [[nodiscard]] TW_INLINE static Interval span_of(Interval keys) {
    return Interval{0, kKeyTile} + (keys.begin & -kKeyTile);
  }

  TW_INLINE void stage_keys(const Block& keys) { kOwnsKeys ? own(keys) : stream(keys); }
  TW_INLINE void stage_rows(const Block& rows) { kOwnsKeys ? stream(rows) : own(rows); }

  [[nodiscard]] TW_INLINE ScorePair<Scores> score_gemms(Interval keys) {
    const int first = kOwnsKeys ? streamed_.owned.begin : span_of(keys).begin;
    if (TW_RARELY(first != fetched_ || (kOwnsKeys && streamed_.head != fetched_head_)))
      fetch(streamed_, first, next_column(first_column_));
    Accumulator sums[2]{};
    int column = first_column_;
    TW_NO_UNROLL
    do {
      column = next_column(column);
      gemm_.advance([&]() TW_LAMBDA {
        // Most tiles follow the last. Query tiles descend, and only the highest is short.
        Block block = streamed_;
        const int next =
            column != first_column_ ? first : first + (kOwnsKeys ? -kStreamed : kStreamed);
        if (kOwnsKeys && next != first) block.live = {larger(next, 0), first};
        fetch(block, next, next_column(column));
      });
      TW_UNROLL
      for (int t = 0; t < 2; ++t)
        gemm_.dot(sums[t], held_[t], own_operand(t), t, {column, size_of(t)});
    } while (column != first_column_);
    return {{sums[0]}, {sums[1]}};
  }

  TW_INLINE void clear_dkdv() { gradients_[0] = gradients_[1] = {}; }

  TW_INLINE void dkdv_gemms(Interval /*keys*/, Scores& weights, Scores& gradients) {
    gemm_.weigh(gradients_[1], 0, weights.tile, 1, columns_of(1).size());
    gemm_.weigh(gradients_[0], 0, gradients.tile, 0, columns_of(0).size());
  }

  TW_INLINE void store_dkdv(const Block& keys) {
    gemm_.store({problem_.d.k, problem_.d.type, keys}, columns_of(0), gradients_[0],
                problem_.typed_scale);
    gemm_.store({problem_.d.v, problem_.d.type, keys}, columns_of(1), gradients_[1],
                problem_.dropout_gain);
  }

  TW_INLINE void clear_dq() { gradients_[0] = {}; }

  TW_INLINE void dq_gemm(Interval /*keys*/, Scores& gradients) {
    gemm_.weigh(gradients_[0], 0, gradients, 0, columns_of(0).size());
  }

  TW_INLINE void store_dq() {
    gemm_.store({problem_.d.q, problem_.d.type, own_}, columns_of(0), gradients_[0],
                problem_.typed_scale);
  }

 private:
  [[nodiscard]] TW_INLINE int size_of(int t) const {
    return t == 0 ? problem_.head_size : problem_.value_size;
  }
  [[nodiscard]] TW_INLINE Interval columns_of(int t) const { return {first_column_, size_of(t)}; }
  [[nodiscard]] TW_INLINE int next_column(int column) const {
    return !kShape.resident && column + kWidth < larger(size_of(0), size_of(1)) ? column + kWidth
                                                                                : 0;
  }

  [[nodiscard]] TW_INLINE const View& tensor(bool of_keys, int t) const {
    if (of_keys) return t == 0 ? problem_.k : problem_.v;
    return t == 0 ? problem_.q : problem_.d.out;
  }
  [[nodiscard]] TW_INLINE Operand own_operand(int t) const {
    return {tensor(kOwnsKeys, t), own_, own_.owned.begin};
  }

  TW_INLINE void own(const Block& block) {
    own_ = block;
    TW_UNROLL
    for (int t = 0; t < 2 && kShape.resident; ++t)
      gemm_.read(held_[t], own_operand(t), {0, size_of(t)});
  }

  // A query tile that starts before the first live row was fetched with too many.
  TW_INLINE void stream(const Block& block) {
    streamed_ = block;
    if (kOwnsKeys && block.live.begin != block.owned.begin) fetched_head_ = -1;
  }

  TW_INLINE void fetch(const Block& block, int first, int column) {
    fetched_ = first;
    fetched_head_ = block.head;
    TW_UNROLL
    for (int t = 0; t < 2; ++t)
      gemm_.fetch(t, {tensor(!kOwnsKeys, t), block, first}, {column, size_of(t)});
  }

  Gemm gemm_;
  const TypedProblem<float>& problem_;
  int first_column_;
  Block own_, streamed_;
  int fetched_ = -1;  // The first row of the tile that is in flight, and its head.
  int fetched_head_ = -1;
  typename Gemm::Own held_[2];
  typename Gemm::Output gradients_[kOwnsKeys ? 2 : 1];
};

}  // namespace tw::kokkos
