// How long a backward kernel should take, and the split-Q (core/split_q.hpp) that makes it
// shortest.
#pragma once

#include "plan/kernel.hpp"

namespace tw {

struct BackwardEstimate {
  QuerySplits splits;
  double rows;  // The time until the last block ends, in query rows against one key tile.
};

// `workers` of the kernel's blocks run at once.
BackwardEstimate estimate_backward(const Kernel& kernel, const Problem& problem, int workers);

// For a kernel with kOnlyOneKeyTile: whether it takes the problem, and its time in microseconds.
bool fits_one_key_tile(const Kernel& kernel, const Problem& problem);
double estimate_one_key_tile(const Kernel& kernel, const Problem& problem, const Device& device);

}  // namespace tw
