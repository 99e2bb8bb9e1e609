// What the hip backend takes: 16-bit types, on the AMD chips that this build has code for.

#include "plan/backend.hpp"

#include "hip/platform.hpp"
#include "plan/error.hpp"

namespace tw {
namespace hip {

KernelTable kernels();

namespace {

std::optional<Refusal> refuse(const Problem& problem, const Device& device) {
  if (auto refusal = refuse_device(device)) return refusal;
  if (problem.kv_type == DType::kFloat8E4M3) {
    return Refusal{text(problem.type == problem.kv_type ? "q, k and v" : "k and v",
                        " are float8_e4m3; this backend has no fp8 kernels")};
  }
  return refuse_wide_types(problem);
}

void prepare(const Device& device, void* /*stream*/) {
  if (refuse_device(device)) return;
  const DeviceScope scope(device.index);
  load_kernels(kernels(), device);
}

}  // namespace
}  // namespace hip

extern const Backend kHipBackend{.name = "hip",
                                 .refuse = hip::refuse,
                                 .layout = kTunedLayout,
                                 .kernels = [](DType, const Device&) { return hip::kernels(); },
                                 .prepare = hip::prepare};

}  // namespace tw
