// The stages of the common algorithm as leagues of teams on a GPU. Each class is a team's whole
// body, as a functor: work(team, scratch). A launcher gives it Tiles::kThreads threads and a
// Tiles::Scratch, in a league of teams(problem, launch).
//
// A team computes Tiles::kWidth columns of a result, so a wider one takes several for each tile.
#pragma once

#include "kokkos/algorithm/backward.hpp"
#include "kokkos/algorithm/decode.hpp"
#include "kokkos/gpu/operand.hpp"
#include "plan/launch.hpp"

namespace tw::kokkos {

template <ForwardTiles TilesType>
class ForwardWork {
 public:
  using Tiles = TilesType;
  static constexpr const char* kLabel = "tilewise::forward";

  static std::int64_t teams(const Problem& problem, const Launch& launch) {
    return launch.blocks * ceil_div(problem.value_size, Tiles::kWidth);
  }

  ForwardWork(const Problem& problem, const Launch& launch, void* /*workspace*/)
      : problem_(problem),
        scheduler_(query_scheduler(problem, launch, Tiles::kQueryTile)),
        slices_(ceil_div(problem.value_size, Tiles::kWidth)) {}

  template <class Team>
  TW_INLINE void operator()(const Team& team, typename Tiles::Scratch& scratch) const {
    Tiles tiles(team, problem_, team.league_rank() % slices_ * Tiles::kWidth, scratch);
    attend(tiles, problem_, scheduler_, static_cast<unsigned>(team.league_rank() / slices_),
           Tiles::kQueryTile);
  }

 private:
  TypedProblem<typename Tiles::Real> problem_;
  QueryScheduler<unsigned> scheduler_;
  int slices_;
};

template <ForwardTiles TilesType>
class DecodeWork {
 public:
  using Tiles = TilesType;
  static constexpr const char* kLabel = "tilewise::decode";

  static std::int64_t teams(const Problem& problem, const Launch& launch) {
    return launch.blocks * ceil_div(problem.value_size, Tiles::kWidth);
  }

  DecodeWork(const Problem& problem, const Launch& launch, void* workspace)
      : decoding_(problem, launch.decode, workspace),
        slices_(ceil_div(problem.value_size, Tiles::kWidth)) {}

  template <class Team>
  TW_INLINE void operator()(const Team& team, typename Tiles::Scratch& scratch) const {
    Tiles tiles(team, decoding_.problem(), team.league_rank() % slices_ * Tiles::kWidth, scratch);
    decoding_.attend_split(tiles, static_cast<unsigned>(team.league_rank() / slices_));
  }

 private:
  Decoding<typename Tiles::Element> decoding_;
  int slices_;
};

template <class Element, int kThreadCount = 128>
class CombineWork {
 public:
  struct Tiles {
    struct Scratch {};
    static constexpr int kThreads = kThreadCount;
    static constexpr int kTeamsPerSm = 1;
  };
  static constexpr const char* kLabel = "tilewise::combine";

  static std::int64_t teams(const Problem& problem, const Launch& launch) {
    return count_combine_jobs(problem, launch.decode);
  }

  CombineWork(const Problem& problem, const Launch& launch, void* workspace)
      : decoding_(problem, launch.decode, workspace) {}

  template <class Team>
  TW_INLINE void operator()(const Team& team, typename Tiles::Scratch& /*scratch*/) const {
    decoding_.template combine<GpuMath<RealOf<Element>>, 1>(
        static_cast<unsigned>(team.league_rank()), team.team_rank(), Tiles::kThreads);
  }

 private:
  Decoding<Element> decoding_;
};

// The stages of one pass may have different Tiles.
template <GradientTiles TilesType, BackwardStage kStage>
class BackwardWork {
 public:
  using Tiles = TilesType;
  using Real = typename Tiles::Real;
  static constexpr const char* kLabel = "tilewise::backward";

  // The RowTerms, and then the partial sums of split-Q.
  static std::size_t workspace_bytes(const Problem& problem, const Launch& launch) {
    return terms_bytes(problem) + static_cast<std::size_t>(SplitQWorkspace<Real>::bytes(
                                      problem, launch.query_splits.count()));
  }

  static std::int64_t teams(const Problem& problem, const Launch& launch) {
    if (kStage == BackwardStage::kSum) {
      const SplitQWorkspace<Real> partials(problem, launch.query_splits, nullptr);
      return ceil_div(partials.template tasks<1>(problem), Tiles::kThreads);
    }
    return slices(problem) * count_jobs(kStage, problem, Tiles::kQueryTile, Tiles::kKeyTile) *
           (kStage == BackwardStage::kDkDv ? launch.query_splits.count() : 1);
  }

  BackwardWork(const Problem& problem, const Launch& launch, void* workspace)
      : partials_(problem, launch.query_splits,
                  static_cast<std::byte*>(workspace) + terms_bytes(problem)),
        problem_(kStage == BackwardStage::kDkDv ? partials_.writing_partials(problem) : problem),
        splits_(launch.query_splits),
        terms_(array_for_rows(problem, workspace)),
        rows_(problem, Tiles::kQueryTile, launch.workers),
        keys_(key_scheduler(problem, launch, Tiles::kKeyTile)),
        bias_(problem, Tiles::kQueryTile, Tiles::kKeyTile) {}

  template <class Team>
  TW_INLINE void operator()(const Team& team, typename Tiles::Scratch& scratch) const {
    const auto rank = static_cast<unsigned>(team.league_rank());
    const unsigned count = slices(problem_);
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

  TW_INLINE static int slices(const Problem& problem) {
    if (kStage == BackwardStage::kDkDv)
      return ceil_div(larger(problem.head_size, problem.value_size), Tiles::kWidth);
    return kStage == BackwardStage::kDq ? ceil_div(problem.head_size, Tiles::kWidth) : 1;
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
