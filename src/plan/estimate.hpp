// How long a forward kernel should take. Ranking by rate would not do: tiles and waves are paid for
// whole, and a call of 20 us is mostly overhead.
#pragma once

#include "plan/kernel.hpp"

namespace tw {

// How many of a kernel's blocks share an SM. Its rate assumes that all blocks_per_sm fit.
int resident_blocks(const Kernel& kernel, const Device& device);

// For the whole batch. `route` is kPrefill, kDecode or kServing.
double estimate_microseconds(const Kernel& kernel, Features route, const Problem& problem,
                             const Device& device);

}  // namespace tw
