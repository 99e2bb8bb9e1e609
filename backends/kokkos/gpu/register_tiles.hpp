// The ForwardTiles for a GPU's ordinary cores. Each thread has a tile of the scores and of the
// output in its registers, and nothing stays in the scratch from one GEMM to the next.
#pragma once

#include "core/forward.hpp"
#include "kokkos/gpu/register_gemm.hpp"

namespace tw::kokkos {

// For decoding kRows is 1, which lets each group of threads have a head of its own.
template <class ElementType, class Team, class Lanes, int kGroups, int kColumns,
          int kRows = 32 / sizeof(RealOf<ElementType>)>
class RegisterTiles {
 public:
  using Element = ElementType;
  using Real = RealOf<Element>;
  static constexpr int kWidth = kColumns;
  static constexpr int kTeamsPerSm = 2;
  using Gemm = RegisterGemm<Element, Team, Lanes, kGroups, kRows, 4, kWidth>;
  using Scores = typename Gemm::Scores;
  using Scratch = typename Gemm::Scratch;
  static constexpr int kThreads = Gemm::kThreads;
  static constexpr int kQueryTile = Gemm::kQueryTile;
  static constexpr int kKeyTile = Gemm::kKeyTile;
  static constexpr int kMostBlocks = 1;
  static constexpr int kTilesPerPromotion = 2;  // Each key is a separate addition to the output.

  TW_INLINE RegisterTiles(const Team& team, const Problem& problem, int first_column,
                          Scratch& scratch)
      : gemm_(team, scratch), problem_(problem), first_column_(first_column) {}

  [[nodiscard]] TW_INLINE static bool interrupted() { return false; }
  TW_INLINE void start(const Block& rows) { rows_ = rows; }

  TW_INLINE void stage(const Block& all_keys, Interval keys) {
    keys_ = all_keys;
    keys_.live = keys;
  }

  [[nodiscard]] TW_INLINE static int blocks() { return 1; }
  [[nodiscard]] TW_INLINE Interval rows_of(int /*block*/) const {
    return rows_.tokens_of(rows_.owned);
  }

  [[nodiscard]] TW_INLINE bool writes_lse() const {
    return gemm_.lane() == 0 && first_column_ == 0 && gemm_.group() < rows_.owned.size();
  }

  [[nodiscard]] TW_INLINE TileCoord coord(int /*block*/, int key) const {
    return rows_.coord(rows_.owned.begin + gemm_.group(), key + gemm_.lane());
  }

  // Scores always span a whole tile. The keys that were not staged read as zeros.
  [[nodiscard]] TW_INLINE static Interval span_of(Interval keys) { return Gemm::span_of(keys); }

  [[nodiscard]] TW_INLINE Scores qk_gemm(int /*block*/, Interval keys) const {
    return gemm_.dot({problem_.q, rows_, rows_.owned.begin, problem_.type == DType::kFloat8E4M3},
                     cached(problem_.k, keys), problem_.head_size);
  }

  TW_INLINE void pv_gemm(int /*block*/, Interval keys, Scores& weights,
                         const PerRow<Scores>& rescale) {
    scale_rows(output_, rescale);
    gemm_.add_weighted(output_, weights, cached(problem_.v, keys), columns());
  }

  [[nodiscard]] TW_INLINE typename Gemm::Output& output(int /*block*/) { return output_; }
  [[nodiscard]] TW_INLINE typename Gemm::Output& second_level(int /*block*/) { return high_; }

  TW_INLINE void store(int /*block*/, const Destination& to) {
    gemm_.store(to.tensor, to.type, to.rows, columns(), output_);
  }

 private:
  [[nodiscard]] TW_INLINE Operand cached(const View& tensor, Interval keys) const {
    return {tensor, keys_, span_of(keys).begin, problem_.kv_type == DType::kFloat8E4M3};
  }

  [[nodiscard]] TW_INLINE Interval columns() const { return {first_column_, problem_.value_size}; }

  Gemm gemm_;
  const Problem& problem_;
  int first_column_;
  Block rows_, keys_;
  typename Gemm::Output output_{};
  typename Gemm::Output high_{};
};

}  // namespace tw::kokkos
