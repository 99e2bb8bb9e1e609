// Vector clocks, which say what a block's synchronisation has put in order. A race is then found
// whichever way it happens to go.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "warp/settings.hpp"

namespace warp {

inline constexpr int kMostMBarriers = 128;

// Whoever accesses shared memory: a warp, or after those, the copies that signal one mbarrier.
using Agent = std::uint16_t;
inline constexpr int kAgents = kMostWarps + kMostMBarriers;

using Time = std::uint32_t;  // An agent's own. 0 is before it began.

struct Clock {
  std::array<Time, kAgents> seen{};       // Up to when each agent's accesses come before now.
  std::array<Time, kMostWarps> fenced{};  // The same for TMA and wgmma, which need a proxy fence.

  void join(const Clock& other) {
    for (int i = 0; i < kAgents; ++i) seen[i] = std::max(seen[i], other.seen[i]);
    for (int i = 0; i < kMostWarps; ++i) fenced[i] = std::max(fenced[i], other.fenced[i]);
  }
};

}  // namespace warp
