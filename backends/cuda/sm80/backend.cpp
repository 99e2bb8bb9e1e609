// Planning for sm_80, which also serves every newer card that has no backend of its own.

#include "cuda/common/platform.hpp"

namespace tw {
namespace sm80 {

KernelTable kernels();

namespace {

Verdict plan_tiles(const Problem& problem, const Device& device) {
  return cuda::plan_kernel(kernels(), problem, device);
}

Verdict plan(const Problem& problem, const Device& device) {
  if (auto refusal = cuda::refuse_device(device, 80, cuda::kAnyNewer)) return *refusal;
  return cuda::plan_with_decoding(kernels(), problem, device, plan_tiles);
}

void prepare(const Device& device, void* /*stream*/) {
  if (device.type == DeviceType::kCuda && device.architecture >= 80 && device.architecture != 90) {
    cuda::load_kernels(kernels(), device);
  }
}

}  // namespace
}  // namespace sm80

extern const Backend kSm80Backend{"sm80", sm80::plan, cuda::launch_planned, sm80::prepare};

}  // namespace tw
