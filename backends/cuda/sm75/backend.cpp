// Planning for sm_75.

#include "cuda/common/platform.hpp"

namespace tw {
namespace sm75 {

KernelTable kernels();

namespace {

Verdict plan_tiles(const Problem& problem, const Device& device) {
  return cuda::plan_kernel(kernels(), problem, device);
}

Verdict plan(const Problem& problem, const Device& device) {
  if (auto refusal = cuda::refuse_device(device, 75, cuda::kAnyNewer)) return *refusal;
  if (problem.type == DType::kBFloat16)
    return Refusal{"q is bfloat16; Turing's tensor cores take only float16"};
  if (problem.kv_type == DType::kFloat8E4M3) return Refusal{"k is float8_e4m3; needs float16"};
  return cuda::plan_with_decoding(kernels(), problem, device, plan_tiles);
}

void prepare(const Device& device, void* /*stream*/) {
  if (device.type == DeviceType::kCuda && device.architecture == 75)
    cuda::load_kernels(kernels(), device);
}

}  // namespace
}  // namespace sm75

extern const Backend kSm75Backend{"sm75", sm75::plan, cuda::launch_planned, sm75::prepare};

}  // namespace tw
