// The tiles of forward.hpp for a GPU. Each thread has a tile of the scores and of the output in its
// registers, and nothing stays in the scratch from one product to the next.
#pragma once

#include "core/forward.hpp"
#include "kokkos/register_product.hpp"

namespace tw::kokkos {

// A team computes kWidth columns of the output; wider values take several teams. For decoding
// kRows is 1, which lets each group of threads have a head of its own.
template <class ElementType, class Team, class Lanes, int kGroups, int kWidth,
          int kRows = 32 / sizeof(RealOf<ElementType>)>
class RegisterTiles {
 public:
  using Element = ElementType;
  using Real = RealOf<Element>;
  using Product = RegisterProduct<Element, Team, Lanes, kGroups, kRows, 4, kWidth>;
  using Scores = typename Product::Scores;
  using Scratch = typename Product::Scratch;
  static constexpr int kThreads = Product::kThreads;
  static constexpr int kQueryTile = Product::kRowTile;
  static constexpr int kKeyTile = Product::kKeyTile;
  static constexpr int kMostBlocks = 1;

  TW_INLINE RegisterTiles(const Team& team, const Problem& problem, int first_column,
                          Scratch& scratch)
      : product_(team, scratch), problem_(problem), first_column_(first_column) {}

  [[nodiscard]] TW_INLINE static int tile_rows() { return kQueryTile; }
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
    return product_.lane() == 0 && first_column_ == 0;
  }

  [[nodiscard]] TW_INLINE Corner corner(int /*block*/, int key) const {
    return rows_.corner(rows_.owned.begin + product_.group(), key + product_.lane());
  }

  // Scores always span a whole tile. The keys that were not staged read as zeros.
  [[nodiscard]] TW_INLINE static Interval span_of(Interval keys) { return Product::span_of(keys); }

  [[nodiscard]] TW_INLINE Scores multiply_keys(int /*block*/, Interval keys) const {
    return product_.dot({problem_.q, rows_, rows_.owned.begin}, cached(problem_.k, keys),
                        problem_.head_size);
  }

  TW_INLINE void accumulate_values(int /*block*/, Interval keys, Scores& weights,
                                   const PerRow<Scores>& rescale) {
    scale_rows(output_, rescale);
    product_.add_weighted(output_, weights, cached(problem_.v, keys), columns());
  }

  TW_INLINE void store(int /*block*/, const PerRow<Scores>& factors, const Destination& to) {
    normalise(output_, factors);
    product_.store(to.tensor, to.type, to.rows, columns(), output_);
  }

 private:
  [[nodiscard]] TW_INLINE Operand cached(const View& tensor, Interval keys) const {
    return {tensor, keys_, span_of(keys).begin, problem_.kv_type == DType::kFloat8E4M3};
  }

  [[nodiscard]] TW_INLINE Interval columns() const { return {first_column_, problem_.value_size}; }

  Product product_;
  const Problem& problem_;
  int first_column_;
  Block rows_, keys_;
  typename Product::Output output_{};
};

}  // namespace tw::kokkos
