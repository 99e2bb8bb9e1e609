// The tasks of core/tasks, one to a thread at a time.

#include "core/tasks/append.hpp"
#include "core/tasks/build_mask.hpp"
#include "core/tasks/count_mask.hpp"
#include "core/tasks/merge.hpp"
#include "core/tasks/unowned.hpp"
#include "cuda/runtime/launch.cuh"

namespace tw::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kMostBlocksPerSm = 256;

template <class Work>
__global__ void __launch_bounds__(kThreads) task_kernel(const __grid_constant__ Work work) {
  for (std::int64_t task = std::int64_t{blockIdx.x} * kThreads + threadIdx.x; task < work.tasks();
       task += std::int64_t{gridDim.x} * kThreads) {
    run_task(work, task);
  }
}

}  // namespace

template <class Work>
void launch_tasks(const Work& work, const Device& device, void* stream) {
  const DeviceScope scope(device.index);
  const auto blocks = smaller<std::int64_t>(ceil_div<std::int64_t>(work.tasks(), kThreads),
                                            kMostBlocksPerSm * device.sm_count);
  if (blocks != 0) launch_kernel(task_kernel<Work>, work, {blocks, kThreads}, stream);
}

template void launch_tasks(const Merge&, const Device&, void*);
template void launch_tasks(const Append&, const Device&, void*);
template void launch_tasks(const Clearing&, const Device&, void*);
template void launch_tasks(const MaskBuild&, const Device&, void*);
template void launch_tasks(const MaskCount&, const Device&, void*);

void load_tasks(const Device& device) {
  if (refuse_device(device, 75, kAnyNewer)) return;
  const DeviceScope scope(device.index);
  load_kernel(task_kernel<Merge>);
  load_kernel(task_kernel<Append>);
  load_kernel(task_kernel<Clearing>);
  load_kernel(task_kernel<MaskBuild>);
  load_kernel(task_kernel<MaskCount>);
}

}  // namespace tw::cuda
