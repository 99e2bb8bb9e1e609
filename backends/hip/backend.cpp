// What the hip backend takes: 16-bit types, on the AMD chips that this build has code for.

#include "plan/backend.hpp"

#include <algorithm>
#include <array>

#include "hip/platform.hpp"
#include "plan/error.hpp"

namespace tw {
namespace hip {

KernelTable kernels();

namespace {

// Such as 0x90a. Unlike PTX, AMD's machine code runs on no later chip.
constexpr std::array kArchitectures{TILEWISE_HIP_ARCHITECTURES};

std::optional<Refusal> refuse_device(const Device& device) {
  if (device.type != DeviceType::kHip) return Refusal{"needs an AMD GPU"};
  if (std::ranges::count(kArchitectures, device.architecture) != 0) return std::nullopt;
  std::string built;
  for (const int architecture : kArchitectures) built += text(" gfx", std::hex, architecture);
  return Refusal{
      text(device.name, " is gfx", std::hex, device.architecture, "; this build is for", built)};
}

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
