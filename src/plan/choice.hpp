// Choosing from a backend's table: of the kernels that have the features and fit the device, the
// one that should finish first.
#pragma once

#include "plan/kernel.hpp"
#include "plan/refusal.hpp"

namespace tw {

// `route` is kPrefill or kDecode.
OrRefusal<const Kernel*> choose_kernel(KernelTable kernels, Features route, const Problem& problem,
                                       const Device& device);

}  // namespace tw
