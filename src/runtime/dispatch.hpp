// The backends and platforms of this build, and the choice among them.
#pragma once

#include <span>

#include "core/backend.hpp"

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

}  // namespace tw
