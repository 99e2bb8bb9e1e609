// The tiles of backward.hpp for a GPU. Each thread has tiles of P and dS in its registers, and of
// whichever sums its stage makes.
//
// Tiles of scores are square, so the products for dK and dV are the one for dQ with its weights
// transposed on their way through the scratch. Teams cannot safely wait for each other here, so dQ
// has a stage of its own.
#pragma once

#include "core/backward.hpp"
#include "kokkos/register_product.hpp"

namespace tw::kokkos {

// A team computes kWidth columns of each gradient; wider heads take several teams.
template <class ElementType, class Team, class Lanes>
class RegisterGradientTiles {
 public:
  using Element = ElementType;
  using Real = RealOf<Element>;
  static constexpr int kLanes = Lanes::kLanes;
  static constexpr int kGroups = kLanes;

 private:
  // The columns are a few panels, so that one kernel serves narrow heads without waste.
  static constexpr int kPanel = 4 * kLanes;
  static constexpr int kPanels = 2;
  static constexpr int kSide = 16 / sizeof(Real);
  using Product = RegisterProduct<Element, Team, Lanes, kGroups, kSide, kSide, kPanel>;

 public:
  using Scores = typename Product::Scores;
  using Scratch = typename Product::Scratch;
  static constexpr int kThreads = Product::kThreads;
  static constexpr int kRowTile = Product::kRowTile;
  static constexpr int kKeyTile = Product::kKeyTile;
  static constexpr int kWidth = kPanels * kPanel;
  static constexpr bool kSharesQueries = false;

  TW_INLINE RegisterGradientTiles(const Team& team, const TypedProblem<Real>& problem,
                                  int first_column, Scratch& scratch)
      : product_(team, scratch), problem_(problem), first_column_(first_column) {}

  [[nodiscard]] TW_INLINE static int block_keys() { return kKeyTile; }
  [[nodiscard]] TW_INLINE int group() const { return product_.group(); }
  [[nodiscard]] TW_INLINE int lane() const { return product_.lane(); }
  TW_INLINE void barrier() const { product_.barrier(); }

  // The sum of term(i) for i < count.
  template <class Term>
  [[nodiscard]] TW_INLINE Real sum_in_group(int count, Term term) const {
    Real sum = 0;
    for (int i = lane(); i < count; i += kLanes) sum += term(i);
    return Scores::sum_across_row(sum);
  }

  TW_INLINE void stage_keys(const Block& keys) { keys_ = keys; }
  TW_INLINE void stage_rows(const Block& rows) { rows_ = rows; }

  // The keys that the next two give scores for.
  [[nodiscard]] TW_INLINE static Interval span_of(Interval keys) { return Product::span_of(keys); }

  [[nodiscard]] TW_INLINE Scores multiply_keys(Interval keys) const {
    return product_.dot(rows_of(problem_.q), keys_of(problem_.k, keys), problem_.head_size);
  }

  [[nodiscard]] TW_INLINE Scores multiply_values(Interval keys) const {
    return product_.dot(rows_of(problem_.d.out), keys_of(problem_.v, keys), problem_.value_size);
  }

  TW_INLINE void clear_keys() { d_k_ = d_v_ = {}; }

  TW_INLINE void add_to_keys(Interval /*keys*/, Scores& weights, Scores& gradients) {
    add<true>(d_v_, weights, rows_of(problem_.d.out), problem_.value_size);
    add<true>(d_k_, gradients, rows_of(problem_.q), problem_.head_size);
  }

  TW_INLINE void store_keys() {
    store(problem_.d.k, keys_, problem_.head_size, d_k_, problem_.typed_scale);
    store(problem_.d.v, keys_, problem_.value_size, d_v_, problem_.dropout_gain);
  }

  TW_INLINE void clear_queries() { d_q_ = {}; }

  TW_INLINE void add_to_queries(Interval keys, Scores& gradients) {
    add<false>(d_q_, gradients, keys_of(problem_.k, keys), problem_.head_size);
  }

  TW_INLINE void store_queries() {
    store(problem_.d.q, rows_, problem_.head_size, d_q_, problem_.typed_scale);
  }

  TW_INLINE void clear_board() { board_ = {}; }

  TW_INLINE void add_to_board(Interval /*keys*/, Scores& gradients) {
    for_each_element(gradients, [&](Real x, int r, int c) TW_LAMBDA { board_(r, c) += x; });
  }

  TW_INLINE void post_board() {
    barrier();  // Nobody still reads the scratch.
    product_.post(board_);
    barrier();  // The board is whole.
  }

  [[nodiscard]] TW_INLINE Real& board(int row, int key) const { return product_.posted(row, key); }

 private:
  using Output = typename Product::Output;

  struct Sums {
    Output panels[kPanels];
  };

  [[nodiscard]] TW_INLINE Operand rows_of(const View& tensor) const {
    return {tensor, rows_, rows_.owned.begin};
  }

  [[nodiscard]] TW_INLINE Operand keys_of(const View& tensor, Interval keys) const {
    return {tensor, keys_, span_of(keys).begin};
  }

  // Calls visit(panel, columns) for those that a head of this size reaches.
  template <class Visit>
  TW_INLINE void for_each_panel(Sums& sums, int size, Visit visit) const {
    TW_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      const Interval columns{first_column_ + panel * kPanel, size};
      if (!columns.empty()) visit(sums.panels[panel], columns);
    }
  }

  template <bool kTransposed>
  TW_INLINE void add(Sums& sums, Scores& weights, const Operand& values, int size) const {
    for_each_panel(sums, size, [&](Output& panel, Interval columns) TW_LAMBDA {
      // Each tile starts a new chain of additions: a key's can run over every row of many heads.
      Output tile{};
      product_.template add_weighted<kTransposed>(tile, weights, values, columns);
      for_each_element(panel, [&](Real& sum, int r, int c) TW_LAMBDA { sum += tile(r, c); });
    });
  }

  TW_INLINE void store(const View& tensor, const Block& block, int size, Sums& sums,
                       Real factor) const {
    for_each_panel(sums, size, [&](Output& panel, Interval columns) TW_LAMBDA {
      product_.store(tensor, problem_.d.type, block, columns, panel, factor);
    });
  }

  Product product_;
  const TypedProblem<Real>& problem_;
  int first_column_;
  Block rows_, keys_;
  Sums d_q_{}, d_k_{}, d_v_{};  // A stage's kernel keeps only those that it uses.
  Scores board_{};
};

}  // namespace tw::kokkos
