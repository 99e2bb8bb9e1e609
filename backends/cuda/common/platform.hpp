// The host's side of CUDA: errors, the current device, and loading kernels.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <optional>

#include "core/kernel_table.hpp"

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
void load_kernels(KernelTable kernels, const Device& device);

// Chooses from the table, and sizes a backward pass's workspace.
Verdict plan_kernel(KernelTable kernels, const Problem& problem, const Device& device,
                    bool takes_fp8 = false);

// Gives the sequences that have few queries to the table's decode kernel, and the others to the
// kernel that plan_tiles chooses.
Verdict plan_with_decoding(KernelTable kernels, const Problem& problem, const Device& device,
                           Verdict (*plan_tiles)(const Problem&, const Device&));

// The Platform's merge, append and clear, and its prepare.
template <class Work>
void launch_tasks(const Work& work, const Device& device, void* stream);
void load_tasks(const Device& device);

// Backend::launch for any backend that plans from a KernelTable.
void launch_planned(const Problem& problem, const Plan& plan, const Launch& launch);

inline constexpr int kAnyNewer = 9999;

// Unless the device is a CUDA one with an architecture from `oldest` to `newest`.
std::optional<Refusal> refuse_device(const Device& device, int oldest, int newest);

}  // namespace tw::cuda
