// The checking mode: the one part of validation that reads tensors.
#pragma once

#include "plan/backend.hpp"

namespace tw {

// Each reads the lengths, offsets and page numbers, and reports the first entry that a kernel would
// have to clamp or to skip.
void check_lengths(const Problem& problem, const LaunchContext& context);
void check_lengths(const Append& append, const LaunchContext& context);

}  // namespace tw
