#include "plan/choice.hpp"

#include <cstdint>
#include <utility>

#include "plan/error.hpp"

namespace tw {
namespace {

Features features_needed_by(const Problem& problem) {
  Features needed = kPlainScores;
  if (!problem.has_plain_scores()) {
    const bool only_softcap = ScoreScales<float>(problem).modifiers == kSoftcapModifier;
    needed = only_softcap ? kSoftcapScores : kModifiedScores;
  }
  needed |= problem.kv_type == problem.type ? kSameTypeCache : kFp8Cache;
  return problem.is_paged() ? needed | kPagedCache : needed;
}

// The keys that the longest sequence probably has. In a packed batch the only bound that the host
// can trust is the whole tensor, so this assumes that keys are spread as queries are.
int likely_keys(const Problem& problem) {
  if (!problem.packed_keys.starts) return problem.keys;
  const Packing& queries = problem.packed_queries;
  const double all_queries = queries.starts ? queries.rows : 1.0 * problem.batch * problem.queries;
  const double keys = 1.0 * problem.packed_keys.rows * problem.queries / larger(all_queries, 1.0);
  return static_cast<int>(smaller<double>(keys, problem.keys));
}

// In arbitrary units. Tiles and waves are paid for whole, so short and ragged lengths favour small
// tiles.
double estimate_time(const Kernel& kernel, Features route, const Problem& problem,
                     const Device& device) {
  // A kernel's rate assumes that all its blocks_per_sm fit the SM's shared memory.
  const int resident =
      kernel.shared_bytes == 0
          ? kernel.blocks_per_sm
          : smaller(kernel.blocks_per_sm, device.shared_bytes / kernel.shared_bytes);
  const double time_per_score = 1.0 * (kernel.head_size + kernel.value_size) / kernel.teraflops *
                                kernel.blocks_per_sm / resident;
  // Another tile size would round differently, so batch_invariant rules out looking at lengths.
  if (problem.batch_invariant || problem.pass == Pass::kBackward || route == kDecode)
    return time_per_score;

  const int keys = likely_keys(problem);
  const std::int64_t workers = std::int64_t{device.sm_count} * resident;
  const std::int64_t tiles = QueryScheduler<int>::count(problem, kernel.query_tile);
  const double time_per_key = time_per_score * kernel.query_tile * resident;
  if (problem.is_uniform()) {
    return time_per_key * static_cast<double>(ceil_div(tiles, workers)) *
           ceil_div(keys, kernel.key_tile) * kernel.key_tile;
  }
  // Under a mask an average tile sees the window, or the keys short of the diagonal, and its own
  // height besides. Unless the diagonal meets the tiles' corners, half of a key tile is wasted.
  const int diagonal = problem.window_right == kUnbounded ? 0 : smaller(problem.queries, keys);
  const auto seen =
      smaller<std::int64_t>(problem.window_left + problem.window_right + kernel.query_tile,
                            keys - (diagonal - kernel.query_tile) / 2);
  const int waste = kernel.query_tile % kernel.key_tile == 0 ? 0 : kernel.key_tile / 2;
  return time_per_key * larger(static_cast<double>(tiles) / static_cast<double>(workers), 1.0) *
         static_cast<double>(seen + waste);
}

Refusal refuse_missing_kernel(const Problem& problem) {
  return {text("TILEWISE_KERNELS left this build without a ",
               problem.pass == Pass::kBackward ? "backward " : "", "kernel for ", problem.type,
               ", head sizes ", problem.head_size, " and ", problem.value_size,
               problem.has_plain_scores() ? "" : ", modified scores",
               problem.is_paged() ? ", a page_table" : "",
               problem.kv_type == problem.type ? "" : ", a float8_e4m3 cache")};
}

}  // namespace

OrRefusal<const Kernel*> choose_kernel(KernelTable kernels, Features route, const Problem& problem,
                                       const Device& device) {
  const Features needed = features_needed_by(problem) | route;
  const Kernel* best = nullptr;
  const Kernel* too_large = nullptr;  // The smallest of those that only lack shared memory.
  std::pair<bool, double> best_cost;
  for (const Kernel* kernel : kernels) {
    if (kernel->pass != problem.pass || kernel->type != problem.type || !kernel->has(needed) ||
        kernel->head_size < problem.head_size || kernel->value_size < problem.value_size) {
      continue;
    }
    if (kernel->shared_bytes > device.shared_bytes) {
      if (too_large == nullptr || kernel->shared_bytes < too_large->shared_bytes)
        too_large = kernel;
      continue;
    }
    // A kernel with modifiers was rated with some in use, so it cannot be ranked against a plain
    // one. It gets plain scores only where no plain kernel takes them.
    const bool last_resort = (needed & kPlainScores) != 0 && kernel->has(kModifiedScores);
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

}  // namespace tw
