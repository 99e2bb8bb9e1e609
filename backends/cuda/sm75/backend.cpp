// What the sm75 backend takes: Turing and every newer card, in float16.

#include "cuda/runtime/platform.hpp"

namespace tw {
namespace sm75 {

KernelTable kernels();

namespace {

std::optional<Refusal> refuse(const Problem& problem, const Device& device) {
  if (auto refusal = cuda::refuse_device(device, 75, cuda::kAnyNewer)) return refusal;
  if (problem.type == DType::kBFloat16)
    return Refusal{"q is bfloat16; Turing's tensor cores take only float16"};
  if (problem.kv_type == DType::kFloat8E4M3) return Refusal{"k is float8_e4m3; needs float16"};
  return refuse_wide_types(problem);
}

void prepare(const Device& device, void* /*stream*/) {
  if (!cuda::refuse_device(device, 75, 75)) cuda::load_backend(kernels(), device);
}

}  // namespace
}  // namespace sm75

extern const Backend kSm75Backend{.name = "sm75",
                                  .refuse = sm75::refuse,
                                  .layout = kTunedLayout,
                                  .kernels = [](DType, const Device&) { return sm75::kernels(); },
                                  .prepare = sm75::prepare};

}  // namespace tw
