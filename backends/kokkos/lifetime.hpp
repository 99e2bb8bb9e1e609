// Starting and finalising a Kokkos that may belong to the host program, in versions 3.4 to 5.x.
//
// Kokkos starts once in a process and can never restart. We start it only if nobody has, and
// finalise it only if we did.
#pragma once

#include <unistd.h>

#include <Kokkos_Core.hpp>
#include <cstdlib>
#include <mutex>
#include <type_traits>

namespace tw::kokkos {

template <class Space>
constexpr bool is_openmp() {
#ifdef KOKKOS_ENABLE_OPENMP
  return std::is_same_v<Space, Kokkos::OpenMP>;
#else
  return false;
#endif
}

inline bool is_running() { return Kokkos::is_initialized(); }

// A GPU build of Kokkos starts on `device`.
inline bool ensure_running([[maybe_unused]] int device = 0) {
  static std::once_flag once;
  std::call_once(once, [&] {
#if KOKKOS_VERSION >= 30700
    if (Kokkos::is_initialized() || Kokkos::is_finalized()) return;
    Kokkos::initialize(
        Kokkos::InitializationSettings().set_disable_warnings(true).set_device_id(device));
#else
    if (Kokkos::is_initialized()) return;
    Kokkos::InitArguments arguments;
    arguments.disable_warnings = true;
    Kokkos::initialize(arguments);
#endif
    // A forked child inherits the handler, but not the threads or the GPU that it would wait for.
    static const pid_t owner = getpid();
    static_cast<void>(std::atexit([] {
      if (getpid() == owner && Kokkos::is_initialized()) Kokkos::finalize();
    }));
  });
  return is_running();
}

}  // namespace tw::kokkos
