// How long a backward kernel should take, and the split-Q (core/split_q.hpp) that makes it
// shortest.
#pragma once

#include "plan/kernel.hpp"

namespace tw {

struct BackwardEstimate {
  QuerySplits splits;
  double microseconds;
};

BackwardEstimate estimate_backward(const Kernel& kernel, const Problem& problem,
                                   const Device& device);

// Whether a kernel that has no preprocess takes the problem: one with kLight, and one with
// kOnlyOneKeyTile.
bool fits_one_launch(const Problem& problem);
bool fits_one_key_tile(const Kernel& kernel, const Problem& problem);

}  // namespace tw
