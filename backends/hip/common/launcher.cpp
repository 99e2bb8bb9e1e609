#include "hip/platform.hpp"
#include "kokkos/gpu/kernels.hpp"

tw::kokkos::Gpu tw::kokkos::hip_gpu() {
  return {.refuse = hip::refuse_device,
          .kernels = hip_kernels,
          .prepare = [](KernelTable kernels, const Device& device, void* /*stream*/) {
            const hip::DeviceScope scope(device.index);
            load_kernels(kernels, device);
          }};
}
