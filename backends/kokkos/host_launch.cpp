// Kokkos launches the teams when it can give them every core. A Serial-only Kokkos cannot, nor can
// one that the host program has finalised; there an OpenMP loop runs the same body.

#include "kokkos/host_launch.hpp"

#include <Kokkos_Core.hpp>
#include <atomic>
#include <memory>
#include <mutex>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "kokkos/lifetime.hpp"

namespace tw::kokkos {
namespace {

using HostSpace = Kokkos::DefaultHostExecutionSpace;

constexpr std::size_t kCacheLine = 64;

// Level-0 scratch is nominally 32 KB on a host, less than a tile needs.
constexpr int kScratchLevel = 1;

void* aligned(void* memory, std::size_t bytes) {
  std::size_t room = bytes + kCacheLine;
  return std::align(kCacheLine, bytes, memory, room);
}

// Starting a GPU build of Kokkos would claim a card, or abort without one, so only the host
// program may do that.
bool kokkos_has_every_core() {
  if (is_serial<HostSpace>()) return false;
  return std::is_same_v<HostSpace, Kokkos::DefaultExecutionSpace> ? ensure_running() : is_running();
}

void run_with_kokkos(const char* label, int teams, std::size_t scratch_bytes,
                     const std::function<void(void*)>& body) {
  // An instance has one pool of scratch, and Kokkos 3 does not guard it.
  static std::mutex instance;
  const std::scoped_lock lock(instance);
  using Policy = Kokkos::TeamPolicy<HostSpace>;
  const std::size_t padded = scratch_bytes + kCacheLine;
  Kokkos::parallel_for(
      label,
      Policy(teams, 1).set_scratch_size(kScratchLevel, Kokkos::PerTeam(static_cast<int>(padded))),
      [&](const Policy::member_type& team) {
        body(aligned(team.team_scratch(kScratchLevel).get_shmem(padded), scratch_bytes));
      });
  HostSpace().fence();
}

void run_with_openmp(int teams, std::size_t scratch_bytes, const std::function<void(void*)>& body) {
  const std::size_t padded = scratch_bytes + kCacheLine;
  const auto memory = std::make_unique_for_overwrite<std::byte[]>(padded * teams);
#ifdef _OPENMP
#pragma omp parallel for num_threads(teams) if (teams > 1)
#endif
  for (int team = 0; team < teams; ++team) body(aligned(&memory[padded * team], scratch_bytes));
}

}  // namespace

int host_concurrency(int limit) {
  int available = 1;
#ifdef _OPENMP
  available = omp_get_max_threads();
#endif
  if (kokkos_has_every_core()) available = HostSpace().concurrency();
  return limit == 0 ? available : std::min(limit, available);
}

void run_host_tasks(const char* label, std::int64_t tasks, int threads, std::size_t scratch_bytes,
                    const std::function<void(std::int64_t, void*)>& task) {
  if (tasks == 0) return;
  const auto teams = static_cast<int>(std::min<std::int64_t>(threads, tasks));
  std::atomic<std::int64_t> next = 0;
  const auto body = [&](void* scratch) {
    for (std::int64_t index = next++; index < tasks; index = next++) task(index, scratch);
  };
  // One team needs no launcher, which also lets single-threaded callers run side by side.
  if (teams > 1 && kokkos_has_every_core()) {
    run_with_kokkos(label, teams, scratch_bytes, body);
  } else {
    run_with_openmp(teams, scratch_bytes, body);
  }
}

}  // namespace tw::kokkos
