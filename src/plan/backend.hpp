// What the planner asks of a backend: the devices, types and layouts that it takes, and its
// kernels.
#pragma once

#include <optional>

#include "plan/kernel.hpp"
#include "plan/layout.hpp"

namespace tw {

struct Backend {
  const char* name;
  // For a device or a type that it does not take. Pure host code.
  std::optional<Refusal> (*refuse)(const Problem& problem, const Device& device);
  LayoutRule layout;
  // At least those of its kernels whose q has this type.
  KernelTable (*kernels)(DType type, const Device& device);
  // Does ahead of time what a first launch would, if this is the backend made for the device.
  void (*prepare)(const Device& device, void* stream);
};

// For Backend::refuse: tensor cores and matrix cores take neither float32 nor float64.
std::optional<Refusal> refuse_wide_types(const Problem& problem, bool takes_fp8_queries = false);

// For Backend::prepare: loads the kernels that fit the device, which must be current.
void load_kernels(KernelTable kernels, const Device& device);

}  // namespace tw
