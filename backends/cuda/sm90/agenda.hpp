// The workspace of the forward kernel: a counter from which its blocks claim tiles, and for a batch
// of uneven sequences, a list of those tiles. A tiny kernel sets up both.
#pragma once

#include <cstddef>

#include "core/schedule.hpp"

namespace tw::sm90 {

// Whether q has the rows for every sequence to be as long as the longest.
inline bool may_be_even(const Problem& problem) {
  const Packing& packing = problem.packed_queries;
  return !packing.starts || std::int64_t{problem.batch} * problem.queries <= packing.rows;
}

struct Agenda {
  unsigned* claimed = nullptr;  // How many tiles have been. Null: blocks stride through them.

  // For each tile of a head, the sequence that it belongs to. Those with the most keys come first,
  // and none has an idle tile; so the list may end early, in stretches of no tiles. Null: the
  // Schedule's own order.
  Stretch* list = nullptr;
  int room = 0;

  Agenda() = default;
  Agenda(const Problem& problem, int tile_rows, void* workspace)
      : claimed(static_cast<unsigned*>(workspace)), room(room_for(problem, tile_rows)) {
    if (room != 0) list = static_cast<Stretch*>(workspace) + 1;
  }

  // Tiles that are all alike, or one to a block, need no claiming.
  static bool is_needed(const Problem& problem, int tile_rows, std::int64_t blocks) {
    return !problem.is_uniform() && Schedule<unsigned>::count(problem, tile_rows) > blocks;
  }

  static std::size_t bytes(const Problem& problem, int tile_rows) {
    return (std::size_t{1} + room_for(problem, tile_rows)) * sizeof(Stretch);
  }

 private:
  // Waiting for a list delays the first tiles, so sequences that may all be equal get none.
  static int room_for(const Problem& problem, int tile_rows) {
    return may_be_even(problem) ? 0
                                : static_cast<int>(Tiling::of_queries(problem, tile_rows).size());
  }
};

// Enqueues the tiny kernel, which lets the next one overlap it.
void open_agenda(const Agenda& agenda, const Problem& problem, int tile_rows, void* stream);

// Loads it on the current device.
void load_agenda_kernels();

}  // namespace tw::sm90
