// Planning for sm_90.

#include "core/error.hpp"
#include "cuda/common/platform.hpp"
#include "cuda/sm90/agenda.hpp"

namespace tw {
namespace sm90 {

KernelTable kernels();

namespace {

constexpr int kArchitecture = 90;

std::optional<Refusal> refuse_strides(const Problem& problem) {
  constexpr std::int64_t kLongestStride = std::int64_t{1} << 39;  // TMA's 2^40 bytes.
  for (const auto& [name, view] : {std::pair{"q", &problem.q},
                                   {"k", &problem.k},
                                   {"v", &problem.v},
                                   {"out", &problem.out},
                                   {"d_out", &problem.d.out}}) {
    if (larger(larger(view->batch_stride, view->head_stride), view->row_stride) >= kLongestStride) {
      return Refusal{text(name, " has a stride of 2^40 bytes or more")};
    }
  }
  return std::nullopt;
}

bool is_persistent(const Kernel& kernel) { return kernel.blocks_per_processor == 1; }

Verdict plan_tiles(const Problem& problem, const Device& device) {
  if (auto refusal = refuse_strides(problem)) return *refusal;
  Verdict verdict = cuda::plan_kernel(kernels(), problem, device, /*takes_fp8=*/true);
  if (Plan* plan = std::get_if<Plan>(&verdict);
      plan != nullptr && is_persistent(*plan->kernel) && plan->blocks > device.processors) {
    plan->blocks = device.processors;
    const int tile_rows = plan->kernel->query_tile;
    if (problem.pass == Pass::kForward && Agenda::is_needed(problem, tile_rows, plan->blocks))
      plan->workspace_bytes = Agenda::bytes(problem, tile_rows);
  }
  return verdict;
}

Verdict plan(const Problem& problem, const Device& device) {
  if (auto refusal = cuda::refuse_device(device, kArchitecture, kArchitecture)) return *refusal;
  return cuda::plan_with_decoding(kernels(), problem, device, plan_tiles);
}

void prepare(const Device& device, void* /*stream*/) {
  if (cuda::refuse_device(device, kArchitecture, kArchitecture)) return;
  const cuda::DeviceScope scope(device.index);
  cuda::load_kernels(kernels(), device);
  load_agenda_kernels();
}

}  // namespace
}  // namespace sm90

extern const Backend kSm90Backend{"sm90", sm90::plan, cuda::launch_planned, sm90::prepare};

}  // namespace tw
