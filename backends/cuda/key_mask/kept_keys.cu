#include "cuda/key_mask/kept_keys.hpp"

#include "cuda/ptx/barrier.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/tile/accumulator.cuh"

namespace tw::cuda {
namespace {

constexpr int kWarps = 32;
constexpr int kThreads = kWarps * kWarpSize;

struct Arguments {
  View mask;
  int keys;
  KeptKeysTable table;
};

struct Shared {
  Interval hulls[2][kWarps];  // What each warp found, in each of the two searches.
};

TW_DEVICE Interval hull_in_warp(Interval hull) {
  return {across_lanes<kWarpSize>(hull.begin, [](int a, int b) TW_LAMBDA { return smaller(a, b); }),
          across_lanes<kWarpSize>(hull.end, [](int a, int b) TW_LAMBDA { return larger(a, b); })};
}

// For a whole block: from the first of `keys` that is kept, or that is hidden, to the last.
TW_DEVICE Interval find_hull(const std::uint8_t* entries, Interval keys, bool kept,
                             Interval (&of_warps)[kWarps]) {
  Interval hull{kMaxLength, 0};
  for (int key = keys.begin + static_cast<int>(threadIdx.x); key < keys.end; key += kThreads) {
    if ((entries[key] != 0) == kept) hull = {smaller(hull.begin, key), key + 1};
  }
  hull = hull_in_warp(hull);
  if (lane_index() == 0) of_warps[threadIdx.x / kWarpSize] = hull;
  __syncthreads();  // Every warp has posted its hull.
  hull = hull_in_warp(of_warps[lane_index()]);
  return hull.empty() ? Interval{} : hull;
}

// A block for each sequence.
__global__ void __launch_bounds__(kThreads)
    kept_keys_kernel(const __grid_constant__ Arguments arguments) {
  ptx::start_next_grid();
  auto& shared = ptx::shared_memory<Shared>();
  const auto* entries = arguments.mask.at<const std::uint8_t>(static_cast<int>(blockIdx.x));
  const Interval hull = find_hull(entries, {0, arguments.keys}, /*kept=*/true, shared.hulls[0]);
  const Interval holes = find_hull(entries, hull, /*kept=*/false, shared.hulls[1]);
  if (threadIdx.x == 0) arguments.table.entries()[blockIdx.x] = {hull, holes};
}

}  // namespace

const Stage kFindKeptKeys{
    .name = "find_kept_keys",
    .blocks = [](const Problem& problem, const Launch&) -> std::int64_t {
      return KeptKeysTable::is_needed(problem) ? problem.batch : 0;
    },
    .enqueue =
        [](const Problem& problem, const Launch& launch, const LaunchContext& context) {
          launch_kernel(kept_keys_kernel,
                        {problem.mask, problem.keys, {problem, context.workspace}},
                        {launch.blocks, kThreads, sizeof(Shared)}, context.stream);
        },
    .load = [] { load_kernel(kept_keys_kernel, sizeof(Shared)); }};

}  // namespace tw::cuda
