// The host's side of CUDA: errors, the current device, and loading kernels.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <optional>

#include "plan/backend.hpp"

namespace tw::cuda {

// Throws Fault unless `status` is success. `action` completes "could not ...".
void check(cudaError_t status, const char* action);

// A function of the driver, found at run time so that the library loads where there is none.
void* driver_function(const char* name);

// Makes a device current, then puts back whatever context the thread had, even none.
class DeviceScope {
 public:
  explicit DeviceScope(int index);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  CUcontext previous_ = nullptr;
};

// Loads a kernel on the current device and raises its shared-memory limit.
void load_function(const void* function, int shared_bytes);

// Loads those of a table's kernels that fit the device.
void load_backend(KernelTable kernels, const Device& device);

// The Platform's kernels of core/tasks, and its prepare.
template <class Work>
void launch_tasks(const Work& work, const Device& device, void* stream);
void load_tasks(const Device& device);

inline constexpr int kAnyNewer = 9999;

// Unless the device is a CUDA one with an architecture from `oldest` to `newest`.
std::optional<Refusal> refuse_device(const Device& device, int oldest, int newest);

}  // namespace tw::cuda
