// The stages of backward.hpp as leagues of teams, for a GPU.
#pragma once

#include "kokkos/backward.hpp"

namespace tw::kokkos {

// Calls visit(stage), with the stage as a constant, in the order in which they must run.
template <class Visit>
void for_each_stage(Visit visit) {
  visit(std::integral_constant<Stage, Stage::kRows>{});
  visit(std::integral_constant<Stage, Stage::kKeys>{});
  visit(std::integral_constant<Stage, Stage::kQueries>{});
  visit(std::integral_constant<Stage, Stage::kBias>{});
  visit(std::integral_constant<Stage, Stage::kSinks>{});
}

template <class Tiles>
class GradientStages {
 public:
  using Real = typename Tiles::Real;

  static std::size_t workspace_bytes(const Problem& problem) {
    return entries_for_rows(problem) * sizeof(RowTerms<Real>);
  }

  GradientStages(const Problem& problem, void* workspace, int workers)
      : problem_(problem),
        terms_(array_for_rows(problem, workspace)),
        rows_(problem, Tiles::kRowTile, workers),
        keys_(problem, Tiles::kKeyTile, workers),
        bias_(problem, Tiles::kRowTile, Tiles::kKeyTile) {}

  [[nodiscard]] std::int64_t teams(Stage stage) const {
    if (stage == Stage::kSinks) return problem_.d.sinks ? problem_.heads : 0;
    if (stage == Stage::kBias) return bias_.size();
    return slices(stage) * (stage == Stage::kKeys ? keys_.count(problem_, Tiles::kKeyTile)
                                                  : rows_.count(problem_, Tiles::kRowTile));
  }

  template <Stage kStage, class Team>
  TW_INLINE void run(const Team& team, unsigned rank, typename Tiles::Scratch& scratch) const {
    const unsigned index = rank / slices(kStage);
    Tiles tiles(team, problem_, static_cast<int>(rank % slices(kStage)) * Tiles::kWidth, scratch);
    Backward<Tiles> backward(tiles, problem_, terms_);
    if constexpr (kStage == Stage::kRows) backward.prepare_rows(rows_[index]);
    if constexpr (kStage == Stage::kKeys) backward.sum_for_keys(keys_[index]);
    if constexpr (kStage == Stage::kQueries) backward.sum_for_queries(rows_[index]);
    if constexpr (kStage == Stage::kBias) backward.sum_for_bias(bias_[index]);
    if constexpr (kStage == Stage::kSinks) backward.sum_for_sink(static_cast<int>(index));
  }

 private:
  // How many teams share a tile, each with some of its columns.
  [[nodiscard]] TW_INLINE int slices(Stage stage) const {
    if (stage == Stage::kKeys)
      return ceil_div(larger(problem_.head_size, problem_.value_size), Tiles::kWidth);
    return stage == Stage::kQueries ? ceil_div(problem_.head_size, Tiles::kWidth) : 1;
  }

  TypedProblem<Real> problem_;
  View terms_;
  Schedule<unsigned> rows_;
  KeySchedule<unsigned> keys_;
  BiasTiling bias_;
};

}  // namespace tw::kokkos
