// What the kokkos backend takes: any type but fp8 queries and any layout, wherever Kokkos runs.

#include "plan/backend.hpp"

#include <array>

#include "kokkos/algorithm/entry.hpp"
#include "kokkos/cpu/kernels.hpp"
#include "kokkos/cpu/launch.hpp"
#include "kokkos/gpu/kernels.hpp"

namespace tw {
namespace kokkos {
namespace {

constexpr bool kHasGpu = TILEWISE_KOKKOS_HAS_GPU;

std::optional<Refusal> refuse(const Problem& problem, const Device& device) {
  if (device.type != DeviceType::kCpu) {
    if constexpr (kHasGpu) {
      if (auto refusal = refuse_gpu(device)) return refusal;
    } else {
      return Refusal{
          "runs only on the CPU in this build; on a GPU, float32, float64 and layouts that "
          "the tuned kernels refuse need a GPU-enabled Kokkos"};
    }
  }
  if (problem.type == DType::kFloat8E4M3) return Refusal{"q is float8_e4m3; needs a wider type"};
  return std::nullopt;
}

// A table for each type, since choosing the bf16 kernels may ask Linux for AMX.
KernelTable kernels(DType type, [[maybe_unused]] const Device& device) {
  if constexpr (kHasGpu) {
    if (device.type != DeviceType::kCpu) return gpu_kernels(type);
  }
  return with_element(type, [&]<class Element>(Element) -> KernelTable {
    static const std::array kTable{cpu_forward_kernel(type), cpu_decode_kernel(type),
                                   cpu_backward_kernel(type)};
    return kTable;
  });
}

void prepare(const Device& device, [[maybe_unused]] void* stream) {
  if constexpr (kHasGpu) prepare_gpu(device, stream);
  if (device.type == DeviceType::kCpu) host_concurrency(0);  // Starts Kokkos, if it will be used.
}

}  // namespace
}  // namespace kokkos

extern const Backend kKokkosBackend{.name = "kokkos",
                                    .refuse = kokkos::refuse,
                                    .layout = {.largest_head_size = kokkos::kLargestHead},
                                    .kernels = kokkos::kernels,
                                    .prepare = kokkos::prepare};

}  // namespace tw
