#include "kokkos/cpu/openmp_guard.hpp"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <cstddef>
#include <fstream>
#include <latch>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

namespace tw::kokkos {
namespace {

// Linux flags a process that has forked and not called exec. See proc_pid_stat(5), field 9.
bool was_forked_before_loading() {
  constexpr unsigned kForkedWithoutExec = 0x40;  // PF_FORKNOEXEC
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line, '\0');
  std::istringstream fields(line.substr(line.rfind(')') + 1));  // Field 2 is "(any name)".
  std::string skipped;
  for (int field = 3; field < 9; ++field) fields >> skipped;
  unsigned flags = 0;
  fields >> flags;
  return (flags & kForkedWithoutExec) != 0;
}

// The host program may have used OpenMP and forked before it loaded the library, or do so later.
bool forked = was_forked_before_loading();
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

// Under a limit on address space, OpenMP and Kokkos are used only while it is far away.
bool has_address_space(int threads) {
  // A stack usually takes 8 MB, a malloc arena 64 MB, and a task's scratch under 2 MB.
  constexpr std::size_t kBytesPerThread = 128 << 20;
  rlimit limit{};
  if (getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur == RLIM_INFINITY) return true;
  const std::size_t bytes = kBytesPerThread * threads;
  void* trial = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return trial != MAP_FAILED && munmap(trial, bytes) == 0;
}

// Finds any other limit, such as a container's on the number of processes, by trying.
bool can_start_threads(int count) {
  std::latch all_started(1);
  std::vector<std::jthread> threads;
  bool started = true;
  try {
    for (int i = 0; i < count; ++i) threads.emplace_back([&] { all_started.wait(); });
  } catch (const std::exception&) {
    started = false;
  }
  all_started.count_down();
  return started;
}

}  // namespace

bool can_enter_openmp(int threads) {
  // OpenMP keeps the threads of each caller's latest region, and starts only those that it lacks.
  thread_local int pooled = 1;
  if (forked || !has_address_space(threads)) return false;
  if (threads > pooled && !can_start_threads(threads - pooled)) return false;
  pooled = threads;
  return true;
}

}  // namespace tw::kokkos
