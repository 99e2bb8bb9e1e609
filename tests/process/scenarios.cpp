// What the process may do round a threaded CPU call: fork, unload, use OpenMP, or run out of
// resources. The argument names a scenario; with none, the program lists them.

#include <pthread.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <fstream>
#include <thread>

#include "process/library.hpp"

// NOLINTBEGIN(concurrency-mt-unsafe): only the main thread calls setenv and exit.
namespace {

constexpr unsigned kSecondsToHang = 60;
std::atomic<int> threads_started = 0;
std::atomic<int> thread_allowance = 1 << 30;

void host_parallel_region(void (*body)() = [] {}) {
  Library(HOST_OPENMP_LIBRARY).find<void(void (*)())>("in_parallel_region")(body);
}

// The child ends through exit(), so that exit handlers run in it too.
template <class Body>
void in_forked_child(Body body) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(kSecondsToHang);
    body();
    std::exit(0);
  }
  int status = -1;
  require(waitpid(child, &status, 0) == child && status == 0, "the child to exit with 0");
}

void run_with_threads(const Library& library) {
  const int before = threads_started;
  Attention(library).run();
  require(threads_started > before, "the call to start threads");
}

void leave_address_space(rlim_t bytes) {
  rlim_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  const rlimit limit{pages * getpagesize() + bytes, RLIM_INFINITY};
  require(setrlimit(RLIMIT_AS, &limit) == 0, "to limit the address space");
}

void child_of_a_threaded_call_gets_the_result() {
  const Library library;
  run_with_threads(library);
  in_forked_child([&] {
    run_with_threads(library);
    in_forked_child([&] { run_with_threads(library); });
  });
  Attention(library).run();
}

void child_of_an_openmp_host_gets_the_result() {
  const Library library;
  host_parallel_region();
  in_forked_child([&] { run_with_threads(library); });
}

void child_that_loads_the_library_gets_the_result() {
  host_parallel_region();
  in_forked_child([] { run_with_threads(Library()); });
}

void child_forked_during_a_call_gets_the_result() {
  const Library library;
  Attention busy(library, 64);
  busy.run();
  const std::jthread caller([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) busy.run();
  });
  for (int i = 0; i < 3; ++i) {
    std::this_thread::sleep_for(std::chrono::milliseconds(3));
    in_forked_child([&] { run_with_threads(library); });
  }
}

// OpenMP's idle threads outlive the dlclose, and crash on waking if its code is gone.
void unloading_after_a_threaded_call_is_harmless() {
  const Library library;
  run_with_threads(library);
  library.unload();
  require(setuid(getuid()) == 0, "to wake every thread");  // The C library signals them all.
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  Attention(Library()).run();
}

void first_call_runs_in_4_mb_of_address_space() {
  const Library library;
  Attention attention(library);
  leave_address_space(4 << 20);
  attention.prepare();
  attention.run();
}

void later_call_on_more_threads_runs_in_4_mb_of_address_space() {
  setenv("OMP_STACKSIZE", "32M", 1);
  const Library library;
  Attention(library, 8, 2).run();
  Attention attention(library);
  leave_address_space(4 << 20);
  attention.run();
}

void call_runs_when_only_one_more_thread_can_start() {
  const Library library;
  for (const int allowance : {0, 1}) {
    thread_allowance = allowance;
    Attention(library).run();
  }
}

void calls_of_any_size_reuse_the_openmp_threads_of_the_host() {
  const Library library;
  host_parallel_region();
  Attention(library).run();
  const int before = threads_started;
  for (const int heads : {1, 8, 1}) {
    Attention(library, heads).run();
    host_parallel_region();
  }
  require(threads_started == before, "no new thread");
}

void calls_inside_a_parallel_region_start_no_thread() {
  static const Library kLibrary;
  host_parallel_region();
  const int before = threads_started;
  host_parallel_region([] { Attention(kLibrary).run(); });
  require(threads_started == before, "no new thread");
}

void child_obeys_omp_num_threads_and_the_thread_limit() {
  setenv("OMP_NUM_THREADS", "1", 1);
  in_forked_child([] {
    Attention(Library()).run();
    require(threads_started == 0, "no thread under OMP_NUM_THREADS=1");
  });
  setenv("OMP_NUM_THREADS", "4", 1);
  in_forked_child([] {
    Attention(Library(), 8, 1).run();
    require(threads_started == 0, "no thread under a limit of 1");
  });
}

struct Scenario {
  const char* name;
  void (*run)();
};

// CMakeLists.txt makes a test of each of these lines.
#define SCENARIO(name) Scenario(#name, name)
constexpr Scenario kScenarios[] = {
    SCENARIO(child_of_a_threaded_call_gets_the_result),
    SCENARIO(child_of_an_openmp_host_gets_the_result),
    SCENARIO(child_that_loads_the_library_gets_the_result),
    SCENARIO(child_forked_during_a_call_gets_the_result),
    SCENARIO(child_obeys_omp_num_threads_and_the_thread_limit),
    SCENARIO(unloading_after_a_threaded_call_is_harmless),
    SCENARIO(first_call_runs_in_4_mb_of_address_space),
    SCENARIO(later_call_on_more_threads_runs_in_4_mb_of_address_space),
    SCENARIO(call_runs_when_only_one_more_thread_can_start),
    SCENARIO(calls_of_any_size_reuse_the_openmp_threads_of_the_host),
    SCENARIO(calls_inside_a_parallel_region_start_no_thread),
};

}  // namespace

// Every library's threads start here. Past the allowance they fail, as at a container's limit.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" [[gnu::visibility("default")]] int pthread_create(pthread_t* thread,
                                                             const pthread_attr_t* attributes,
                                                             void* (*body)(void*),
                                                             void* argument) noexcept {
  if (thread_allowance-- <= 0) return EAGAIN;
  ++threads_started;
  auto* create = reinterpret_cast<decltype(pthread_create)*>(dlsym(RTLD_NEXT, "pthread_create"));
  return create(thread, attributes, body, argument);
}

int main(int argc, char** argv) {
  setenv("OMP_NUM_THREADS", "4", 1);
  alarm(2 * kSecondsToHang);
  for (const auto& [name, run] : kScenarios) {
    if (argc == 1) std::puts(name);
    if (argc == 2 && std::strcmp(argv[1], name) == 0) return run(), 0;
  }
  require(argc == 1, "the name of a scenario");
}
// NOLINTEND(concurrency-mt-unsafe)
