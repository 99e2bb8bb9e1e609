#include "runtime/dispatch.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <string_view>
#include <utility>

#include "core/tasks/append.hpp"
#include "core/tasks/build_mask.hpp"
#include "core/tasks/count_mask.hpp"
#include "core/tasks/merge.hpp"
#include "core/tasks/unowned.hpp"
#include "kokkos/cpu/launch.hpp"
#include "plan/error.hpp"
#include "plan/planner.hpp"
#include "runtime/left_out.hpp"

namespace tw {

extern const Backend kSm90Backend;
extern const Backend kSm80Backend;
extern const Backend kSm75Backend;
extern const Backend kHipBackend;
extern const Backend kKokkosBackend;
extern const Platform kCudaPlatform;
extern const Platform kHipPlatform;

namespace {

constexpr std::array<std::string_view, 5> kKnownBackends{"sm90", "sm80", "sm75", "hip", "kokkos"};

constexpr std::array kBackends{
#ifdef TILEWISE_HAS_SM90
    &kSm90Backend,
#endif
#ifdef TILEWISE_HAS_SM80
    &kSm80Backend,
#endif
#ifdef TILEWISE_HAS_SM75
    &kSm75Backend,
#endif
#ifdef TILEWISE_HAS_HIP
    &kHipBackend,
#endif
    &kKokkosBackend,
};

template <class Work>
void run_on_host(const Work& work, const Device& /*device*/, void* /*stream*/) {
  for (std::int64_t task = 0; task < work.tasks(); ++task) run_task(work, task);
}

// Reading a boolean mask on one core could take longer than attention does on all of them.
template <class Work>
void run_on_cores(const Work& work, const Device& device, [[maybe_unused]] void* stream) {
#ifdef TILEWISE_HAS_KOKKOS
  constexpr std::int64_t kTasksInARun = 512;
  const std::int64_t tasks = work.tasks();
  kokkos::HostThreads(device).run(
      "tilewise::block_mask", ceil_div(tasks, kTasksInARun), 0, [&](std::int64_t run, void*) {
        const std::int64_t end = smaller((run + 1) * kTasksInARun, tasks);
        for (std::int64_t task = run * kTasksInARun; task < end; ++task) run_task(work, task);
      });
#else
  run_on_host(work, device, stream);
#endif
}

constexpr Platform kHostPlatform{
    .count = [] { return DeviceCount{.count = 1}; },
    .describe = [](int) { return Device{.name = "CPU"}; },
    .read = [](const Device&, void*, const void* source, void* host,
               std::size_t bytes) { std::memcpy(host, source, bytes); },
    .resize =
        [](const Device&, void*& memory, std::size_t bytes) {
          operator delete(std::exchange(memory, nullptr));
          if (bytes != 0) memory = operator new(bytes);
        },
    .run = enqueue_launches,
    .merge = run_on_host,
    .append = run_on_host,
    .clear = run_on_host,
    .build_mask = run_on_cores,
    .count_mask = run_on_cores,
    .prepare = [](const Device&) {},
};

bool is_auto(const char* name) { return name == nullptr || std::string_view(name) == "auto"; }

bool is_wanted(const Backend& backend, const char* name) {
  return is_auto(name) || std::string_view(name) == backend.name;
}

// Top-k is the one exception to "a named backend runs its own kernels or refuses". Every backend
// must compute it, and only sm90 has a kernel for it. So where a backend's own table has nothing
// for such a problem, it borrows the common algorithm's. Its own limits on devices, types and
// layouts still apply, and the plan names the kernel that will run.
OrRefusal<Plan> plan_on(const Backend& backend, const Problem& problem, const Device& device) {
  OrRefusal<Plan> own = make_plan(backend, problem, device);
  const bool may_borrow = problem.top_k && &backend != &kKokkosBackend;
  if (!may_borrow || std::holds_alternative<Plan>(own)) return own;
  Backend borrowing = backend;
  borrowing.kernels = kKokkosBackend.kernels;
  return make_plan(borrowing, problem, device);
}

}  // namespace

std::span<const Backend* const> backends() { return kBackends; }

const Platform* platform_of(DeviceType type) {
#ifdef TILEWISE_HAS_CUDA
  if (type == DeviceType::kCuda) return &kCudaPlatform;
#endif
#ifdef TILEWISE_HAS_HIP
  if (type == DeviceType::kHip) return &kHipPlatform;
#endif
  return type == DeviceType::kCpu ? &kHostPlatform : nullptr;
}

Choice choose_backend(const char* name, const Problem& problem, const Device& device) {
  const bool any = is_auto(name);
  std::string reasons;
  for (const Backend* backend : kBackends) {
    if (!is_wanted(*backend, name)) continue;
    OrRefusal<Plan> verdict = plan_on(*backend, problem, device);
    if (Plan* plan = std::get_if<Plan>(&verdict)) return {backend, std::move(*plan)};
    reasons.append(any ? "\n  " : "").append(backend->name).append(": ");
    reasons.append(std::get<Refusal>(verdict).reason);
  }
  if (any) throw Fault(Failure::kUnsupported, "no backend takes this problem:" + reasons);
  if (!reasons.empty()) throw Fault(Failure::kUnsupported, reasons);
  const std::string_view wanted = name;
  if (std::ranges::count(kKnownBackends, wanted) == 0) {
    reject("backend is \"", wanted, "\"; expected auto, sm90, sm80, sm75, hip or kokkos");
  }
  throw Fault(Failure::kUnsupported,
              text(wanted, ": not in this build (", why_left_out(wanted), ")"));
}

const Backend* choose_backend_for_copies(const char* name, const Problem& problem,
                                         const Device& device) {
  for (const Backend* backend : kBackends) {
    if (!is_wanted(*backend, name)) continue;
    const Problem copied = conformed_to(backend->layout, problem);
    if (std::holds_alternative<Plan>(plan_on(*backend, copied, device))) return backend;
  }
  return nullptr;
}

}  // namespace tw
