// Runs a grid on the CPU, lane by lane.
//
// Each lane is a fiber. It runs until it must wait, or comes to an instruction that involves its
// whole warp, and hands over to the next lane. Warps take turns of random length, from one
// instruction to as far as they can go. Blocks start in order, one on each processor, and take
// turns likewise.
#pragma once

#include <functional>

#include "warp/instructions.hpp"

namespace warp {

struct Launch {
  Index grid_size;
  Index block_size;
  int shared_bytes = 0;
  bool overlaps = false;  // The previous grid, for which it must then wait.
};

// Calls `kernel` as each thread. Throws Violation.
void run_grid(const Launch& launch, const std::function<void()>& kernel);

}  // namespace warp
