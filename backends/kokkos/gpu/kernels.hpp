// The common algorithm on one vendor's GPUs. A GPU-enabled Kokkos launches it if the build has one,
// and the vendor's own launcher does otherwise.
#pragma once

#include <cstdint>

#include "plan/backend.hpp"

namespace tw::kokkos {

enum class Cores : std::uint8_t { kMatrix, kOrdinary };

struct Gpu {
  std::optional<Refusal> (*refuse)(const Device& device);
  // Those that compute in this type. The table is empty if the build lacks them.
  KernelTable (*kernels)(DType type, Cores cores);
  void (*prepare)(KernelTable kernels, const Device& device, void* stream);
};

Gpu cuda_gpu();
Gpu hip_gpu();

// For Gpu::kernels. cmake/Kernels.cmake writes them.
KernelTable cuda_kernels(DType type, Cores cores);
KernelTable hip_kernels(DType type, Cores cores);

}  // namespace tw::kokkos
