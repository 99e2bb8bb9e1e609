// The state of a block's barriers.
#pragma once

#include "sim/nvidia/clock.hpp"
#include "sim/nvidia/instructions.hpp"

namespace sim::nvidia {

struct NamedBarrier {
  static constexpr int kWholeBlock = 0;

  int threads = 0;
  std::uint32_t arrived = 0;  // A bit for each warp.
  std::uint32_t waiting = 0;
  std::optional<Place> aligned;  // Where those wait, unless they may be anywhere.
  Clock clock;
};

struct MBarrier {
  Address address;
  Agent agent;  // Of the copies that signal it.
  int arrivals;
  int arrivals_left = arrivals;
  int bytes_left = 0;
  unsigned phase = 0;
  std::uint32_t informed = 0;  // The warps whose clocks already hold `completed`.
  Clock current;
  Clock completed;

  // Completes `bytes` of the transaction count. Returns the time of that write on `agent`'s clock.
  Time land(int bytes);
  void arrive(const Clock& clock, int expected_bytes);
  void end_phase_if_complete();
};

struct Block;

MBarrier& mbarrier_at(Block& block, Address address);

// Releases the waiting warps if all have arrived. __syncthreads does not count a warp that has
// ended.
void release_if_complete(Block& block, NamedBarrier& barrier);

}  // namespace sim::nvidia
