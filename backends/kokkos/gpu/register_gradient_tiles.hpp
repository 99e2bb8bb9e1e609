// The tiles of every backward stage, for a GPU's ordinary cores. Each thread has tiles of P and dS
// in its registers, and of whichever gradients its stage computes.
//
// Tiles of scores are square, so the GEMMs for dK and dV are the one for dQ with its weights
// transposed on their way through the scratch. Teams cannot safely wait for each other here, so dQ
// has a stage of its own.
#pragma once

#include "core/backward.hpp"
#include "kokkos/algorithm/tiles.hpp"
#include "kokkos/gpu/register_gemm.hpp"

namespace tw::kokkos {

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
  using Gemm = RegisterGemm<Element, Team, Lanes, kGroups, kSide, kSide, kPanel>;

 public:
  using Scores = typename Gemm::Scores;
  using Scratch = typename Gemm::Scratch;
  static constexpr int kThreads = Gemm::kThreads;
  static constexpr int kQueryTile = Gemm::kQueryTile;
  static constexpr int kKeyTile = Gemm::kKeyTile;
  static constexpr int kWidth = kPanels * kPanel;
  static constexpr int kTeamsPerSm = 1;
  static constexpr bool kReducesDq = false;

  TW_INLINE RegisterGradientTiles(const Team& team, const TypedProblem<Real>& problem,
                                  int first_column, Scratch& scratch)
      : gemm_(team, scratch), problem_(problem), first_column_(first_column) {}

  [[nodiscard]] TW_INLINE static bool interrupted() { return false; }
  [[nodiscard]] TW_INLINE static int block_keys() { return kKeyTile; }
  [[nodiscard]] TW_INLINE int group() const { return gemm_.group(); }
  [[nodiscard]] TW_INLINE int lane() const { return gemm_.lane(); }
  [[nodiscard]] TW_INLINE ScorePlace first_score() const { return {group(), lane()}; }
  TW_INLINE void barrier() const { gemm_.barrier(); }

  // The sum of term(i) for i < count.
  template <class Term>
  [[nodiscard]] TW_INLINE Real sum_in_group(int count, Term term) const {
    Real sum = 0;
    for (int i = lane(); i < count; i += kLanes) sum += term(i);
    return Scores::sum_across_row(sum);
  }

  TW_INLINE void stage_keys(const Block& keys) { keys_ = keys; }
  TW_INLINE void stage_rows(const Block& rows) { rows_ = rows; }

  [[nodiscard]] TW_INLINE static Interval span_of(Interval keys) { return Gemm::span_of(keys); }

  [[nodiscard]] TW_INLINE ScorePair<Scores> score_gemms(Interval keys) const {
    return {gemm_.dot(rows_of(problem_.q), keys_of(problem_.k, keys), problem_.head_size),
            gemm_.dot(rows_of(problem_.d.out), keys_of(problem_.v, keys), problem_.value_size)};
  }

  TW_INLINE void clear_dkdv() { d_k_ = d_v_ = {}; }

  TW_INLINE void dkdv_gemms(Interval /*keys*/, Scores& weights, Scores& gradients) {
    add<true>(d_v_, weights, rows_of(problem_.d.out), problem_.value_size);
    add<true>(d_k_, gradients, rows_of(problem_.q), problem_.head_size);
  }

  TW_INLINE void store_dkdv(const Block& keys) {
    store(problem_.d.k, keys, problem_.head_size, d_k_, problem_.typed_scale);
    store(problem_.d.v, keys, problem_.value_size, d_v_, problem_.dropout_gain);
  }

  TW_INLINE void clear_dq() { d_q_ = {}; }

  TW_INLINE void dq_gemm(Interval keys, Scores& gradients) {
    add<false>(d_q_, gradients, keys_of(problem_.k, keys), problem_.head_size);
  }

  TW_INLINE void store_dq() {
    store(problem_.d.q, rows_, problem_.head_size, d_q_, problem_.typed_scale);
  }

  TW_INLINE void clear_d_bias() { d_bias_ = {}; }

  TW_INLINE void add_to_d_bias(Interval /*keys*/, Scores& gradients) {
    for_each_element(gradients, [&](Real x, int r, int c) TW_LAMBDA { d_bias_(r, c) += x; });
  }

  TW_INLINE void publish_d_bias() {
    barrier();  // No thread still reads the scratch.
    gemm_.post(d_bias_);
    barrier();  // Every thread has stored its part.
  }

  [[nodiscard]] TW_INLINE Real& team_tile(int row, int key) const { return gemm_.posted(row, key); }

 private:
  using Output = typename Gemm::Output;

  struct Gradient {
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
  TW_INLINE void for_each_panel(Gradient& gradient, int size, Visit visit) const {
    TW_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      const Interval columns{first_column_ + panel * kPanel, size};
      if (!columns.empty()) visit(gradient.panels[panel], columns);
    }
  }

  template <bool kTransposed>
  TW_INLINE void add(Gradient& gradient, Scores& weights, const Operand& values, int size) const {
    for_each_panel(gradient, size, [&](Output& panel, Interval columns) TW_LAMBDA {
      // Each tile starts a new chain of additions: a key's can run over every row of many heads.
      Output tile{};
      gemm_.template add_weighted<kTransposed>(tile, weights, values, columns);
      for_each_element(panel, [&](Real& sum, int r, int c) TW_LAMBDA { sum += tile(r, c); });
    });
  }

  TW_INLINE void store(const View& tensor, const Block& block, int size, Gradient& gradient,
                       Real factor) const {
    for_each_panel(gradient, size, [&](Output& panel, Interval columns) TW_LAMBDA {
      gemm_.store(tensor, problem_.d.type, block, columns, panel, factor);
    });
  }

  Gemm gemm_;
  const TypedProblem<Real>& problem_;
  int first_column_;
  Block rows_, keys_;
  Gradient d_q_{}, d_k_{}, d_v_{};  // A stage's kernel keeps only those that it uses.
  Scores d_bias_{};
};

}  // namespace tw::kokkos
