// Runs teams of one on the CPU's cores.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "core/interruption.hpp"
#include "plan/launch.hpp"

namespace tw::kokkos {

// How many teams can run at once, given a context's limit on threads (0 for none).
int host_concurrency(int limit);

// Whether that many tasks keep the threads evenly busy.
inline bool is_plenty(std::int64_t tasks, int threads) {
  return threads == 1 || tasks >= std::int64_t{4} * threads;
}

// The threads that one call may use.
struct HostThreads {
  int count;
  Interruption* interruption = nullptr;  // Null if the call cannot be cancelled.

  explicit HostThreads(const Device& device) : count(host_concurrency(device.threads)) {}
  explicit HostThreads(const LaunchContext& context)
      : count(host_concurrency(context.device.threads)), interruption(context.interruption) {}

  // A long task asks this now and then.
  [[nodiscard]] bool interrupted() const { return interruption != nullptr && interruption->poll(); }

  // Calls task(index, scratch) for each index below `tasks`, unless interrupted, and waits. Tasks
  // start in order, so one may wait for an earlier one. Each scratch starts on a cache line.
  void run(const char* label, std::int64_t tasks, std::size_t scratch_bytes,
           const std::function<void(std::int64_t, void*)>& task) const;
};

}  // namespace tw::kokkos
