// What the sm80 backend takes: Ampere, and every newer card that has no backend of its own.

#include "cuda/runtime/platform.hpp"

namespace tw {
namespace sm80 {

KernelTable kernels();

namespace {

std::optional<Refusal> refuse(const Problem& problem, const Device& device) {
  if (auto refusal = cuda::refuse_device(device, 80, cuda::kAnyNewer)) return refusal;
  return refuse_wide_types(problem);
}

void prepare(const Device& device, void* /*stream*/) {
  if (!cuda::refuse_device(device, 80, cuda::kAnyNewer) && device.architecture != 90)
    cuda::load_backend(kernels(), device);
}

}  // namespace
}  // namespace sm80

extern const Backend kSm80Backend{.name = "sm80",
                                  .refuse = sm80::refuse,
                                  .layout = kTunedLayout,
                                  .kernels = [](DType, const Device&) { return sm80::kernels(); },
                                  .prepare = sm80::prepare};

}  // namespace tw
