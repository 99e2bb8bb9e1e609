// The common algorithm on a GPU. Compiled only against a Kokkos with CUDA or HIP.
#pragma once

#include "plan/backend.hpp"

namespace tw::kokkos {

// A refusal if this Kokkos was built for another kind of GPU.
std::optional<Refusal> refuse_gpu(const Device& device);
KernelTable gpu_kernels(DType type);
void prepare_gpu(const Device& device, void* stream);

}  // namespace tw::kokkos
