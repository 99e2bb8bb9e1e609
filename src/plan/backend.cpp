#include "plan/backend.hpp"

#include "plan/error.hpp"

namespace tw {

std::optional<Refusal> refuse_wide_types(const Problem& problem, bool takes_fp8_queries) {
  if (bytes_of(problem.type) == 2 || (takes_fp8_queries && problem.type == DType::kFloat8E4M3))
    return std::nullopt;
  return Refusal{text("q is ", problem.type, "; needs a 16-bit type")};
}

void load_kernels(KernelTable kernels, const Device& device) {
  for (const Kernel* kernel : kernels) {
    if (kernel->shared_bytes > device.shared_bytes) continue;
    for (const Stage* stage : kernel->stages) {
      if (stage->load != nullptr) stage->load();
    }
  }
}

}  // namespace tw
