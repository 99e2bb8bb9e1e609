#include "plan/planner.hpp"

#include <cstdint>

#include "core/tasks/unowned.hpp"
#include "plan/backward.hpp"
#include "plan/choice.hpp"
#include "plan/error.hpp"
#include "plan/mask_summary.hpp"
#include "plan/routing.hpp"

namespace tw {
namespace {

// GPU kernels number their tiles in 32 bits, and a persistent block's last claim lies past the end.
constexpr std::int64_t kMostTiles = std::int64_t{1} << 30;

// With no more rows than this in q or in k, no count of tiles or of workspace bytes overflows. An
// empty or broadcast tensor can claim any extents, so fitting in memory does not imply it.
std::optional<Refusal> refuse_extents(const Problem& problem) {
  constexpr double kMostRows = 0x1p40;
  const auto rows = [&](const Packing& packing, int longest, int heads) {
    const double of_head = packing.starts ? packing.rows : 1.0 * problem.batch * longest;
    return larger<double>(of_head, problem.batch) * heads;
  };
  if (rows(problem.packed_queries, problem.queries, problem.heads) > kMostRows) {
    return Refusal{text("q has ", problem.batch, " sequences of ", problem.heads, " heads and ",
                        problem.queries, " queries; the limit is 2^40 rows, and as many heads")};
  }
  if (problem.pass == Pass::kBackward &&
      rows(problem.packed_keys, problem.keys, problem.kv_heads) > kMostRows) {
    return Refusal{text("k has ", problem.batch, " sequences of ", problem.kv_heads, " heads and ",
                        problem.keys, " keys; the limit is 2^40 rows")};
  }
  return std::nullopt;
}

// A warp for each unowned row on a GPU, and one task for them all on the CPU.
Clearing clearing_of(const Problem& problem, const Device& device) {
  if (device.type == DeviceType::kCpu) return {problem, 1, 1};
  return {problem, 16 * device.sm_count, 32};
}

constexpr Stage kClearUnownedRows{
    .name = "clear_unowned_rows",
    .enqueue = [](const Problem& problem, const Launch&, const LaunchContext& context) {
      context.platform.clear(clearing_of(problem, context.device), context.device, context.stream);
    }};

class PlanBuilder {
 public:
  PlanBuilder(const Problem& problem, const Device& device) : problem_(problem), device_(device) {
    plan_.launches.reserve(8);
    if (!problem.cells.is_summary()) return;
    plan_.mask_summary = problem.cells;
    plan_.workspace_bytes =
        plan_.launches.emplace_back(summarising_launch(problem)).workspace.bytes;
  }

  void add_prefill(const Kernel& kernel, QueryCounts sequences) {
    Launch launch = launch_of(kernel, sequences);
    const std::int64_t query_tiles = QueryScheduler<int>::count(problem_, kernel.query_tile);
    limit("q", query_tiles, "tiles");
    launch.blocks = query_tiles;
    if (problem_.pass == Pass::kBackward) {
      launch.query_splits = estimate_backward(kernel, problem_, device_).splits;
      launch.blocks =
          KeyScheduler<int>::count(problem_, kernel.key_tile) * launch.query_splits.count();
      limit("k", launch.blocks, "tiles");
    }
    add_stages(launch);
  }

  void add_decode(const Kernel& kernel, int tokens) {
    Launch launch = launch_of(kernel, {.most = tokens});
    launch.decode =
        choose_decode_tiling(problem_, tokens, kernel.query_tile, kernel.key_tile, launch.workers);
    launch.blocks = launch.decode.tiles(problem_) * launch.decode.splits.most();
    launch.workspace.bytes = problem_.type == DType::kFloat64
                                 ? SplitKvWorkspace<double>::bytes(problem_, launch.decode)
                                 : SplitKvWorkspace<float>::bytes(problem_, launch.decode);
    add_stages(launch);
  }

  // The kernel chooses its splits on the device, so the plan only bounds them.
  void add_serving(const Kernel& kernel) {
    Launch launch = launch_of(kernel, {});
    launch.decode = {.tokens = problem_.queries,
                     .tile_rows = kernel.query_tile,
                     .splits = KvSplits::up_to(most_splits(problem_, kServing))};
    launch.blocks = launch.workers;
    add_stages(launch);
  }

