// The backward pass as tasks for the CPU's cores, for one type and instruction set.
#pragma once

#include "kokkos/algorithm/backward.hpp"
#include "kokkos/algorithm/entry.hpp"
#include "kokkos/cpu/launch.hpp"
#include "kokkos/cpu/simd_gradient_tiles.hpp"

namespace tw::kokkos {

// The RowTerms; dQ's accumulator, unless d_q has the type to be that itself; and the dQ semaphores.
template <class Real>
class GradientWorkspace {
 public:
  explicit GradientWorkspace(const Problem& problem)
      : problem_(problem),
        accumulator_width_(problem.d.type == kDTypeOf<Real> ? 0 : problem.head_size),
        accumulator_(entries_for_rows(problem) * sizeof(RowTerms<Real>)),
        semaphores_(accumulator_ + entries_for_rows(problem, accumulator_width_) * sizeof(Real)) {}

  [[nodiscard]] std::size_t bytes() const {
    return semaphores_ + entries_for_rows(problem_) * sizeof(int);
  }

  [[nodiscard]] DqReduction dq_reduction(void* memory) const {
    auto* start = static_cast<std::byte*>(memory);
    return {accumulator_width_ == 0
                ? problem_.d.q
                : array_for_rows(problem_, start + accumulator_, accumulator_width_),
            array_for_rows(problem_, start + semaphores_)};
  }

 private:
  const Problem& problem_;
  int accumulator_width_;
  std::size_t accumulator_, semaphores_;
};

inline constexpr int kLongestKeyBlock = 512;

// Long blocks stage each row less often, but K, V, dK and dV must stay in a core's cache, and every
// thread needs a few blocks. The length decides how dQ is rounded, so for repeatable bits it
// follows from the head sizes alone.
inline int choose_block_keys(const Problem& problem, int fewest, int real_bytes, int threads) {
  const int key_bytes = 2 * (problem.head_size + problem.value_size) * real_bytes;
  const auto too_few = [&](int keys) {
    return keys / 2 >= problem.keys ||
           !is_plenty(KeyScheduler<std::int64_t>::count(problem, keys), threads);
  };
  int keys = problem.deterministic ? 128 : kLongestKeyBlock;
  while (keys > fewest &&
         (keys * key_bytes > kResidentBytes || (!problem.deterministic && too_few(keys)))) {
    keys /= 2;
  }
  return keys;
}

template <class Element, class Shape, BackwardStage kStage>
void run_backward(const Problem& problem, const Launch& launch, const LaunchContext& context) {
  using Tiles = SimdGradientTiles<Element, Shape>;
  using Real = typename Tiles::Real;
  using enum BackwardStage;
  const HostThreads threads(context);
  const TypedProblem<Real> typed(problem);
  const View terms = array_for_rows(problem, context.workspace);
  const DqReduction dq = GradientWorkspace<Real>(problem).dq_reduction(context.workspace);
  const int block_keys = choose_block_keys(problem, Tiles::kKeyTile, sizeof(Real), threads.count);
  Arena measure;
  const Tiles measured(typed, dq, block_keys, threads, measure);

  const QueryScheduler<std::int64_t> rows(problem, Tiles::kQueryTile, threads.count);
  const KeyScheduler<std::int64_t> keys(problem, block_keys, threads.count);
  const BiasTiling bias(problem, Tiles::kQueryTile, Tiles::kKeyTile);
  threads.run("tilewise::backward", kStage == kDkDv ? keys.size() : launch.blocks, measure.used(),
              [&](std::int64_t index, void* scratch) {
                Shape::run([&]() TW_LAMBDA {
                  [[maybe_unused]] const typename Shape::Claim claim{};
                  Arena arena(scratch);
                  Tiles tiles(typed, dq, block_keys, threads, arena);
                  Backward<Tiles> team(tiles, typed, terms);
                  if constexpr (kStage == kPreprocess) team.preprocess(rows[index]);
                  if constexpr (kStage == kDkDv) team.compute_dkdv(keys[index]);
                  if constexpr (kStage == kBias) team.compute_d_bias(bias[index]);
                  if constexpr (kStage == kSinks) team.compute_d_sink(static_cast<int>(index));
                });
              });
}

template <class Element, class Shape, BackwardStage kStage>
inline constexpr Stage kCpuBackwardStage{.name = name_of(kStage),
                                         .blocks =
                                             [](const Problem& problem, const Launch& launch) {
                                               using Tiles = SimdGradientTiles<Element, Shape>;
                                               if (kStage == BackwardStage::kDkDv)
                                                 return launch.blocks;
                                               return count_jobs(kStage, problem, Tiles::kQueryTile,
                                                                 Tiles::kKeyTile);
                                             },
                                         .enqueue = run_backward<Element, Shape, kStage>};

template <class Element, class Shape>
inline constexpr Kernel kCpuBackward{
    .name = Shape::kBackwardName,
    .pass = Pass::kBackward,
    .type = kDTypeOf<Element>,
    .features = kPrefill | kEveryInput,
    .modifiers = kGeneral,
    .head_size = kLargestHead,
    .value_size = kLargestHead,
    .query_tile = SimdGradientTiles<Element, Shape>::kQueryTile,
    .key_tile = kLongestKeyBlock,
    .stages = kStagesOf<kCpuBackwardStage<Element, Shape, BackwardStage::kPreprocess>,
                        kCpuBackwardStage<Element, Shape, BackwardStage::kDkDv>,
                        kCpuBackwardStage<Element, Shape, BackwardStage::kBias>,
                        kCpuBackwardStage<Element, Shape, BackwardStage::kSinks>>,
    .workspace_bytes = [](const Problem& problem, const Launch&) {
      return GradientWorkspace<RealOf<Element>>(problem).bytes();
    }};

}  // namespace tw::kokkos
