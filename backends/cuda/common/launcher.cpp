#include "cuda/runtime/platform.hpp"
#include "kokkos/gpu/kernels.hpp"

tw::kokkos::Gpu tw::kokkos::cuda_gpu() {
  return {.refuse =
              [](const Device& device) { return cuda::refuse_device(device, 75, cuda::kAnyNewer); },
          .kernels = cuda_kernels,
          .prepare = [](KernelTable kernels, const Device& device,
                        void* /*stream*/) { cuda::load_backend(kernels, device); }};
}
