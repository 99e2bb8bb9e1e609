#include "plan/choice.hpp"

#include <cstdint>
#include <string_view>
#include <utility>

#include "core/scores.hpp"
#include "plan/backward.hpp"
#include "plan/error.hpp"
#include "plan/estimate.hpp"
#include "plan/routing.hpp"

namespace tw {
namespace {

Features features_needed_by(const Problem& problem) {
  return (problem.kv_type == problem.type ? kSameTypeCache : kFp8Cache) |
         (problem.is_paged() ? kPagedCache : 0) | (problem.cells ? kBlockMasks : 0) |
         (problem.top_k ? kTopK : 0);
}

bool takes_modifiers(const Kernel& kernel, const Problem& problem, unsigned modifiers) {
  if (kernel.has(kKeyMasks) && problem.has_key_mask()) modifiers &= ~kMaskModifier;
  const bool can_stage = problem.bias_type == problem.type && problem.bias.column_stride == 1;
  return kernel.modifiers.takes(modifiers) && (can_stage || !kernel.modifiers.stages_bias);
}

// Light kernels are the fastest only for some batches, so batch_invariant has no use for them.
bool takes_light_kernels(const Problem& problem) {
  return problem.pass == Pass::kForward ? !problem.batch_invariant : fits_one_launch(problem);
}

bool is_avoided(const Kernel& kernel, const Device& device) {
  return !device.avoided_kernels.empty() &&
         std::string_view(kernel.name).find(device.avoided_kernels) != std::string_view::npos;
}

// For ranking the kernels of one route.
double estimate_time(const Kernel& kernel, Features route, const Problem& problem,
                     const Device& device) {
  const int resident = resident_blocks(kernel, device);
  const double time_per_score = 1.0 * (kernel.head_size + kernel.value_size) / kernel.teraflops *
                                kernel.blocks_per_sm / resident;
  if (route == kDecode) return time_per_score;
  // Another tile size would round differently, so batch_invariant rules out looking at lengths. A
  // forward tile is then charged for what it would waste on the diagonal of a usual prompt.
  if (problem.batch_invariant) {
    constexpr double kUsualPrompt = 512;
    const bool is_prefill = route == kPrefill && problem.pass == Pass::kForward;
    return time_per_score * (is_prefill ? 1 + kernel.query_tile / kUsualPrompt : 1);
  }
  if (problem.pass == Pass::kForward) return estimate_microseconds(kernel, route, problem, device);
  return estimate_backward(kernel, problem, device).microseconds;
}

Refusal refuse_missing_kernel(const Problem& problem) {
  if (problem.cells && problem.kv_type == DType::kFloat8E4M3)
    return {"block_mask is given, and k is float8_e4m3; needs a 16-bit type"};
  return {text("TILEWISE_KERNELS left this build without a ",
               problem.pass == Pass::kBackward ? "backward " : "", "kernel for ", problem.type,
               ", head sizes ", problem.head_size, " and ", problem.value_size,
               problem.has_plain_scores() ? "" : ", modified scores",
               problem.is_paged() ? ", a page_table" : "", problem.cells ? ", a block_mask" : "",
               problem.top_k ? ", indices" : "",
               problem.kv_type == problem.type ? "" : ", a float8_e4m3 cache")};
}

// Of the kernels that have the features and fit the device, the one that should finish first.
OrRefusal<const Kernel*> choose_kernel(KernelTable kernels, Features route, const Problem& problem,
                                       const Device& device) {
  const Features needed = features_needed_by(problem) | route;
  const unsigned modifiers = ScoreScales<float>(problem).modifiers;
  const bool is_plain = (modifiers & ~(problem.has_key_mask() ? unsigned{kMaskModifier} : 0U)) == 0;
  const Kernel* best = nullptr;
  const Kernel* too_large = nullptr;  // The smallest of those that only lack shared memory.
  std::pair<bool, double> best_cost;
  for (const Kernel* kernel : kernels) {
    if (kernel->pass != problem.pass || kernel->type != problem.type || !kernel->has(needed) ||
        kernel->head_size < problem.head_size || kernel->value_size < problem.value_size ||
        (kernel->has(kOnlyBlockMasks) && !problem.cells) ||
        (kernel->has(kOnlyLatent) && !problem.is_latent()) ||
        (kernel->has(kOnlyOneKeyTile) && !fits_one_key_tile(*kernel, problem)) ||
        (kernel->has(kLight) && !takes_light_kernels(problem)) ||
        !takes_modifiers(*kernel, problem, modifiers)) {
      continue;
    }
    if (kernel->shared_bytes > device.shared_bytes) {
      if (too_large == nullptr || kernel->shared_bytes < too_large->shared_bytes)
        too_large = kernel;
      continue;
    }
    // A general kernel was rated with some modifiers in use, so it cannot be ranked against a plain
    // one. It gets plain scores only where no plain kernel takes them.
    const bool last_resort =
        (is_plain && kernel->modifiers.is_general()) || is_avoided(*kernel, device);
    const std::pair cost{last_resort, estimate_time(*kernel, route, problem, device)};
    if (best == nullptr || cost < best_cost) {
      best = kernel;
      best_cost = cost;
    }
  }
  if (best != nullptr) return best;
  if (too_large == nullptr) return refuse_missing_kernel(problem);
  return Refusal{text("needs ", too_large->shared_bytes,
                      " bytes of shared memory; the device allows ", device.shared_bytes)};
}

const Kernel* kernel_for(KernelTable kernels, Features route, const Problem& problem,
                         const Device& device) {
  const auto choice = choose_kernel(kernels, route, problem, device);
  return std::holds_alternative<Refusal>(choice) ? nullptr : std::get<const Kernel*>(choice);
}

// A serving kernel takes any batch well, but the other two start sooner. So the whole batch goes to
// whichever should finish first.
Assignment weigh_against(const Kernel& serving, KernelTable kernels, const Problem& problem,
                         const Device& device) {
  Assignment best{.serving = &serving};
  double least = estimate_microseconds(serving, kServing, problem, device);
  const auto beats = [&](const Kernel& kernel, Features route) {
    const double time = estimate_microseconds(kernel, route, problem, device);
    return time < std::exchange(least, smaller(least, time));
  };
  const Kernel* prefill = kernel_for(kernels, kPrefill, problem, device);
  if (prefill != nullptr && !prefill->has(kDecode) && may_prefill_all(problem) &&
      beats(*prefill, kPrefill)) {
    best = {.prefill = prefill};
  }
  const Kernel* decode = kernel_for(kernels, kDecode, problem, device);
  if (decode != nullptr && may_decode_all(problem, decode->query_tile) && beats(*decode, kDecode))
    best = {.decode = decode, .decoded_queries = larger(problem.queries, 1)};
  return best;
}

// For a problem that no other route of the backend takes.
OrRefusal<Assignment> serve_alone(const Kernel& serving, const Problem& problem) {
  if (problem.lacks_workspace)
    return Refusal{text("workspace is absent; ", serving.name, " needs one")};
  if (problem.batch > serving.most_sequences) {
    return Refusal{text("q has ", problem.batch, " sequences; ", serving.name, " takes up to ",
                        serving.most_sequences)};
  }
  if (!can_serve(problem)) {
    return Refusal{text("q has ", problem.batch, " sequences of ", problem.heads, " heads and ",
                        problem.queries, " queries; ", serving.name,
                        " takes up to 2^29 rows in a sequence, and 2^35 in all")};
  }
  return Assignment{.serving = &serving};
}

// A tile holds the heads of one token, which a prefill kernel's cannot.
OrRefusal<Assignment> assign_top_k(KernelTable kernels, const Problem& problem,
                                   const Device& device) {
  if (const Kernel* serving = kernel_for(kernels, kServing, problem, device))
    return serve_alone(*serving, problem);
  const Kernel* decode = kernel_for(kernels, kDecode, problem, device);
  if (decode == nullptr) return refuse_missing_kernel(problem);
  return Assignment{.decode = decode, .decoded_queries = larger(problem.queries, 1)};
}

}  // namespace

OrRefusal<Assignment> choose_assignment(KernelTable kernels, const Problem& problem,
                                        const Device& device) {
  if (problem.top_k) return assign_top_k(kernels, problem, device);
  if (may_serve(problem)) {
    const Kernel* serving = kernel_for(kernels, kServing, problem, device);
    if (serving != nullptr && problem.batch <= serving->most_sequences)
      return weigh_against(*serving, kernels, problem, device);
  }
  const Routes routes = choose_routes(problem, device);
  Assignment result;
  if (routes.decodes()) result.decode = kernel_for(kernels, kDecode, problem, device);
  if (result.decode != nullptr) result.decoded_queries = routes.decoded_queries;
  // Prefill takes every sequence if no kernel can decode this problem, as with fp8 queries.
  if (routes.prefill || result.decode == nullptr) {
    const auto choice = choose_kernel(kernels, kPrefill, problem, device);
    if (const auto* refusal = std::get_if<Refusal>(&choice)) {
      // The widest heads have only a serving kernel.
      const Kernel* serving = kernel_for(kernels, kServing, problem, device);
      return serving == nullptr ? *refusal : serve_alone(*serving, problem);
    }
    result.prefill = std::get<const Kernel*>(choice);
  }
  return result;
}

}  // namespace tw
