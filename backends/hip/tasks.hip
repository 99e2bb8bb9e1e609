// The tasks of core/tasks, one to a thread.

#include "core/tasks/append.hpp"
#include "core/tasks/build_mask.hpp"
#include "core/tasks/count_mask.hpp"
#include "core/tasks/merge.hpp"
#include "core/tasks/unowned.hpp"
#include "hip/isa.cuh"
#include "hip/platform.hpp"
#include "plan/error.hpp"

namespace tw::hip {
namespace {

constexpr int kTaskThreads = 256;

template <class Work>
struct TaskArguments {
  Work work;
  unsigned first_workgroup;
};

template <class Work>
TW_KERNEL(kTaskThreads, 1)
void task_kernel(const TaskArguments<Work> arguments) {
  const std::int64_t workgroup = std::int64_t{arguments.first_workgroup} + isa::workgroup_index();
  const std::int64_t task = workgroup * kTaskThreads + isa::thread_index();
  if (task < arguments.work.tasks()) run_task(arguments.work, task);
}

template <class Work>
const void* task_function() {
  return isa::handle_of<TaskArguments<Work>, task_kernel<Work>>();
}

}  // namespace

template <class Work>
void launch_tasks(const Work& work, const Device& device, void* stream) {
  const DeviceScope scope(device.index);
  TaskArguments<Work> arguments{work, 0};
  launch_in_slices(task_function<Work>(), &arguments, arguments.first_workgroup,
                   ceil_div<std::int64_t>(work.tasks(), kTaskThreads), kTaskThreads, device,
                   stream);
}

template void launch_tasks(const Merge&, const Device&, void*);
template void launch_tasks(const Append&, const Device&, void*);
template void launch_tasks(const Clearing&, const Device&, void*);
template void launch_tasks(const MaskBuild&, const Device&, void*);
template void launch_tasks(const MaskCount&, const Device&, void*);

void load_tasks(const Device& device) {
  const DeviceScope scope(device.index);
  try {
    load_function(task_function<Merge>());
    load_function(task_function<Append>());
    load_function(task_function<Clearing>());
    load_function(task_function<MaskBuild>());
    load_function(task_function<MaskCount>());
  } catch (const Fault&) {
    // Kokkos may still serve a chip that this file was not built for. A task's launch will fail.
    return;
  }
}

}  // namespace tw::hip
