// The tasks of core/merge.hpp, one to a thread at a time.

#include "core/merge.hpp"
#include "cuda/common/launch.cuh"

namespace tw::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kMostBlocksPerProcessor = 256;

__global__ void __launch_bounds__(kThreads) merge_kernel(const __grid_constant__ Merge merge) {
  for (std::int64_t task = std::int64_t{blockIdx.x} * kThreads + threadIdx.x; task < merge.tasks();
       task += std::int64_t{gridDim.x} * kThreads) {
    run_merge_task(merge, task);
  }
}

}  // namespace

void launch_merge(const Merge& merge, const Device& device, void* stream) {
  const DeviceScope scope(device.index);
  const auto blocks = smaller<std::int64_t>(ceil_div<std::int64_t>(merge.tasks(), kThreads),
                                            kMostBlocksPerProcessor * device.processors);
  load_kernel(merge_kernel);
  launch_kernel(merge_kernel, merge, {blocks, kThreads}, stream);
}

void load_merge(const Device& device) {
  if (refuse_device(device, 75, kAnyNewer)) return;
  const DeviceScope scope(device.index);
  load_kernel(merge_kernel);
}

}  // namespace tw::cuda
