// From the caller's arguments to a Merge.
#pragma once

#include <tilewise/tilewise.h>

#include "core/tasks/merge.hpp"
#include "plan/backend.hpp"

namespace tw {

// With gradients, for the backward pass. Reads no tensor. Throws Fault.
Merge validate_merge(const tw_merge_args& args, const tw_merge_gradients* gradients,
                     const Device& device);

}  // namespace tw
