// Whether a parallel region is safe to enter.
//
// OpenMP has no way to report a failure. GCC's runtime prints and exits when it cannot start a
// thread, and in a forked child it waits for ever for threads that only the parent has.
#pragma once

namespace tw::kokkos {

// Whether the calling thread can enter a parallel region of that many threads now.
bool can_enter_openmp(int threads);

}  // namespace tw::kokkos
