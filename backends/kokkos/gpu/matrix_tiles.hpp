// The ForwardTiles for matrix cores. The warps own query rows, so P stays in their registers
// between the two GEMMs. A key tile streams the panels of K, and then those of V.
#pragma once

#include "core/forward.hpp"
#include "kokkos/gpu/matrix_gemm.hpp"

namespace tw::kokkos {

template <MatrixUnit Unit, class ElementType, class Launcher, const MatrixShape& kShape>
class MatrixTiles {
  using Gemm = MatrixGemm<Unit, ElementType, Launcher, kShape, 1>;
  static constexpr int kPanel = kShape.panel_columns;

 public:
  using Element = ElementType;
  using Real = float;
  using Scores = typename Gemm::Scores;
  using Scratch = typename Gemm::Scratch;
  static constexpr bool kFits = Gemm::kFits;
  static constexpr int kThreads = kShape.threads;
  static constexpr int kTeamsPerSm = kShape.teams_per_sm;
  static constexpr int kWidth = kShape.width;
  static constexpr int kQueryTile = Gemm::kOwnRows;
  static constexpr int kKeyTile = Gemm::kStreamedRows;
  static constexpr int kMostBlocks = 1;
  static constexpr int kTilesPerPromotion = 32;

  TW_INLINE MatrixTiles(const typename Launcher::Team& team, const Problem& problem,
                        int first_column, Scratch& scratch)
      : gemm_(team, scratch),
        problem_(problem),
        first_column_(Gemm::kResident ? 0 : first_column) {}

  [[nodiscard]] TW_INLINE static bool interrupted() { return false; }

  TW_INLINE void start(const Block& rows) {
    rows_ = rows;
    if constexpr (Gemm::kResident) gemm_.read(queries_, 0, queries(), {0, problem_.head_size});
  }

  TW_INLINE void begin_walk(const Block& cache, int first_key) {
    cache_ = cache;
    // A vote, so that the compiler keeps the answer rather than working it out for each tile.
    is_regular_ =
        !Scores::any(!Gemm::Stream::is_regular(cached(/*of_keys=*/true, 0), problem_.head_size) ||
                     !Gemm::Stream::is_regular(cached(/*of_keys=*/false, 0), problem_.value_size));
    fetched_key_ = first_key - 1;  // No tile starts there.
    key_cursor_ = gemm_.stream.cursor_at(cached(/*of_keys=*/true, fetched_key_));
    value_cursor_ = gemm_.stream.cursor_at(cached(/*of_keys=*/false, fetched_key_));
  }

  // Most tiles follow the last, so the first panel of that one has been fetched already. A tile
  // lies in one cell of a block mask, so its keys are all that the cache has there.
  TW_INLINE void stage(const Block& /*cache*/, Interval keys) {
    const int first_key = span_of(keys).begin;
    if (TW_RARELY(fetched_key_ != first_key)) {
      gemm_.stream.discard();
      move_to(first_key);
      fetch(/*of_keys=*/true, key_columns(0), /*is_regular=*/false);
    }
  }

  [[nodiscard]] TW_INLINE static int blocks() { return 1; }
  [[nodiscard]] TW_INLINE Interval rows_of(int /*block*/) const {
    return rows_.tokens_of(rows_.owned);
  }
  [[nodiscard]] TW_INLINE bool writes_lse() const {
    return Unit::first_column() == 0 && first_column_ + gemm_.warp_column() == 0 &&
           (!Gemm::kGqaPacked || gemm_.first_row() < rows_.owned.size());
  }
  [[nodiscard]] TW_INLINE TileCoord coord(int /*block*/, int key) const {
    return rows_.coord(rows_.owned.begin + gemm_.first_row(), key + Unit::first_column());
  }
  [[nodiscard]] TW_INLINE static Interval span_of(Interval keys) {
    return Interval{0, kKeyTile} + (keys.begin & -kKeyTile);
  }

