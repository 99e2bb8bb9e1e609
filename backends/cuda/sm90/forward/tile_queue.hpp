// The dynamic tile scheduler of the persistent forward kernel: an atomic counter from which blocks
// take their next tile and, for a batch of uneven sequences, a list of the tiles, longest first.
// Both live in the workspace, and a tiny kernel sets them up while the main kernel starts.
#pragma once

#include <cstddef>

#include "core/scheduler.hpp"
#include "cuda/key_mask/kept_keys.hpp"
#include "plan/kernel.hpp"

namespace tw::sm90 {

struct TileQueue {
  unsigned* counter = nullptr;  // If null, the tiles are dealt out: see core/scheduler.hpp.

  // See tile/longest_first.cuh. No tile in it is idle. If null, the order is the QueryScheduler's.
  SequenceRun* list = nullptr;
  int capacity = 0;
  bool omits_padding = false;  // Whether the list also lacks the tiles of padding.cuh.

  // Whether the tiles are unequal, and some block must take more than one.
  static bool needs_balancing(const Problem& problem, const Launch& launch) {
    return !problem.is_uniform() && tiles(problem, launch) > launch.workers;
  }

  static bool is_needed(const Problem& problem, const Launch& launch) {
    return needs_balancing(problem, launch) &&
           !QueryScheduler<unsigned>::can_deal(problem, tiles(problem, launch), launch.workers);
  }

  static QueryScheduler<unsigned> scheduler(const Problem& problem, const Launch& launch) {
    const auto usual = query_scheduler(problem, launch, launch.kernel->query_tile);
    const bool deals = needs_balancing(problem, launch) && !is_needed(problem, launch);
    return deals ? usual.longest_first() : usual;
  }

  // With the KeptKeysTable, which comes before it.
  static std::size_t bytes(const Problem& problem, const Launch& launch) {
    const std::size_t runs =
        is_needed(problem, launch) ? std::size_t{1} + capacity_for(problem, launch) : 0;
    return cuda::KeptKeysTable::bytes(problem) + runs * sizeof(SequenceRun);
  }

  static TileQueue of(const Problem& problem, const Launch& launch, void* workspace) {
    if (!is_needed(problem, launch)) return {};
    const int capacity = capacity_for(problem, launch);
    workspace = static_cast<std::byte*>(workspace) + cuda::KeptKeysTable::bytes(problem);
    return {.counter = static_cast<unsigned*>(workspace),
            .list = capacity == 0 ? nullptr : static_cast<SequenceRun*>(workspace) + 1,
            .capacity = capacity,
            .omits_padding = may_omit_padding(problem, launch)};
  }

 private:
  static double tiles(const Problem& problem, const Launch& launch) {
    return static_cast<double>(QueryScheduler<unsigned>::count(problem, launch.kernel->query_tile));
  }

  // A block mask's long tiles are taken apart from the list, padding or not.
  static bool may_omit_padding(const Problem& problem, const Launch& launch) {
    return problem.q_lengths && problem.queries > launch.kernel->query_tile && !problem.cells;
  }

  // Waiting for a list delays the first tiles, so sequences that are likely to be equal get none.
  static int capacity_for(const Problem& problem, const Launch& launch) {
    if (problem.may_be_even() && !may_omit_padding(problem, launch)) return 0;
    return static_cast<int>(Tiling::of_queries(problem, launch.kernel->query_tile).size());
  }
};

extern const Stage kPrepareTileQueue;

}  // namespace tw::sm90
