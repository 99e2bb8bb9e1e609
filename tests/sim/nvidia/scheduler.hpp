// Runs a grid on the CPU, lane by lane.
//
// Each lane is a fiber. It runs until it must wait, or comes to an instruction that involves its
// whole warp, and hands over to the next lane. Warps get time slices of random length, from one
// instruction to as far as they can go. Blocks start in order, one on each SM, and are interleaved
// in the same way.
#pragma once

#include <functional>

#include "sim/nvidia/instructions.hpp"

namespace sim::nvidia {

struct Launch {
  Index grid_size;
  Index block_size;
  int shared_bytes = 0;
  bool overlaps = false;  // Programmatic dependent launch: it must wait for the previous grid.
};

// Calls `kernel` as each thread. Throws Violation.
void run_grid(const Launch& launch, const std::function<void()>& kernel);

}  // namespace sim::nvidia
