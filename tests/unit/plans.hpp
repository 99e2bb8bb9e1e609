// What tests ask of a plan.
#pragma once

#include <string>

#include "plan/kernel.hpp"

// The kernel that takes the prefill route, or that of the backward pass. Null if there is none.
inline const tw::Kernel* prefill_kernel(const tw::Plan& plan) {
  for (const tw::Launch& launch : plan.launches) {
    if (launch.kernel != nullptr && !launch.decodes()) return launch.kernel;
  }
  return nullptr;
}

inline const tw::Kernel* decode_kernel(const tw::Plan& plan) {
  for (const tw::Launch& launch : plan.launches) {
    if (launch.decodes()) return launch.kernel;
  }
  return nullptr;
}

// In order, with a space between them.
inline std::string launch_names(const tw::Plan& plan) {
  std::string names;
  for (const tw::Launch& launch : plan.launches) names.append(" ").append(launch.name);
  return names.empty() ? names : names.substr(1);
}
