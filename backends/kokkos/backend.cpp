// Planning and launching for the Kokkos backend.

#include "core/backend.hpp"

#include "core/error.hpp"
#include "kokkos/decode.hpp"
#include "kokkos/gpu_launch.hpp"
#include "kokkos/host_kernels.hpp"
#include "kokkos/host_launch.hpp"

namespace tw {
namespace kokkos {
namespace {

constexpr int kLargestHead = 576;
constexpr bool kHasGpu = TILEWISE_KOKKOS_HAS_GPU;

Verdict plan(const Problem& problem, const Device& device) {
  if (!kHasGpu && device.type != DeviceType::kCpu) {
    return Refusal{
        "runs only on the CPU in this build; on a GPU, float32, float64 and layouts that "
        "the tuned kernels refuse need a GPU-enabled Kokkos"};
  }
  for (const auto& [name, size] : {std::pair{"q", problem.head_size}, {"v", problem.value_size}}) {
    if (size > kLargestHead)
      return Refusal{text(name, " has head size ", size, "; the limit is ", kLargestHead)};
  }
  if (problem.type == DType::kFloat8E4M3) return Refusal{"q is float8_e4m3; needs a wider type"};
  if constexpr (kHasGpu) {
    if (device.type != DeviceType::kCpu) return plan_on_gpu(problem, device);
  }
  if (problem.pass == Pass::kBackward) return plan_backward_on_host(problem);
  return plan_both_ways(problem, plan_forward_on_host, plan_decode_on_host);
}

void launch(const Problem& problem, [[maybe_unused]] const Plan& plan, const Launch& launch) {
  if constexpr (kHasGpu) {
    if (launch.device.type != DeviceType::kCpu) return launch_on_gpu(problem, plan, launch);
  }
  const int threads = host_concurrency(launch.device.processors);
  if (problem.pass == Pass::kBackward)
    return run_backward_on_host(problem, threads, launch.workspace);
  if (has_tiled_sequences(problem))
    run_forward_on_host(without_decoded_sequences(problem), threads);
  if (has_decoded_sequences(problem)) run_decode_on_host(problem, threads, launch.workspace);
}

void prepare(const Device& device, [[maybe_unused]] void* stream) {
  if constexpr (kHasGpu) prepare_gpu(device, stream);
  if (device.type == DeviceType::kCpu) host_concurrency(0);  // Starts Kokkos, if it will be used.
}

}  // namespace
}  // namespace kokkos

extern const Backend kKokkosBackend{"kokkos", kokkos::plan, kokkos::launch, kokkos::prepare};

}  // namespace tw
