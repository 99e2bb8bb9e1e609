// An ordinary boolean mask skips its empty tiles too. The plan starts by classifying that mask's
// cells into the workspace, and the kernels then walk them as they would a block mask's.
#pragma once

#include <optional>

#include "plan/launch.hpp"

namespace tw {

// The problem with Problem::cells for its boolean mask, if that should repay its launches.
std::optional<Problem> with_mask_summary(const Problem& problem, const Device& device);

// The first launch of such a problem's plan. Its slice starts the workspace.
Launch summarising_launch(const Problem& problem);

}  // namespace tw
