// Vector clocks, which track the happens-before order within a block. With them a race is found
// even when the accesses happen to run in the intended order.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "sim/nvidia/settings.hpp"

namespace sim::nvidia {

inline constexpr int kMaxMBarriers = 128;

// What accesses shared memory. Agents below kMaxWarps are warps. Each of the others stands for all
// the bulk copies that signal one mbarrier.
using Agent = std::uint16_t;
inline constexpr int kAgents = kMaxWarps + kMaxMBarriers;

using Time = std::uint32_t;  // An agent's logical time. 0 precedes its first access.

struct Clock {
  std::array<Time, kAgents> seen{};      // Each agent's accesses up to here happen before now.
  std::array<Time, kMaxWarps> fenced{};  // Likewise for the async proxy (TMA and wgmma).

  void join(const Clock& other) {
    for (int i = 0; i < kAgents; ++i) seen[i] = std::max(seen[i], other.seen[i]);
    for (int i = 0; i < kMaxWarps; ++i) fenced[i] = std::max(fenced[i], other.fenced[i]);
  }
};

}  // namespace sim::nvidia