  // It ends by advancing to V, so that no barrier parts the exponentials from P V.
  [[nodiscard]] TW_INLINE Scores qk_gemm(int /*block*/, Interval /*keys*/) {
    const int size = problem_.head_size;
    Scores scores{};
    TW_NO_UNROLL
    for (int column = 0; column < (Gemm::kResident ? 1 : size); column += kPanel) {
      const bool is_last = Gemm::kResident || column + kPanel >= size;
      gemm_.stream.advance(is_regular_, [&](bool is_regular) TW_LAMBDA {
        fetch(/*of_keys=*/!is_last, is_last ? value_columns(0) : key_columns(column + kPanel),
              is_regular);
      });
      if (!has_rows()) continue;
      if constexpr (Gemm::kResident) {
        gemm_.dot(&scores, &queries_);
      } else {
        gemm_.dot(scores, queries(), 0, {column, size});
      }
    }
    gemm_.post_parts(&scores);
    advance_to_values(0);
    gemm_.sum_parts(&scores);
    return scores;
  }

  TW_INLINE void rescale(int /*block*/, const PerRow<Scores>& factors) {
    bool rescales = Scores::kLazyRescale;  // Then this is rarely called at all.
    for_each_row<Scores>([&](int r) TW_LAMBDA { rescales |= factors[r] != 1; });
    if (Scores::kLazyRescale || TW_RARELY(Scores::any(rescales))) scale_rows(output_, factors);
  }

  TW_INLINE void pv_gemm(int /*block*/, Interval /*keys*/, Scores& weights) {
    TW_UNROLL
    for (int panel = 0; panel < kWidth / kPanel; ++panel) {
      if (panel != 0) advance_to_values(panel);
      if (has_rows()) gemm_.weigh(output_, panel, weights, 0, value_columns(panel).size());
      if (is_last_of_values(panel)) return;
    }
  }

  [[nodiscard]] TW_INLINE typename Gemm::Output& output(int /*block*/) { return output_; }

  TW_INLINE void store(int /*block*/, const Destination& to) {
    gemm_.store(to, value_columns(0), output_);
  }

 private:
  static_assert(kCellSide % kKeyTile == 0);

  TW_INLINE static bool is_float8(DType type) { return type == DType::kFloat8E4M3; }

  // In decoding, most warps only help to stream the cache.
  [[nodiscard]] TW_INLINE bool has_rows() const {
    return !Gemm::kGqaPacked || gemm_.warp_row() < rows_.owned.size();
  }
  [[nodiscard]] TW_INLINE Interval key_columns(int first) const {
    return {first, problem_.head_size};
  }
  [[nodiscard]] TW_INLINE Interval value_columns(int panel) const {
    return {first_column_ + panel * kPanel, problem_.value_size};
  }
  [[nodiscard]] TW_INLINE bool is_last_of_values(int panel) const {
    return panel + 1 == kWidth / kPanel || value_columns(panel).size() <= kPanel;
  }
  [[nodiscard]] TW_INLINE Operand queries() const {
    return {problem_.q, rows_, rows_.owned.begin, is_float8(problem_.type)};
  }

  [[nodiscard]] TW_INLINE Operand cached(bool of_keys, int first_key) const {
    return {of_keys ? problem_.k : problem_.v, cache_, first_key, is_float8(problem_.kv_type)};
  }

  // From the tile at fetched_key_.
  TW_INLINE void fetch(bool of_keys, Interval columns, bool is_regular) {
    const Operand operand = cached(of_keys, fetched_key_);
    if (!is_regular) return gemm_.stream.fetch(0, operand, columns);
    gemm_.stream.fetch(0, operand, columns, {of_keys ? key_cursor_.first : value_cursor_.first});
  }

  TW_INLINE void move_to(int first_key) {
    key_cursor_.move(problem_.k, first_key - fetched_key_);
    value_cursor_.move(problem_.v, first_key - fetched_key_);
    fetched_key_ = first_key;
  }

  TW_INLINE void advance_to_values(int panel) {
    const bool is_last = is_last_of_values(panel);
    if (is_last) move_to(fetched_key_ + kKeyTile);
    gemm_.stream.advance(is_regular_, [&](bool is_regular) TW_LAMBDA {
      fetch(/*of_keys=*/is_last, is_last ? key_columns(0) : value_columns(panel + 1), is_regular);
    });
  }

  Gemm gemm_;
  const Problem& problem_;
  int first_column_;
  Block rows_, cache_;
  bool is_regular_ = false;  // Of both k and v.
  int fetched_key_ = 0;      // The first of the tile that is in flight, where the cursors are.
  typename Gemm::Stream::Cursor key_cursor_{}, value_cursor_{};
  typename Gemm::Own queries_;
  typename Gemm::Output output_{};
};

}  // namespace tw::kokkos
