// Choosing from a backend's table: which kernels take which sequences.
#pragma once

#include "plan/kernel.hpp"
#include "plan/refusal.hpp"

namespace tw {

// Either a serving kernel takes the whole batch, or the other two share it.
struct Assignment {
  const Kernel* serving = nullptr;
  const Kernel* prefill = nullptr;
  const Kernel* decode = nullptr;
  int decoded_queries = 0;  // The most that `decode` takes of a sequence.

  [[nodiscard]] QueryCounts prefilled() const {
    return {.least = decode == nullptr ? 0 : decoded_queries + 1};
  }
};

OrRefusal<Assignment> choose_assignment(KernelTable kernels, const Problem& problem,
                                        const Device& device);

}  // namespace tw
