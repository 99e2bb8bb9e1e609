// The tasks of core/merge.hpp, one to a thread.

#include "core/error.hpp"
#include "core/merge.hpp"
#include "hip/isa.cuh"
#include "hip/platform.hpp"

namespace tw::hip {
namespace {

constexpr int kMergeThreads = 256;

struct MergeArguments {
  Merge merge;
  unsigned first_workgroup;
};

TW_KERNEL(kMergeThreads, 1)
void merge_kernel(const MergeArguments arguments) {
  const std::int64_t workgroup = std::int64_t{arguments.first_workgroup} + isa::workgroup_index();
  const std::int64_t task = workgroup * kMergeThreads + isa::thread_index();
  if (task < arguments.merge.tasks()) run_merge_task(arguments.merge, task);
}

}  // namespace

void launch_merge(const Merge& merge, const Device& device, void* stream) {
  const DeviceScope scope(device.index);
  MergeArguments arguments{merge, 0};
  launch_in_slices(isa::handle_of<MergeArguments, merge_kernel>(), &arguments,
                   arguments.first_workgroup, ceil_div<std::int64_t>(merge.tasks(), kMergeThreads),
                   kMergeThreads, {device, stream, nullptr});
}

void load_merge(const Device& device) {
  const DeviceScope scope(device.index);
  try {
    load_function(isa::handle_of<MergeArguments, merge_kernel>());
  } catch (const Fault&) {
    return;  // Kokkos may still serve a chip that this file was not built for. A merge will say so.
  }
}

}  // namespace tw::hip
