#include "kokkos/gpu/kernels.hpp"
#include "kokkos/gpu/space.hpp"

namespace tw::kokkos {
namespace {

void start(KernelTable /*kernels*/, const Device& device, void* stream) {
  GpuSpaces::run(device.index, static_cast<Stream>(stream), [](const GpuSpace&) {});
}

// GpuSpaces finds out at the first launch whether Kokkos was built for the card.
std::optional<Refusal> take_any(const Device& /*device*/) { return std::nullopt; }

}  // namespace

// Functions, since clang would compile a constant for the device too.
#ifdef KOKKOS_ENABLE_CUDA
Gpu cuda_gpu() { return {.refuse = take_any, .kernels = cuda_kernels, .prepare = start}; }
#else
Gpu hip_gpu() { return {.refuse = take_any, .kernels = hip_kernels, .prepare = start}; }
#endif

}  // namespace tw::kokkos
