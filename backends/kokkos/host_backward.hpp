// The backward pass as tasks for the CPU's cores, for one type and instruction set.
#pragma once

#include "kokkos/backward.hpp"
#include "kokkos/host_launch.hpp"
#include "kokkos/simd_gradient_tiles.hpp"

namespace tw::kokkos {

// The RowTerms; the sums of dQ, unless d_q has the type to hold them itself; and the turns.
template <class Real>
class GradientWorkspace {
 public:
  explicit GradientWorkspace(const Problem& problem)
      : problem_(problem),
        sum_width_(problem.d.type == kDTypeOf<Real> ? 0 : problem.head_size),
        sums_(entries_for_rows(problem) * sizeof(RowTerms<Real>)),
        turns_(sums_ + entries_for_rows(problem, sum_width_) * sizeof(Real)) {}

  [[nodiscard]] std::size_t bytes() const {
    return turns_ + entries_for_rows(problem_) * sizeof(int);
  }

  [[nodiscard]] SharedQueries shared_queries(void* memory) const {
    auto* start = static_cast<std::byte*>(memory);
    return {sum_width_ == 0 ? problem_.d.q : array_for_rows(problem_, start + sums_, sum_width_),
            array_for_rows(problem_, start + turns_)};
  }

 private:
  const Problem& problem_;
  int sum_width_;
  std::size_t sums_, turns_;
};

// Long blocks stage each row less often, but K, V, dK and dV must stay in a core's cache, and every
// thread needs a few blocks. The length decides how dQ is rounded, so for repeatable bits it
// follows from the head sizes alone.
inline int choose_block_keys(const Problem& problem, int fewest, int real_bytes, int threads) {
  const int key_bytes = 2 * (problem.head_size + problem.value_size) * real_bytes;
  const auto too_few = [&](int keys) {
    return keys / 2 >= problem.keys ||
           !is_plenty(KeySchedule<std::int64_t>::count(problem, keys), threads);
  };
  int keys = problem.deterministic ? 128 : 512;
  while (keys > fewest &&
         (keys * key_bytes > kResidentBytes || (!problem.deterministic && too_few(keys)))) {
    keys /= 2;
  }
  return keys;
}

template <class Element, class Shape>
void run_backward_tasks(const Problem& problem, int threads, void* workspace) {
  using Tiles = SimdGradientTiles<Element, Shape>;
  using Real = typename Tiles::Real;
  const TypedProblem<Real> typed(problem);
  const View terms = array_for_rows(problem, workspace);
  const SharedQueries shared = GradientWorkspace<Real>(problem).shared_queries(workspace);
  const int block_keys = choose_block_keys(problem, Tiles::kKeyTile, sizeof(Real), threads);
  Arena measure;
  const Tiles measured(typed, shared, block_keys, measure);

  const Schedule<std::int64_t> rows(problem, Tiles::kRowTile, threads);
  const KeySchedule<std::int64_t> keys(problem, block_keys, threads);
  const BiasTiling bias(problem, Tiles::kRowTile, Tiles::kKeyTile);
  using Team = Backward<Tiles>;

  // Each stage is a function of its own: as one, they take much longer to compile.
  Stage stage{};
  const auto task = [&](std::int64_t index, void* scratch) {
    const auto run_team = [&](auto work) {
      Shape::run([&]() TW_LAMBDA {
        [[maybe_unused]] const typename Shape::Claim claim{};
        Arena arena(scratch);
        Tiles tiles(typed, shared, block_keys, arena);
        work(Team(tiles, typed, terms));
      });
    };
    if (stage == Stage::kRows)
      run_team([&](Team team) TW_LAMBDA { team.prepare_rows(rows[index]); });
    if (stage == Stage::kKeys)
      run_team([&](Team team) TW_LAMBDA { team.sum_for_keys(keys[index]); });
    if (stage == Stage::kBias)
      run_team([&](Team team) TW_LAMBDA { team.sum_for_bias(bias[index]); });
    if (stage == Stage::kSinks)
      run_team([&](Team team) TW_LAMBDA { team.sum_for_sink(static_cast<int>(index)); });
  };
  const auto run_stage = [&](Stage next, std::int64_t tasks) {
    stage = next;
    run_host_tasks("tilewise::backward", tasks, threads, measure.used(), task);
  };
  run_stage(Stage::kRows, rows.size());
  run_stage(Stage::kKeys, keys.size());
  run_stage(Stage::kBias, bias.size());
  run_stage(Stage::kSinks, problem.d.sinks ? problem.heads : 0);
}

}  // namespace tw::kokkos
