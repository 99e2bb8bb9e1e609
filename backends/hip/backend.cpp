// Planning for AMD GPUs.

#include <algorithm>
#include <array>
#include <iterator>
#include <vector>

#include "core/error.hpp"
#include "hip/decoding.hpp"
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

std::optional<Refusal> refuse_fp8(const Problem& problem) {
  if (problem.kv_type != DType::kFloat8E4M3) return std::nullopt;
  return Refusal{text(problem.type == problem.kv_type ? "q, k and v" : "k and v",
                      " are float8_e4m3; this backend has no fp8 kernels")};
}

// Whether to look for sequences with few queries. Beside longer ones that costs two launches and a
// workspace, which a batch that reads no cache is spared, unless its bits would depend on it.
bool decodes(const Problem& problem) {
  if (problem.pass != Pass::kForward || problem.queries == 0 || problem.heads == 0) return false;
  if (problem.queries <= kMostDecodedQueries) return true;
  const bool uneven = problem.q_lengths || problem.packed_queries.starts;
  return uneven && (problem.is_paged() || problem.kv_lengths || problem.batch_invariant);
}

// The modified forward kernels decode too.
KernelTable decoders() {
  static const std::vector<const Kernel*> kModified = [] {
    std::vector<const Kernel*> modified;
    std::ranges::copy_if(kernels(), std::back_inserter(modified), &Kernel::modified);
    return modified;
  }();
  return kModified;
}

// A build that has no decoder for the problem runs it as any other.
Verdict add_decoder(Plan plan, const Problem& problem, const Device& device) {
  const Verdict verdict = choose_kernel(decoders(), problem, device);
  const Plan* found = std::get_if<Plan>(&verdict);
  if (found == nullptr) return plan;
  if (problem.group_size() > kMaxLength / kMostDecodedQueries) {
    return Refusal{text("q has ", problem.group_size(), " heads for each of k; the limit is 2^26")};
  }
  const Decoding decoding(problem, *found->kernel, device, nullptr);
  if (decoding.workgroups(problem) > UINT32_MAX) {
    return Refusal{text("k has ", decoding.workgroups(problem), " pieces; the limit is 2^32 - 1")};
  }
  if (problem.queries <= kMostDecodedQueries) plan = {.name = found->name};
  plan.decoder = found->kernel;
  plan.workspace_bytes = decoding.partials.bytes();
  return plan;
}

Verdict plan(const Problem& problem, const Device& device) {
  if (auto refusal = refuse_device(device)) return *refusal;
  if (auto refusal = refuse_fp8(problem)) return *refusal;
  if (auto refusal = refuse_untuned(problem)) return *refusal;
  if (auto refusal = refuse_bias_gradient(problem)) return *refusal;
  Verdict verdict = choose_kernel(kernels(), problem, device);
  Plan* chosen = std::get_if<Plan>(&verdict);
  if (chosen == nullptr) return verdict;
  if (problem.pass == Pass::kBackward) chosen->workspace_bytes = TermsTable::bytes(problem);
  return decodes(problem) ? add_decoder(*chosen, problem, device) : verdict;
}

// The first kernel takes the short sequences for empty, so the decoder must come after it.
void launch_decoding(const Problem& problem, const Plan& plan, const Launch& launch) {
  if (plan.kernel != nullptr) {
    Problem prefill = problem;
    prefill.left_to_decoding = kMostDecodedQueries;
    plan.kernel->launch(prefill, {.blocks = plan.blocks}, launch);
  }
  const Decoding decoding(problem, *plan.decoder, launch.device, launch.workspace);
  plan.decoder->launch(problem, {.decoder = plan.decoder, .blocks = decoding.workgroups(problem)},
                       launch);
  if (decoding.pieces.most() > 1) launch_gather(problem, decoding, launch);
}

void launch(const Problem& problem, const Plan& plan, const Launch& launch) {
  const DeviceScope scope(launch.device.index);
  if (plan.decoder != nullptr) return launch_decoding(problem, plan, launch);
  plan.kernel->launch(problem, plan, launch);
  if (problem.d.bias) launch_bias_gradient(problem, launch);
  if (problem.d.sinks) launch_sink_gradient(problem, launch);
}

void prepare(const Device& device, void* /*stream*/) {
  if (refuse_device(device)) return;
  const DeviceScope scope(device.index);
  for (const Kernel* kernel : kernels()) kernel->load();
  load_gather();
  load_bias_gradient();
  load_sink_gradient();
}

}  // namespace
}  // namespace hip

extern const Backend kHipBackend{"hip", hip::plan, hip::launch, hip::prepare};

}  // namespace tw
