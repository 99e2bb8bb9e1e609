// The host's side of HIP: the current device, and loading and launching kernels.
#pragma once

#include <cstdint>

#include "plan/backend.hpp"

namespace tw::hip {

// Unless this build has machine code for the device.
std::optional<Refusal> refuse_device(const Device& device);

// Makes a device current, then puts back the one that the thread had.
class DeviceScope {
 public:
  explicit DeviceScope(int index);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  int previous_ = 0;
};

// The Platform's kernels of core/tasks, and its prepare.
template <class Work>
void launch_tasks(const Work& work, const Device& device, void* stream);
void load_tasks(const Device& device);

// Loads a kernel's code on the current device, which its first launch would otherwise do.
void load_function(const void* function);

// A grid holds fewer than 2^32 threads, so a longer one goes in slices. `first_workgroup` lies
// within `arguments`, and tells each slice where it starts.
void launch_in_slices(const void* function, void* arguments, unsigned& first_workgroup,
                      std::int64_t workgroups, int threads, const Device& device, void* stream);

}  // namespace tw::hip
