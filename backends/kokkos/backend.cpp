// What the kokkos backend takes: any type and any layout, on the CPU if the build has Kokkos, and
// on every GPU that it has a toolkit for.

#include "plan/backend.hpp"

#include <array>

#include "kokkos/algorithm/entry.hpp"
#include "kokkos/cpu/kernels.hpp"
#include "kokkos/cpu/launch.hpp"
#include "kokkos/gpu/kernels.hpp"
#include "plan/error.hpp"
#include "runtime/left_out.hpp"

namespace tw {
namespace kokkos {
namespace {

std::optional<Gpu> gpu_of([[maybe_unused]] const Device& device) {
#ifdef TILEWISE_HAS_CUDA
  if (device.type == DeviceType::kCuda) return cuda_gpu();
#endif
#ifdef TILEWISE_HAS_HIP
  if (device.type == DeviceType::kHip) return hip_gpu();
#endif
  return std::nullopt;
}

std::optional<Refusal> refuse(const Problem& problem, const Device& device) {
  if (const auto gpu = gpu_of(device)) return gpu->refuse(device);
  if (device.type != DeviceType::kCpu) return Refusal{"this build has no toolkit for that GPU"};
#ifndef TILEWISE_HAS_KOKKOS
  return Refusal{text("not in this build (", why_left_out("kokkos"), "); the CPU needs Kokkos")};
#endif
  if (problem.type == DType::kFloat8E4M3)
    return Refusal{"q is float8_e4m3; on the CPU it needs a wider type"};
  return std::nullopt;
}

// Turing's matrix cores have no bf16. A newer card that is limited to Turing's shared memory gets
// Turing's kernels, and so can test them.
KernelTable gpu_kernels(const Gpu& gpu, DType type, const Device& device) {
  if (type == DType::kFloat8E4M3) type = DType::kBFloat16;
  const KernelTable matrix = gpu.kernels(type, Cores::kMatrix);
  const KernelTable ordinary = gpu.kernels(type, Cores::kOrdinary);
  if (device.type == DeviceType::kCuda && device.architecture < 80) return ordinary;
  const bool is_like_turing = device.type == DeviceType::kCuda && device.shared_bytes <= 64 << 10;
  return matrix.empty() || (is_like_turing && !ordinary.empty()) ? ordinary : matrix;
}

// A table for each type, since choosing the CPU's bf16 kernels may ask Linux for AMX.
KernelTable kernels(DType type, const Device& device) {
  if (const auto gpu = gpu_of(device)) return gpu_kernels(*gpu, type, device);
#ifdef TILEWISE_HAS_KOKKOS
  return with_element(type, [&]<class Element>(Element) -> KernelTable {
    static const std::array kTable{cpu_forward_kernel(type), cpu_decode_kernel(type),
                                   cpu_backward_kernel(type)};
    return kTable;
  });
#else
  return {};
#endif
}

void prepare(const Device& device, void* stream) {
  if (const auto gpu = gpu_of(device); gpu && !gpu->refuse(device)) {
    for (const DType type : {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64})
      gpu->prepare(gpu_kernels(*gpu, type, device), device, stream);
  }
#ifdef TILEWISE_HAS_KOKKOS
  if (device.type == DeviceType::kCpu) host_concurrency(0);  // Starts Kokkos, if it will be used.
#endif
}

}  // namespace
}  // namespace kokkos

extern const Backend kKokkosBackend{.name = "kokkos",
                                    .refuse = kokkos::refuse,
                                    .layout = {.largest_head_size = kokkos::kLargestHead},
                                    .kernels = kokkos::kernels,
                                    .prepare = kokkos::prepare};

}  // namespace tw
