// Three launchers run the same task loop. A launch takes the first that can serve it:
//
//   Kokkos       if its host space is OpenMP and it is running
//   OpenMP       whose idle threads PyTorch and the host program share. A pool of our own would
//                compete with them, since they spin for milliseconds after each parallel region
//   new threads  wherever OpenMP could hang or exit (see openmp_guard.hpp), or is missing
//
// Kokkos's other host spaces are not used. Serial has one thread, and Threads may only be called
// from the thread that started it.

#include "kokkos/cpu/launch.hpp"

#include <Kokkos_Core.hpp>
#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "kokkos/cpu/openmp_guard.hpp"
#include "kokkos/lifetime.hpp"

namespace tw::kokkos {
namespace {

using HostSpace = Kokkos::DefaultHostExecutionSpace;

// Runs tasks until none is left, given a worker's scratch.
using TaskLoop = std::function<void(void*)>;

constexpr std::size_t kCacheLine = 64;

void* aligned(void* memory, std::size_t bytes) {
  std::size_t capacity = bytes + kCacheLine;
  return std::align(kCacheLine, bytes, memory, capacity);
}

// Scratch for each worker of a launch that Kokkos does not run.
class Scratch {
 public:
  Scratch(int workers, std::size_t bytes)
      : bytes_(bytes), memory_(new std::byte[(bytes + kCacheLine) * workers]) {}

  [[nodiscard]] void* of(int worker) const {
    return aligned(&memory_[(bytes_ + kCacheLine) * worker], bytes_);
  }

 private:
  std::size_t bytes_;
  std::unique_ptr<std::byte[]> memory_;
};

#ifdef _OPENMP
int available_threads() {
  const bool nested = omp_get_active_level() >= omp_get_max_active_levels();
  return nested ? 1 : std::min(omp_get_max_threads(), omp_get_thread_limit());
}

// A nested region has no pool: OpenMP would start new threads for it each time.
bool openmp_can_launch(int threads) { return omp_get_level() == 0 && can_enter_openmp(threads); }
#else
int available_threads() { return std::max<int>(std::thread::hardware_concurrency(), 1); }
bool openmp_can_launch(int /*threads*/) { return false; }
#endif

bool kokkos_can_launch() {
  if constexpr (!is_openmp<HostSpace>()) return false;
  if (is_running()) return openmp_can_launch(HostSpace().concurrency());
  // Starting a GPU build of Kokkos would claim a card, or abort without one, so only the host
  // program may do that.
  return std::is_same_v<HostSpace, Kokkos::DefaultExecutionSpace> &&
         openmp_can_launch(available_threads()) && ensure_running();
}

void run_with_kokkos(const char* label, int workers, std::size_t scratch_bytes,
                     const TaskLoop& loop) {
  // Level-0 scratch is nominally 32 KB on a host, less than a tile needs.
  constexpr int kLevel = 1;
  // An instance has one pool of scratch, and Kokkos 3 does not guard it.
  static std::mutex instance;
  const std::scoped_lock lock(instance);
  using Policy = Kokkos::TeamPolicy<HostSpace>;
  const std::size_t padded = scratch_bytes + kCacheLine;
  Kokkos::parallel_for(
      label, Policy(workers, 1).set_scratch_size(kLevel, Kokkos::PerTeam(static_cast<int>(padded))),
      [&](const Policy::member_type& team) {
        loop(aligned(team.team_scratch(kLevel).get_shmem(padded), scratch_bytes));
      });
  HostSpace().fence();
}

// The region has all `threads` even if there are fewer workers. GCC's runtime ends the threads
// that a smaller region leaves out, and has to start them again for the next full one.
void run_with_openmp([[maybe_unused]] int threads, int workers, std::size_t scratch_bytes,
                     const TaskLoop& loop) {
  const Scratch scratch(workers, scratch_bytes);
#ifdef _OPENMP
#pragma omp parallel for schedule(static, 1) num_threads(threads)
#endif
  for (int worker = 0; worker < workers; ++worker) loop(scratch.of(worker));
}

void run_with_new_threads(int workers, std::size_t scratch_bytes, const TaskLoop& loop) {
  const Scratch scratch(workers, scratch_bytes);
  std::atomic<bool> finished = false;  // Short tasks may run out before every thread has started.
  std::vector<std::jthread> others;
  try {
    for (int worker = 1; worker < workers && !finished; ++worker) {
      others.emplace_back([&, worker] {
        loop(scratch.of(worker));
        finished = true;
      });
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): fewer threads run every task.
  }
  loop(scratch.of(0));
}

// Only the calling thread can notice an interruption, so it must not sleep at the launcher's
// barrier while other workers finish long tasks. Its naps add at most a sixteenth to that wait.
void poll_while_busy(Interruption& interruption, const std::atomic<int>& busy_workers) {
  using namespace std::chrono_literals;
  using Clock = std::chrono::steady_clock;
  for (const auto start = Clock::now(); busy_workers != 0 && !interruption.poll();) {
    if (const auto waited = Clock::now() - start; waited < 1ms) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min<Clock::duration>(waited / 16, 50ms));
    }
  }
}

}  // namespace

int host_concurrency(int limit) {
  if (limit == 1) return 1;
  const int available = kokkos_can_launch() ? HostSpace().concurrency() : available_threads();
  return limit == 0 ? available : std::min(limit, available);
}

void HostThreads::run(const char* label, std::int64_t tasks, std::size_t scratch_bytes,
                      const std::function<void(std::int64_t, void*)>& task) const {
  if (tasks == 0 || interrupted()) return;
  const auto workers = static_cast<int>(std::min<std::int64_t>(count, tasks));
  std::atomic<std::int64_t> next = 0;
  std::atomic<int> busy_workers = 0;
  const auto loop = [&](void* scratch) {
    ++busy_workers;
    for (std::int64_t index = next++; index < tasks && !interrupted(); index = next++)
      task(index, scratch);
    --busy_workers;
    if (interruption != nullptr && interruption->is_caller())
      poll_while_busy(*interruption, busy_workers);
  };
  // One worker needs no launcher, which also lets single-threaded callers run side by side.
  if (workers == 1) return loop(Scratch(1, scratch_bytes).of(0));
  if (kokkos_can_launch()) return run_with_kokkos(label, workers, scratch_bytes, loop);
  if (openmp_can_launch(count)) return run_with_openmp(count, workers, scratch_bytes, loop);
  run_with_new_threads(workers, scratch_bytes, loop);
}

}  // namespace tw::kokkos
