// The stages of the common algorithm as leagues of teams on a GPU. Each class is a team's whole
// body, as a functor: work(team, scratch). A launcher gives it Tiles::kThreads threads and a
// Tiles::Scratch, in a league of teams(problem, launch).
#pragma once

#include "kokkos/algorithm/backward.hpp"
#include "kokkos/algorithm/decode.hpp"
#include "kokkos/gpu/operand.hpp"
#include "kokkos/gpu/term_planes.hpp"
#include "plan/launch.hpp"

namespace tw::kokkos {

// A team computes Tiles::kWidth columns of a result, so a job with a wider one takes several teams.
template <class Tiles>
class ColumnSlices {
 public:
  explicit ColumnSlices(int columns) : count_(ceil_div(columns, Tiles::kWidth)) {}

  [[nodiscard]] std::int64_t teams(std::int64_t jobs) const { return jobs * count_; }

  // Calls body(tiles, job) for this team's slice.
  template <class Team, class Body>
  TW_INLINE void run(const Team& team, const TypedProblem<typename Tiles::Real>& problem,
                     typename Tiles::Scratch& scratch, Body body) const {
    const auto rank = static_cast<unsigned>(team.league_rank());
    Tiles tiles(team, problem, static_cast<int>(rank % count_) * Tiles::kWidth, scratch);
    body(tiles, rank / count_);
  }

 private:
  unsigned count_;
};

template <ForwardTiles TilesType>
class ForwardWork {
 public:
  using Tiles = TilesType;
  static constexpr const char* kLabel = "tilewise::forward";

  static std::int64_t teams(const Problem& problem, const Launch& launch) {
    return ColumnSlices<Tiles>(problem.value_size).teams(launch.blocks);
  }

  ForwardWork(const Problem& problem, const Launch& launch, void* /*workspace*/)
      : problem_(problem),
        scheduler_(query_scheduler(problem, launch, Tiles::kQueryTile)),
        slices_(problem.value_size) {}

  template <class Team>
  TW_INLINE void operator()(const Team& team, typename Tiles::Scratch& scratch) const {
    slices_.run(team, problem_, scratch, [&](Tiles& tiles, unsigned job) TW_LAMBDA {
      attend(tiles, problem_, scheduler_, job, Tiles::kQueryTile);
    });
  }

 private:
  TypedProblem<typename Tiles::Real> problem_;
  QueryScheduler<unsigned> scheduler_;
  ColumnSlices<Tiles> slices_;
};

template <ForwardTiles TilesType>
class DecodeWork {
 public:
  using Tiles = TilesType;
  static constexpr const char* kLabel = "tilewise::decode";

  static std::int64_t teams(const Problem& problem, const Launch& launch) {
    return ForwardWork<Tiles>::teams(problem, launch);
  }

  DecodeWork(const Problem& problem, const Launch& launch, void* workspace)
      : decoding_(problem, launch.decode, workspace), slices_(problem.value_size) {}

  template <class Team>
  TW_INLINE void operator()(const Team& team, typename Tiles::Scratch& scratch) const {
    slices_.run(team, decoding_.problem(), scratch,
                [&](Tiles& tiles, unsigned job) TW_LAMBDA { decoding_.attend_split(tiles, job); });
  }

 private:
  Decoding<typename Tiles::Element> decoding_;
  ColumnSlices<Tiles> slices_;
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

  static constexpr bool kStreamsPlanes =
      requires(Tiles tiles, TermPlanes planes) { tiles.stream_from(planes); };

  // The workspace has the RowTerms, then the partial sums of split-Q, and then any TermPlanes.
  static std::size_t planes_offset(const Problem& problem, const Launch& launch) {
    const auto partials = static_cast<std::size_t>(
        SplitQWorkspace<Real>::bytes(problem, launch.query_splits.count()));
    return ceil_div(terms_bytes(problem) + partials, sizeof(Chunk)) * sizeof(Chunk);
  }
  static std::size_t workspace_bytes(const Problem& problem, const Launch& launch) {
    return planes_offset(problem, launch) + (kStreamsPlanes ? TermPlanes::bytes(problem) : 0);
  }

  static std::int64_t teams(const Problem& problem, const Launch& launch) {
    if (kStage == BackwardStage::kSum) {
      const SplitQWorkspace<Real> partials(problem, launch.query_splits, nullptr);
      return ceil_div(partials.template tasks<1>(problem), Tiles::kThreads);
    }
    return slices(problem).teams(
        count_jobs(kStage, problem, Tiles::kQueryTile, Tiles::kKeyTile) *
        (kStage == BackwardStage::kDkDv ? launch.query_splits.count() : 1));
  }

  BackwardWork(const Problem& problem, const Launch& launch, void* workspace)
      : partials_(problem, launch.query_splits,
                  static_cast<std::byte*>(workspace) + terms_bytes(problem)),
        problem_(kStage == BackwardStage::kDkDv ? partials_.writing_partials(problem) : problem),
        splits_(launch.query_splits),
        terms_(array_for_rows(problem, workspace)),
        rows_(problem, Tiles::kQueryTile, launch.workers),
        keys_(key_scheduler(problem, launch, Tiles::kKeyTile)),
        bias_(problem, Tiles::kQueryTile, Tiles::kKeyTile),
        slices_(slices(problem)),
        planes_(problem, /*of_keys=*/kStage == BackwardStage::kDq,
                kStreamsPlanes ? static_cast<std::byte*>(workspace) + planes_offset(problem, launch)
                               : nullptr) {}

  template <class Team>
  TW_INLINE void operator()(const Team& team, typename Tiles::Scratch& scratch) const {
    slices_.run(team, problem_, scratch, [&](Tiles& tiles, unsigned job) TW_LAMBDA {
      if constexpr (kStreamsPlanes) tiles.stream_from(planes_);
      Backward<Tiles> backward(tiles, problem_, terms_);
      if constexpr (kStage == BackwardStage::kPreprocess) backward.preprocess(rows_[job]);
      if constexpr (kStage == BackwardStage::kDkDv) backward.compute_dkdv(keys_[job], splits_);
      if constexpr (kStage == BackwardStage::kSum) {
        const int task = static_cast<int>(job) * Tiles::kThreads + team.team_rank();
        if (task < partials_.template tasks<1>(problem_))
          partials_.template sum<typename Tiles::Element, 1>(problem_, task);
      }
      if constexpr (kStage == BackwardStage::kDq) backward.compute_dq(rows_[job]);
      if constexpr (kStage == BackwardStage::kBias) backward.compute_d_bias(bias_[job]);
      if constexpr (kStage == BackwardStage::kSinks) backward.compute_d_sink(static_cast<int>(job));
    });
  }

 private:
  static std::size_t terms_bytes(const Problem& problem) {
    return entries_for_rows(problem) * sizeof(RowTerms<Real>);
  }

  static ColumnSlices<Tiles> slices(const Problem& problem) {
    if (kStage == BackwardStage::kDkDv)
      return ColumnSlices<Tiles>(larger(problem.head_size, problem.value_size));
    return ColumnSlices<Tiles>(kStage == BackwardStage::kDq ? problem.head_size : 1);
  }

  SplitQWorkspace<Real> partials_;
  TypedProblem<Real> problem_;
  QuerySplits splits_;
  View terms_;
  QueryScheduler<unsigned> rows_;
  KeyScheduler<unsigned> keys_;
  BiasTiling bias_;
  ColumnSlices<Tiles> slices_;
  TermPlanes planes_;
};

}  // namespace tw::kokkos
