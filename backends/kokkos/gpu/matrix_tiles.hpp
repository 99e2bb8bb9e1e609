// The ForwardTiles for matrix cores. The warps own query rows, so P goes from the accumulator of Q
// K to an operand of P V in their registers. The panels of a key tile are those of K, and then of
// V.
#pragma once

#include "core/forward.hpp"
#include "kokkos/gpu/matrix_gemm.hpp"

namespace tw::kokkos {

template <MatrixUnit Unit, class ElementType, class Team, MatrixShape kShape>
class MatrixTiles {
  using Gemm = MatrixGemm<Unit, ElementType, Team, kShape, 1>;
  static constexpr int kPanel = kShape.panel_columns;

 public:
  using Element = ElementType;
  using Real = float;
  using Scores = typename Gemm::Scores;
  using Scratch = typename Gemm::Scratch;
  static constexpr int kThreads = kShape.threads;
  static constexpr int kTeamsPerSm = kShape.teams_per_sm;
  static constexpr int kWidth = kShape.width;
  static constexpr int kQueryTile = Gemm::kOwnRows;
  static constexpr int kKeyTile = Gemm::kStreamedRows;
  static constexpr int kMostBlocks = 1;
  static constexpr int kTilesPerPromotion = 32;

  TW_INLINE MatrixTiles(const Team& team, const Problem& problem, int first_column,
                        Scratch& scratch)
      : gemm_(team, scratch),
        problem_(problem),
        first_column_(kShape.resident ? 0 : first_column) {}

  [[nodiscard]] TW_INLINE static bool interrupted() { return false; }

  TW_INLINE void start(const Block& rows) {
    rows_ = rows;
    if constexpr (kShape.resident) gemm_.read(queries_, queries(), {0, problem_.head_size});
  }

  // Most tiles follow the last, so the first panel of that one has been fetched already. A tile
  // lies in one cell of a block mask, so its keys are all that the cache has there.
  TW_INLINE void stage(const Block& cache, Interval keys) {
    cache_ = cache;
    first_key_ = span_of(keys).begin;
    if (TW_RARELY(fetched_key_ != first_key_)) fetch_keys(first_key_);
  }

  [[nodiscard]] TW_INLINE static int blocks() { return 1; }
  [[nodiscard]] TW_INLINE Interval rows_of(int /*block*/) const {
    return rows_.tokens_of(rows_.owned);
  }
  [[nodiscard]] TW_INLINE bool writes_lse() const {
    return Unit::first_column() == 0 && first_column_ == 0 &&
           (!kShape.gqa_packed || gemm_.first_row() < rows_.owned.size());
  }
  [[nodiscard]] TW_INLINE TileCoord coord(int /*block*/, int key) const {
    return rows_.coord(rows_.owned.begin + gemm_.first_row(), key + Unit::first_column());
  }
  [[nodiscard]] TW_INLINE static Interval span_of(Interval keys) {
    return Interval{0, kKeyTile} + (keys.begin & -kKeyTile);
  }

  [[nodiscard]] TW_INLINE Scores qk_gemm(int /*block*/, Interval /*keys*/) {
    const int size = problem_.head_size;
    Scores scores{};
    TW_NO_UNROLL
    for (int column = 0; column < (kShape.resident ? 1 : size); column += kPanel) {
      const bool is_last = kShape.resident || column + kPanel >= size;
      gemm_.advance([&]() TW_LAMBDA {
        fetch(is_last ? problem_.v : problem_.k, first_key_,
              is_last ? value_columns() : Interval{column + kPanel, size});
      });
      if (has_rows()) gemm_.dot(scores, queries_, queries(), 0, {column, size});
    }
    return scores;
  }

  TW_INLINE void pv_gemm(int /*block*/, Interval /*keys*/, Scores& weights,
                         const PerRow<Scores>& rescale) {
    bool rescales = false;
    for_each_row<Scores>([&](int r) TW_LAMBDA { rescales |= rescale[r] != 1; });
    if (TW_RARELY(Scores::any(rescales))) scale_rows(output_, rescale);
    TW_UNROLL
    for (int panel = 0; panel < kWidth / kPanel; ++panel) {
      const Interval columns{first_column_ + panel * kPanel, problem_.value_size};
      const bool is_last = panel + 1 == kWidth / kPanel || columns.size() <= kPanel;
      gemm_.advance([&]() TW_LAMBDA {
        if (is_last) return fetch_keys(first_key_ + kKeyTile);
        fetch(problem_.v, first_key_, {columns.begin + kPanel, columns.end});
      });
      if (has_rows()) gemm_.weigh(output_, panel, weights, 0, columns.size());
      if (is_last) return;
    }
  }

  [[nodiscard]] TW_INLINE typename Gemm::Output& output(int /*block*/) { return output_; }
  [[nodiscard]] TW_INLINE typename Gemm::Output& second_level(int /*block*/) { return high_; }

  TW_INLINE void store(int /*block*/, const Destination& to) {
    gemm_.store(to, value_columns(), output_);
  }

 private:
  static_assert(kCellSide % kKeyTile == 0);

  // In decoding, most warps only help to stream the cache.
  [[nodiscard]] TW_INLINE bool has_rows() const {
    return !kShape.gqa_packed || gemm_.warp_row() < rows_.owned.size();
  }
  [[nodiscard]] TW_INLINE Interval value_columns() const {
    return {first_column_, problem_.value_size};
  }
  [[nodiscard]] TW_INLINE Operand queries() const {
    return {problem_.q, rows_, rows_.owned.begin, problem_.type == DType::kFloat8E4M3};
  }

  TW_INLINE void fetch(const View& tensor, int first_key, Interval columns) {
    gemm_.fetch(0, {tensor, cache_, first_key, problem_.kv_type == DType::kFloat8E4M3}, columns);
  }
  TW_INLINE void fetch_keys(int first_key) {
    fetched_key_ = first_key;
    fetch(problem_.k, first_key, {0, problem_.head_size});
  }

  Gemm gemm_;
  const Problem& problem_;
  int first_column_;
  Block rows_, cache_;
  int first_key_ = 0;
  int fetched_key_ = -1;
  typename Gemm::Own queries_;
  typename Gemm::Output output_{};
  typename Gemm::Output high_{};
};

}  // namespace tw::kokkos
