// The checking mode: the one part of validation that reads tensors.
#pragma once

#include "core/backend.hpp"

namespace tw {

// Reads the length arrays, and reports the first entry that kernels would have to clamp.
void check_lengths(const Problem& problem, const Platform& platform, const Launch& launch);

}  // namespace tw
