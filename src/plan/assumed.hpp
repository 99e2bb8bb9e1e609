// What the planner assumes of lengths that live on the device. It knows the longest queries, their
// total, and the capacity of the cache. So it assumes one longest sequence whose cache is full, and
// the other queries spread evenly over shorter caches.
#pragma once

#include <array>

#include "core/problem.hpp"

namespace tw {

struct AssumedSequences {
  int count;
  int queries;  // Of each.
  double keys;
  bool are_exact;  // Otherwise these are mean lengths, and half of a last tile is wasted.
};

// The longest, and then the others.
std::array<AssumedSequences, 2> assumed_sequences(const Problem& problem);

}  // namespace tw
