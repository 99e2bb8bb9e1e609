// What the runtime asks of a backend, and of the platform that it runs on.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <variant>

#include "core/problem.hpp"

namespace tw {

// The values are those of tw_device_type.
enum class DeviceType : std::uint8_t { kCpu, kCuda, kHip };

// All that planning may know of a device, so that it can be tested with no device at all.
struct Device {
  DeviceType type = DeviceType::kCpu;
  int index = 0;
  std::string name;
  int architecture = 0;  // CUDA: 10 x the compute capability.
  int processors = 0;    // Multiprocessors; on the CPU, the threads allowed, or 0 for all.
  int shared_bytes = 0;  // The most that one thread block may use.
};

struct Append;
struct Clearing;
struct Merge;

struct Platform {
  int (*count)();
  Device (*describe)(int index);
  // Copies to the host once the stream's earlier work is done.
  void (*read)(const Device& device, void* stream, const void* source, void* host,
               std::size_t bytes);
  // These belong to no backend. `prepare` does now what their first calls would.
  void (*merge)(const Merge& merge, const Device& device, void* stream);
  void (*append)(const Append& append, const Device& device, void* stream);
  void (*clear)(const Clearing& clearing, const Device& device, void* stream);
  void (*prepare)(const Device& device);
};

struct Kernel;

struct Plan {
  const char* name = "";
  const Kernel* kernel = nullptr;   // For backends that keep a table of them.
  const Kernel* decoder = nullptr;  // Beside it or in its place, for sequences with few queries.
  std::int64_t blocks = 0;
  std::size_t workspace_bytes = 0;
};

struct Refusal {
  std::string reason;
};

using Verdict = std::variant<Plan, Refusal>;

struct Launch {
  const Device& device;
  void* stream;
  void* workspace;
};

struct Backend {
  const char* name;
  // Pure host code.
  Verdict (*plan)(const Problem& problem, const Device& device);
  // On a GPU, only enqueues. Not called for a forward pass that has no rows. A backward pass with
  // no rows or no keys still has zeros to write.
  void (*launch)(const Problem& problem, const Plan& plan, const Launch& launch);
  // Does ahead of time what a first launch would, if this is the backend made for the device.
  void (*prepare)(const Device& device, void* stream);
};

}  // namespace tw
