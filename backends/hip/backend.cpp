// Planning for AMD GPUs.

#include <algorithm>
#include <array>

#include "core/error.hpp"
#include "hip/parameter_gradients.hpp"
#include "hip/platform.hpp"
#include "hip/terms_table.hpp"

namespace tw {
namespace hip {

KernelTable kernels();

namespace {

// Those that this build has code for, such as 0x90a. Unlike PTX, it runs on no later chip.
constexpr std::array kArchitectures{TILEWISE_HIP_ARCHITECTURES};

std::optional<Refusal> refuse_device(const Device& device) {
  if (device.type != DeviceType::kHip) return Refusal{"needs an AMD GPU"};
  if (std::ranges::count(kArchitectures, device.architecture) != 0) return std::nullopt;
  std::string built;
  for (const int architecture : kArchitectures) built += text(" gfx", std::hex, architecture);
  return Refusal{
      text(device.name, " is gfx", std::hex, device.architecture, "; this build is for", built)};
}

Verdict plan(const Problem& problem, const Device& device) {
  if (auto refusal = refuse_device(device)) return *refusal;
  if (auto refusal = refuse_untuned(problem)) return *refusal;
  if (auto refusal = refuse_bias_gradient(problem)) return *refusal;
  Verdict verdict = choose_kernel(kernels(), problem, device);
  if (Plan* chosen = std::get_if<Plan>(&verdict); chosen && problem.pass == Pass::kBackward) {
    chosen->workspace_bytes = TermsTable::bytes(problem);
  }
  return verdict;
}

void launch(const Problem& problem, const Plan& plan, const Launch& launch) {
  const DeviceScope scope(launch.device.index);
  plan.kernel->launch(problem, plan, launch);
  if (problem.d.bias) launch_bias_gradient(problem, launch);
  if (problem.d.sinks) launch_sink_gradient(problem, launch);
}

void prepare(const Device& device, void* /*stream*/) {
  if (refuse_device(device)) return;
  const DeviceScope scope(device.index);
  for (const Kernel* kernel : kernels()) kernel->load();
  load_bias_gradient();
  load_sink_gradient();
}

}  // namespace
}  // namespace hip

extern const Backend kHipBackend{"hip", hip::plan, hip::launch, hip::prepare};

}  // namespace tw