  OrRefusal<Plan> finish() && {
    if (refusal_) return *refusal_;
    if (problem_.is_packed() && !unowned_rows_are_cleared_) {
      if (const int groups = clearing_of(problem_, device_).groups; groups != 0) {
        plan_.launches.push_back(
            {.name = kClearUnownedRows.name, .stage = &kClearUnownedRows, .blocks = groups});
      }
    }
    return std::move(plan_);
  }

 private:
  [[nodiscard]] Launch launch_of(const Kernel& kernel, QueryCounts sequences) const {
    return {.kernel = &kernel,
            .workers = device_.sm_count * kernel.blocks_per_sm,
            .sequences = sequences};
  }

  // Gives the kernel its slice of the workspace, and each of its stages a launch.
  void add_stages(Launch planned) {
    const Kernel& kernel = *planned.kernel;
    if (*plan_.name == '\0') plan_.name = kernel.name;
    // A backward pass with no rows or no keys still has zeros to write.
    const bool has_rows = problem_.batch != 0 && problem_.queries != 0;
    if (refusal_ || (problem_.pass == Pass::kForward && !has_rows)) return;

    if (kernel.persistent) planned.blocks = smaller<std::int64_t>(planned.blocks, planned.workers);
    if (kernel.workspace_bytes != nullptr)
      planned.workspace.bytes += kernel.workspace_bytes(problem_, planned);
    if (planned.workspace.bytes != 0) {
      planned.workspace.offset = ceil_div<std::size_t>(plan_.workspace_bytes, 16) * 16;
      plan_.workspace_bytes = planned.workspace.offset + planned.workspace.bytes;
    }
    for (const Stage* stage : kernel.stages) {
      Launch launch = planned;
      launch.stage = stage;
      launch.name = stage->name != nullptr ? stage->name : kernel.name;
      if (stage->blocks != nullptr) launch.blocks = stage->blocks(problem_, planned);
      limit(launch.name, launch.blocks, "blocks");
      if (launch.blocks != 0) plan_.launches.push_back(launch);
    }
    unowned_rows_are_cleared_ |= kernel.clears_unowned_rows;
  }

  void limit(const char* owner, std::int64_t count, const char* unit) {
    if (refusal_ || device_.type == DeviceType::kCpu || count <= kMostTiles) return;
    refusal_ = Refusal{text(owner, " has ", count, " ", unit, "; the limit is 2^30")};
  }

  const Problem& problem_;
  const Device& device_;
  Plan plan_;
  std::optional<Refusal> refusal_;
  bool unowned_rows_are_cleared_ = false;
};

OrRefusal<Plan> plan_with(KernelTable kernels, const Problem& problem, const Device& device) {
  const auto choice = choose_assignment(kernels, problem, device);
  if (const auto* refusal = std::get_if<Refusal>(&choice)) return *refusal;
  const auto& chosen = std::get<Assignment>(choice);
  PlanBuilder builder(problem, device);
  if (chosen.serving != nullptr) builder.add_serving(*chosen.serving);
  if (chosen.prefill != nullptr) builder.add_prefill(*chosen.prefill, chosen.prefilled());
  if (chosen.decode != nullptr) builder.add_decode(*chosen.decode, chosen.decoded_queries);
  return std::move(builder).finish();
}

}  // namespace

OrRefusal<Plan> make_plan(const Backend& backend, const Problem& problem, const Device& device) {
  if (auto refusal = backend.refuse(problem, device)) return *refusal;
  if (auto refusal = refuse_layout(backend.layout, problem)) return *refusal;
  if (auto refusal = refuse_extents(problem)) return *refusal;

  const KernelTable kernels = backend.kernels(problem.type, device);
  if (const auto summarised = with_mask_summary(problem, device)) {
    OrRefusal<Plan> plan = plan_with(kernels, *summarised, device);
    if (std::holds_alternative<Plan>(plan)) return plan;
  }
  return plan_with(kernels, problem, device);
}

}  // namespace tw
