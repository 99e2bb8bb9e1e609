// The forward pass as tasks for the CPU's cores, for one type and instruction set.
#pragma once

#include "kokkos/forward.hpp"
#include "kokkos/host_launch.hpp"
#include "kokkos/simd_tiles.hpp"

namespace tw::kokkos {

// Tall tiles stage each key less often, but Q and the output must stay in a core's cache, and every
// thread needs a few tiles to balance the load, unless they are equal and divide evenly.
inline int choose_tile_rows(const Problem& problem, int fewest, int most, int real_bytes,
                            int threads) {
  const int row_bytes = (problem.head_size + problem.value_size) * real_bytes;
  const auto balances = [&](int rows) {
    const std::int64_t tiles = Schedule<std::int64_t>::count(problem, rows);
    const bool equal = problem.is_uniform() && problem.queries % rows == 0;
    return is_plenty(tiles, threads) || (equal && tiles % threads == 0);
  };
  int rows = most;
  while (rows > fewest &&
         (rows / 2 >= problem.queries || rows * row_bytes > kResidentBytes || !balances(rows))) {
    rows /= 2;
  }
  return rows;
}

template <class Element, class Shape>
void run_forward_tasks(const Problem& problem, int threads) {
  using Tiles = SimdTiles<Element, Shape>;
  const TypedProblem<typename Tiles::Real> typed(problem);
  const int tile_rows = choose_tile_rows(problem, Tiles::kBlockRows, Tiles::kMostRows,
                                         sizeof(typename Tiles::Real), threads);
  const Schedule<std::int64_t> schedule(problem, tile_rows, threads);
  Arena measure;
  const Tiles measured(typed, tile_rows, measure);
  run_host_tasks("tilewise::forward", schedule.size(), threads, measure.used(),
                 [&](std::int64_t index, void* scratch) {
                   Shape::run([&]() TW_LAMBDA {
                     [[maybe_unused]] const typename Shape::Claim claim{};
                     Arena arena(scratch);
                     Tiles tiles(typed, tile_rows, arena);
                     attend(tiles, typed, schedule[index]);
                   });
                 });
}

}  // namespace tw::kokkos
