// The state of a block's barriers.
#pragma once

#include "warp/clock.hpp"
#include "warp/instructions.hpp"

namespace warp {

struct NamedBarrier {
  static constexpr int kWholeBlock = 0;

  int threads = 0;
  std::uint32_t arrived = 0;  // A bit for each warp.
  std::uint32_t waiting = 0;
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

  // Gives the time at which these bytes count as written.
  Time land(int bytes);
  void end_phase_if_complete();
};

struct Block;

MBarrier& mbarrier_at(Block& block, Address address);

// __syncthreads does not wait for a warp that has ended.
void release_if_complete(Block& block, NamedBarrier& barrier);

}  // namespace warp
