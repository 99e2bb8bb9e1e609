// Runs teams of one on the CPU's cores.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace tw::kokkos {

// How many teams can run at once, given a context's limit on threads (0 for none).
int host_concurrency(int limit);

// Whether that many tasks keep the threads evenly busy.
inline bool is_plenty(std::int64_t tasks, int threads) {
  return threads == 1 || tasks >= std::int64_t{4} * threads;
}

// Calls task(index, scratch) for each index below `tasks`, and waits. Tasks start in order, so one
// may wait for an earlier one. Each scratch starts on a cache line.
void run_host_tasks(const char* label, std::int64_t tasks, int threads, std::size_t scratch_bytes,
                    const std::function<void(std::int64_t, void*)>& task);

}  // namespace tw::kokkos
