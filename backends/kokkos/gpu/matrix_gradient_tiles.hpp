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

#include "core/backward.hpp"
#include "kokkos/algorithm/tiles.hpp"
#include "kokkos/gpu/matrix_gemm.hpp"
#include "kokkos/gpu/term_planes.hpp"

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

// The start of RowTerms.
struct alignas(8) ShiftAndDelta {
  float shift;
  float delta;
};

template <MatrixUnit Unit, class ElementType, class Launcher, const MatrixShape& kShape,
          bool kOwnsKeys>
class MatrixGradientTiles {
  static constexpr bool kPresplit = Splitting<Unit, ElementType>::kSplits;
  static constexpr bool kCopiesLate = kShape.copies_late;
  using Gemm = MatrixGemm<Unit, ElementType, Launcher, kShape, 2, kPresplit>;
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
  struct Scratch {
    typename Gemm::Scratch gemm;
    ShiftAndDelta terms[2][kStreamed];
  };
  static constexpr bool kFits = Gemm::kFits;
  static constexpr int kThreads = kShape.threads;
  static constexpr int kTeamsPerSm = kShape.teams_per_sm;
  static constexpr int kWidth = kShape.width;
  static constexpr int kQueryTile = kOwnsKeys ? kStreamed : Gemm::kOwnRows;
  static constexpr int kKeyTile = kOwnsKeys ? Gemm::kOwnRows : kStreamed;
  static constexpr bool kReducesDq = false;

  TW_INLINE MatrixGradientTiles(const typename Launcher::Team& team,
                                const TypedProblem<float>& problem, int first_column,
                                Scratch& scratch)
      : gemm_(team, scratch.gemm),
        scratch_(scratch),
        problem_(problem),
        first_column_(Gemm::kResident ? 0 : first_column) {}

  [[nodiscard]] TW_INLINE static bool interrupted() { return false; }
  [[nodiscard]] TW_INLINE static int block_keys() { return kKeyTile; }

  [[nodiscard]] TW_INLINE ScorePlace first_score() const {
    return kOwnsKeys ? ScorePlace{Unit::first_column(), gemm_.first_row()}
                     : ScorePlace{gemm_.first_row(), Unit::first_column()};
  }
  [[nodiscard]] TW_INLINE static Interval span_of(Interval keys) {
    return Interval{0, kKeyTile} + (keys.begin & -kKeyTile);
  }

  TW_INLINE void stage_keys(const Block& keys) {
    if constexpr (kOwnsKeys) own(keys);
  }
  TW_INLINE void stage_rows(const Block& rows) {
    if constexpr (kOwnsKeys) {
      first_row_ = rows.owned.begin;
    } else {
      own(rows);
    }
  }

  TW_INLINE void begin_walk(const Block& streamed, int first) {
    streamed_ = streamed;
    // A vote, so that the compiler keeps the answer rather than working it out for each tile.
    is_regular_ =
        kPresplit || !Scores::any(!Gemm::Stream::is_regular(streamed_operand(0, 0), size_of(0)) ||
                                  !Gemm::Stream::is_regular(streamed_operand(1, 0), size_of(1)));
    fetched_ = first - 1;  // No tile starts there.
    TW_UNROLL
    for (int t = 0; t < 2; ++t) cursors_[t] = gemm_.stream.cursor_at(streamed_operand(t, fetched_));
    if constexpr (kOwnsKeys) {
      terms_cursor_ = terms_->at<const RowTerms<float>>(streamed.batch, streamed.head,
                                                        streamed.origin + fetched_ + terms_row());
    }
  }

