// The common algorithm on a GPU. Compiled only against a Kokkos with CUDA or HIP.
#pragma once

#include "core/backend.hpp"

namespace tw::kokkos {

// A refusal if this Kokkos was built for another kind of GPU.
Verdict plan_on_gpu(const Problem& problem, const Device& device);
void launch_on_gpu(const Problem& problem, const Plan& plan, const Launch& launch);
void prepare_gpu(const Device& device, void* stream);

}  // namespace tw::kokkos
