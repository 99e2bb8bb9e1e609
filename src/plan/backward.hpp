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

// Whether the backward pass can do without a preprocess, as a kernel with kLight must.
bool fits_one_launch(const Problem& problem);
// Whether a kernel with kOnlyOneKeyTile takes the problem.
bool fits_one_key_tile(const Kernel& kernel, const Problem& problem);

}  // namespace tw
