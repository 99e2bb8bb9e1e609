// What the sm90 backend takes: Hopper alone, since no later card has wgmma.

#include "cuda/runtime/platform.hpp"
#include "plan/error.hpp"

namespace tw {
namespace sm90 {

KernelTable kernels();

namespace {

std::optional<Refusal> refuse(const Problem& problem, const Device& device) {
  if (auto refusal = cuda::refuse_device(device, 90, 90)) return refusal;
  if (auto refusal = refuse_wide_types(problem, /*takes_fp8_queries=*/true)) return refusal;
  constexpr std::int64_t kLongestStride = std::int64_t{1} << 39;  // TMA's 2^40 bytes.
  for (const auto& [name, view] : {std::pair{"q", &problem.q},
                                   {"k", &problem.k},
                                   {"v", &problem.v},
                                   {"out", &problem.out},
                                   {"d_out", &problem.d.out}}) {
    if (larger(larger(view->batch_stride, view->head_stride), view->row_stride) >= kLongestStride)
      return Refusal{text(name, " has a stride of 2^40 bytes or more")};
  }
  return std::nullopt;
}

void prepare(const Device& device, void* /*stream*/) {
  if (!cuda::refuse_device(device, 90, 90)) cuda::load_backend(kernels(), device);
}

}  // namespace
}  // namespace sm90

extern const Backend kSm90Backend{.name = "sm90",
                                  .refuse = sm90::refuse,
                                  .layout = kTunedLayout,
                                  .kernels = [](DType, const Device&) { return sm90::kernels(); },
                                  .prepare = sm90::prepare};

}  // namespace tw