  [[nodiscard]] TW_INLINE ScorePair<Scores> score_gemms(Interval keys) {
    const int first = kOwnsKeys ? first_row_ : span_of(keys).begin;
    if (TW_RARELY(first != fetched_)) refetch(first);
    if constexpr (kOwnsKeys) {
      terms_buffer_ ^= 1;
      if (gemm_.rank() < kStreamed) scratch_.terms[terms_buffer_][gemm_.rank()] = fetched_terms_;
    }
    Accumulator sums[2]{};
    int column = first_column_;
    TW_NO_UNROLL
    do {
      column = next_column(column);
      // Most tiles follow the last. Query tiles descend.
      if (column == first_column_) move_to(fetched_ + (kOwnsKeys ? -kStreamed : kStreamed));
      const auto fetch_all = [&](bool is_regular)
                                 TW_LAMBDA { fetch(next_column(column), is_regular); };
      const auto multiply = [&]() TW_LAMBDA {
        if constexpr (Gemm::kResident) {
          gemm_.dot(sums, held_);
          if constexpr (Gemm::kSharesRows) {
            gemm_.post_parts(sums);
            gemm_.barrier();  // Every warp has posted its part.
            gemm_.sum_parts(sums);
          }
        } else {
          TW_UNROLL
          for (int t = 0; t < 2; ++t) gemm_.dot(sums[t], own_operand(t), t, {column, size_of(t)});
        }
      };
      if constexpr (kCopiesLate) {
        gemm_.stream.advance(is_regular_, fetch_all, multiply);
      } else {
        gemm_.stream.advance(is_regular_, fetch_all);
        multiply();
      }
    } while (column != first_column_);
    return {{sums[0]}, {sums[1]}};
  }

  TW_INLINE void stream_from(const TermPlanes& planes)
    requires kPresplit
  {
    planes_ = &planes;
  }

  TW_INLINE void stream_terms(const View& terms)
    requires kOwnsKeys
  {
    terms_ = &terms;
  }
  [[nodiscard]] TW_INLINE ShiftAndDelta streamed_terms(int r) const {
    return scratch_.terms[terms_buffer_][Unit::first_column() + Scores::row_offset(r)];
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
    return !Gemm::kResident && column + kWidth < larger(size_of(0), size_of(1)) ? column + kWidth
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
    for (int t = 0; t < 2 && Gemm::kResident; ++t)
      gemm_.read(held_[t], t, own_operand(t), {0, size_of(t)});
  }

  [[nodiscard]] TW_INLINE const View& streamed_tensor(int t) const {
    return kPresplit ? planes_->tensors[t] : tensor(!kOwnsKeys, t);
  }
  [[nodiscard]] TW_INLINE Operand streamed_operand(int t, int first) const {
    return {streamed_tensor(t), streamed_, first};
  }

  // Every thread reads the terms of some row, which needs no branch.
  [[nodiscard]] TW_INLINE int terms_row() const { return gemm_.rank() % kStreamed; }

  TW_INLINE void move_to(int first) {
    TW_UNROLL
    for (int t = 0; t < 2; ++t) cursors_[t].move(streamed_tensor(t), first - fetched_);
    if constexpr (kOwnsKeys) terms_cursor_ += first - fetched_;
    fetched_ = first;
  }

  TW_INLINE void refetch(int first) {
    gemm_.stream.discard();
    move_to(first);
    fetch(next_column(first_column_), /*is_regular=*/false);
  }

  // From the tile at fetched_.
  TW_INLINE void fetch(int column, bool is_regular) {
    TW_UNROLL
    for (int i = 0; i < 2 * Gemm::kPlanes; ++i) {
      const int t = i / Gemm::kPlanes;
      const Operand operand = streamed_operand(t, fetched_);
      if (kPresplit || is_regular) {
        const int term_offset = i % Gemm::kPlanes * TermPlanes::kGroup;
        gemm_.stream.fetch(i, operand, {column, size_of(t)}, {cursors_[t].first + term_offset});
      } else {
        gemm_.stream.fetch(i, operand, {column, size_of(t)});
      }
    }
    if constexpr (kOwnsKeys) {
      fetched_terms_ = {-kInfinity<float>, 0};
      if (streamed_.is_live(fetched_ + terms_row()))
        fetched_terms_ = *reinterpret_cast<const ShiftAndDelta*>(terms_cursor_);
    }
  }

  Gemm gemm_;
  Scratch& scratch_;
  const TypedProblem<float>& problem_;
  int first_column_;
  Block own_, streamed_;
  bool is_regular_ = false;  // Of both streamed tensors.
  typename Gemm::Stream::Cursor cursors_[2]{};
  const RowTerms<float>* terms_cursor_ = nullptr;
  int first_row_ = 0;  // With kOwnsKeys: of the staged query tile.
  int fetched_ = 0;    // The first row of the tile that is in flight, where the cursors are.
  const TermPlanes* planes_ = nullptr;
  const View* terms_ = nullptr;
  ShiftAndDelta fetched_terms_{};  // Of one row of that tile.
  int terms_buffer_ = 0;
  typename Gemm::Own held_[2];
  typename Gemm::Output gradients_[kOwnsKeys ? 2 : 1];
};

}  // namespace tw::kokkos
