// The forward pass as tasks for the CPU's cores, for one type and instruction set.
#pragma once

#include "kokkos/algorithm/entry.hpp"
#include "kokkos/algorithm/forward.hpp"
#include "kokkos/cpu/launch.hpp"
#include "kokkos/cpu/simd_tiles.hpp"

namespace tw::kokkos {

// Tall tiles stage each key less often, but Q and the output must stay in a core's cache, and every
// thread needs a few tiles to balance the load, unless they are equal and divide evenly.
inline int choose_tile_rows(const Problem& problem, int fewest, int most, int real_bytes,
                            int threads) {
  const int row_bytes = (problem.head_size + problem.value_size) * real_bytes;
  const auto balances = [&](int rows) {
    const std::int64_t tiles = QueryScheduler<std::int64_t>::count(problem, rows);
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
void run_forward(const Problem& problem, const Launch& launch, const LaunchContext& context) {
  using Tiles = SimdTiles<Element, Shape>;
  const HostThreads threads(context);
  const TypedProblem<typename Tiles::Real> typed(problem);
  const int tile_rows = choose_tile_rows(problem, Tiles::kBlockRows, Tiles::kMostRows,
                                         sizeof(typename Tiles::Real), threads.count);
  const QueryScheduler<std::int64_t> scheduler(problem, tile_rows, threads.count,
                                               launch.sequences.least);
  Arena measure;
  const Tiles measured(typed, tile_rows, threads, measure);
  threads.run("tilewise::forward", scheduler.size(), measure.used(),
              [&](std::int64_t index, void* scratch) {
                Shape::run([&]() TW_LAMBDA {
                  [[maybe_unused]] const typename Shape::Claim claim{};
                  Arena arena(scratch);
                  Tiles tiles(typed, tile_rows, threads, arena);
                  attend(tiles, typed, scheduler, index, tile_rows);
                });
              });
}

template <class Element, class Shape>
inline constexpr Stage kCpuForwardLoop{.enqueue = run_forward<Element, Shape>};

template <class Element, class Shape>
inline constexpr Kernel kCpuForward{.name = Shape::kForwardName,
                                    .type = kDTypeOf<Element>,
                                    .features = kPrefill | kEveryInput,
                                    .modifiers = kGeneral,
                                    .head_size = kLargestHead,
                                    .value_size = kLargestHead,
                                    .query_tile = SimdTiles<Element, Shape>::kMostRows,
                                    .key_tile = SimdTiles<Element, Shape>::kKeyTile,
                                    .stages = kStagesOf<kCpuForwardLoop<Element, Shape>>};

}  // namespace tw::kokkos
