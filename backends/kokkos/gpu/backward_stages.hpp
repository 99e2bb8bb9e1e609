// The stages of the backward pass as leagues of teams, for a GPU.
#pragma once

#include "kokkos/algorithm/backward.hpp"

namespace tw::kokkos {

template <class Tiles>
class BackwardStages {
 public:
  using Real = typename Tiles::Real;

  // The RowTerms, and then the partial sums of split-Q.
  static std::size_t workspace_bytes(const Problem& problem, QuerySplits splits) {
    return terms_bytes(problem) +
           static_cast<std::size_t>(SplitQWorkspace<Real>::bytes(problem, splits.count()));
  }

  static std::int64_t teams(BackwardStage stage, const Problem& problem, QuerySplits splits) {
    if (stage == BackwardStage::kSum)
      return ceil_div(SplitQWorkspace<Real>(problem, splits, nullptr).template tasks<1>(problem),
                      Tiles::kThreads);
    return slices(stage, problem) * count_jobs(stage, problem, Tiles::kQueryTile, Tiles::kKeyTile) *
           (stage == BackwardStage::kDkDv ? splits.count() : 1);
  }

  BackwardStages(BackwardStage stage, const Problem& problem, QuerySplits splits, void* workspace,
                 int workers)
      : partials_(problem, splits, static_cast<std::byte*>(workspace) + terms_bytes(problem)),
        problem_(stage == BackwardStage::kDkDv ? partials_.writing_partials(problem) : problem),
        splits_(splits),
        terms_(array_for_rows(problem, workspace)),
        rows_(problem, Tiles::kQueryTile, workers),
        keys_(problem, Tiles::kKeyTile, workers, splits.count()),
        bias_(problem, Tiles::kQueryTile, Tiles::kKeyTile) {}

  template <BackwardStage kStage, class Team>
  TW_INLINE void run(const Team& team, unsigned rank, typename Tiles::Scratch& scratch) const {
    const unsigned count = slices(kStage, problem_);
    const unsigned index = rank / count;
    Tiles tiles(team, problem_, static_cast<int>(rank % count) * Tiles::kWidth, scratch);
    Backward<Tiles> backward(tiles, problem_, terms_);
    if constexpr (kStage == BackwardStage::kPreprocess) backward.preprocess(rows_[index]);
    if constexpr (kStage == BackwardStage::kDkDv) backward.compute_dkdv(keys_[index], splits_);
    if constexpr (kStage == BackwardStage::kSum) {
      const int task = static_cast<int>(rank) * Tiles::kThreads + team.team_rank();
      if (task < partials_.template tasks<1>(problem_))
        partials_.template sum<typename Tiles::Element, 1>(problem_, task);
    }
    if constexpr (kStage == BackwardStage::kDq) backward.compute_dq(rows_[index]);
    if constexpr (kStage == BackwardStage::kBias) backward.compute_d_bias(bias_[index]);
    if constexpr (kStage == BackwardStage::kSinks) backward.compute_d_sink(static_cast<int>(index));
  }

 private:
  static std::size_t terms_bytes(const Problem& problem) {
    return entries_for_rows(problem) * sizeof(RowTerms<Real>);
  }

  // How many teams share a job, each with some of its columns.
  TW_INLINE static int slices(BackwardStage stage, const Problem& problem) {
    if (stage == BackwardStage::kDkDv)
      return ceil_div(larger(problem.head_size, problem.value_size), Tiles::kWidth);
    return stage == BackwardStage::kDq ? ceil_div(problem.head_size, Tiles::kWidth) : 1;
  }

  SplitQWorkspace<Real> partials_;
  TypedProblem<Real> problem_;
  QuerySplits splits_;
  View terms_;
  QueryScheduler<unsigned> rows_;
  KeyScheduler<unsigned> keys_;
  BiasTiling bias_;
};

}  // namespace tw::kokkos
