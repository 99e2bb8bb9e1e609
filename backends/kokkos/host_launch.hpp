// Runs teams of one on the CPU's cores.
#pragma once

#include <cstddef>
#include <functional>

namespace tw::kokkos {

// How many teams can run at once, given a context's limit on threads (0 for none).
int host_concurrency(int limit);

// Calls body(scratch) once in each of `teams` teams, and waits. Each scratch starts on a cache
// line.
void run_host_teams(const char* label, int teams, std::size_t scratch_bytes,
                    const std::function<void(void*)>& body);

}  // namespace tw::kokkos
