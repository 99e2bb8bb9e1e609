// The planner: from a validated problem and a description of the device to a list of launches. It
// is pure host code, and the same for CUDA, HIP and Kokkos.
#pragma once

#include "plan/backend.hpp"

namespace tw {

OrRefusal<Plan> make_plan(const Backend& backend, const Problem& problem, const Device& device);

}  // namespace tw
