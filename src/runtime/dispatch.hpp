// The backends and platforms of this build, and the choice among them.
#pragma once

#include <span>

#include "plan/backend.hpp"

namespace tw {

// Fastest first.
std::span<const Backend* const> backends();

// Null if this build has no backend for such devices.
const Platform* platform_of(DeviceType type);

struct Choice {
  const Backend* backend;
  Plan plan;
};

// The named backend's plan, or for null and "auto" the first that accepts. Throws Fault, with
// each backend's reason.
Choice choose_backend(const char* name, const Problem& problem, const Device& device);

// The backend that choose_backend would give if the caller first padded the head sizes and copied
// the tensors to suit Backend::layout. Null if none would accept even then.
const Backend* choose_backend_for_copies(const char* name, const Problem& problem,
                                         const Device& device);

}  // namespace tw
