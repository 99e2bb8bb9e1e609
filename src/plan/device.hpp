// A device as the planner sees it, and the platform (CPU, CUDA or HIP) through which it is reached.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace tw {

// The values are those of tw_device_type.
enum class DeviceType : std::uint8_t { kCpu, kCuda, kHip };

// All that planning may know of a device, so that it can be tested with no device at all.
struct Device {
  // The number of KV splits decides a result's last bits, so every CPU is planned for as if it had
  // this many cores, whatever its thread count.
  static constexpr int kPlannedCpuCores = 32;

  DeviceType type = DeviceType::kCpu;
  int index = 0;
  std::string name;
  int architecture = 0;             // CUDA: 10 x the compute capability. HIP: 0x942 for gfx942.
  int sm_count = kPlannedCpuCores;  // SMs, or AMD's compute units.
  int shared_bytes = 0;             // The most shared memory that one block may use.
  int threads = 0;                  // On the CPU: the threads allowed, or 0 for all.
  std::string avoided_kernels{};    // If not empty, kernels with this in their names come last.
};

struct DeviceCount {
  int count = 0;
  std::string error;  // The driver's own words, if it could not count.
};

struct Append;
struct Clearing;
struct LaunchContext;
struct MaskBuild;
struct MaskCount;
struct Merge;
struct Plan;
struct Problem;

struct Platform {
  DeviceCount (*count)();
  Device (*describe)(int index);
  // Copies to the host once the stream's earlier work is done.
  void (*read)(const Device& device, void* stream, const void* source, void* host,
               std::size_t bytes);
  // Frees `memory` unless it is null, and then points it at new memory unless `bytes` is 0.
  void (*resize)(const Device& device, void*& memory, std::size_t bytes);
  // Calls enqueue_launches with the device current, and leaves the thread's device as it was.
  void (*run)(const Plan& plan, const Problem& problem, const LaunchContext& context);

  // The kernels of core/tasks, which belong to no backend. `prepare` loads them ahead of time.
  void (*merge)(const Merge& merge, const Device& device, void* stream);
  void (*append)(const Append& append, const Device& device, void* stream);
  void (*clear)(const Clearing& clearing, const Device& device, void* stream);
  void (*build_mask)(const MaskBuild& step, const Device& device, void* stream);
  void (*count_mask)(const MaskCount& count, const Device& device, void* stream);
  void (*prepare)(const Device& device);
};

}  // namespace tw
