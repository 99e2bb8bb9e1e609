// How long a kernel should take over a serving batch. It decides between routes that differ in
// kind, where ranking by rate would not do: a step of 20 us is mostly overhead.
//
// The host knows the longest queries, their total, and the capacity of the cache. So it assumes one
// longest sequence whose cache is full, and the other queries spread evenly over shorter caches.
#pragma once

#include "plan/kernel.hpp"

namespace tw {

// For the whole batch. `route` is kPrefill, kDecode or kServing.
double estimate_microseconds(const Kernel& kernel, Features route, const Problem& problem,
                             const Device& device);

}  // namespace tw
