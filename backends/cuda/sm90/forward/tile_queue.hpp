// The dynamic tile scheduler of the persistent forward kernel: an atomic counter from which blocks
// take their next tile and, for a batch of uneven sequences, a list of the tiles, longest first.
// Both live in the workspace, and a tiny kernel sets them up while the main kernel starts.
#pragma once

#include <cstddef>

#include "cuda/key_mask/kept_keys.hpp"
#include "plan/kernel.hpp"

namespace tw::sm90 {

// Whether q has the rows for every sequence to be as long as the longest.
inline bool may_be_even(const Problem& problem) {
  const Packing& packing = problem.packed_queries;
  return !packing.starts || std::int64_t{problem.batch} * problem.queries <= packing.rows;
}

struct TileQueue {
  unsigned* counter = nullptr;  // If null, blocks stride through the tiles.

  // For each tile of a head, the sequence that it belongs to. Those with the most keys come first,
  // and none has an idle tile; so the list may end early, in runs of no tiles. If null, the order
  // is the QueryScheduler's own.
  SequenceRun* list = nullptr;
  int capacity = 0;

  // Tiles that all cost the same, or that have a block each, need no counter.
  static bool is_needed(const Problem& problem, const Launch& launch) {
    return !problem.is_uniform() &&
           QueryScheduler<unsigned>::count(problem, launch.kernel->query_tile) > launch.workers;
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
            .capacity = capacity};
  }

 private:
  // Waiting for a list delays the first tiles, so sequences that may all be equal get none.
  static int capacity_for(const Problem& problem, const Launch& launch) {
    if (may_be_even(problem)) return 0;
    return static_cast<int>(Tiling::of_queries(problem, launch.kernel->query_tile).size());
  }
};

extern const Stage kPrepareTileQueue;

}  // namespace tw::sm90
