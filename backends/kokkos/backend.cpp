// Planning and launching for the Kokkos backend.

#include "core/backend.hpp"

#include <atomic>

#include "core/error.hpp"
#include "kokkos/gpu_launch.hpp"
#include "kokkos/host_kernels.hpp"
#include "kokkos/host_launch.hpp"

namespace tw {
namespace kokkos {
namespace {

constexpr int kLargestHead = 576;
constexpr bool kHasGpu = TILEWISE_KOKKOS_HAS_GPU;

Verdict plan(const Problem& problem, const Device& device) {
  if (problem.pass == Pass::kBackward) return Refusal{"has no backward pass"};
  if (problem.is_packed()) return Refusal{"takes no packed batches"};
  if (!kHasGpu && device.type != DeviceType::kCpu) {
    return Refusal{
        "runs only on the CPU in this build; on a GPU, float32, float64 and layouts that "
        "the tuned kernels refuse need a GPU-enabled Kokkos"};
  }
  for (const auto& [name, size] : {std::pair{"q", problem.head_size}, {"v", problem.value_size}}) {
    if (size > kLargestHead)
      return Refusal{text(name, " has head size ", size, "; the limit is ", kLargestHead)};
  }
  if constexpr (kHasGpu) {
    if (device.type != DeviceType::kCpu) return plan_on_gpu(problem, device);
  }
  return Plan{.name = host_kernel(problem.type).name};
}

// Tall tiles stage each key less often, but every thread needs a few tiles to balance the load.
int choose_tile_rows(const Problem& problem, const HostKernel& kernel, int threads) {
  constexpr std::int64_t kTilesPerThread = 4;
  int rows = kernel.most_rows;
  while (rows > kernel.block_rows && (rows / 2 >= problem.queries ||
                                      (threads > 1 && Schedule<std::int64_t>::count(problem, rows) <
                                                          kTilesPerThread * threads))) {
    rows /= 2;
  }
  return rows;
}

void launch(const Problem& problem, [[maybe_unused]] const Plan& plan, const Launch& launch) {
  if constexpr (kHasGpu) {
    if (launch.device.type != DeviceType::kCpu) return launch_on_gpu(problem, plan, launch);
  }
  const HostKernel& kernel = host_kernel(problem.type);
  const int threads = host_concurrency(launch.device.processors);
  const int tile_rows = choose_tile_rows(problem, kernel, threads);
  const Schedule<std::int64_t> schedule(problem, tile_rows, threads);
  const auto teams = static_cast<int>(smaller<std::int64_t>(threads, schedule.size()));

  std::atomic<std::int64_t> next = 0;
  run_host_teams("tilewise::forward", teams, kernel.scratch_bytes(problem, tile_rows),
                 [&](void* scratch) {
                   for (std::int64_t index = next++; index < schedule.size(); index = next++) {
                     kernel.attend(problem, schedule[index], tile_rows, scratch);
                   }
                 });
}

void prepare(const Device& device, [[maybe_unused]] void* stream) {
  if constexpr (kHasGpu) prepare_gpu(device, stream);
  if (device.type == DeviceType::kCpu) host_concurrency(0);  // Starts Kokkos, if it will be used.
}

}  // namespace
}  // namespace kokkos

extern const Backend kKokkosBackend{"kokkos", kokkos::plan, kokkos::launch, kokkos::prepare};

}  // namespace tw
