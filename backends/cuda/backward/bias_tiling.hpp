// How the gradient of a bias is divided among blocks.
//
// A block owns a tile of d_bias, and sums dS over that tile's sources: the tiles of scores to which
// it is broadcast. If there are too few tiles for the GPU, the sources of each are split among
// several blocks. Their parts go to the workspace, and a second launch sums them in a fixed order.
//
// A bias with one value for each key needs none of that where the main kernel stages it. A thread
// there has few keys, and sums their dS as it goes. Each job's sums are then one part.
#pragma once

#include <cstdint>

#include "plan/kernel.hpp"

namespace tw::cuda {

struct BiasTiling {
  static constexpr int kWarpSide = 32;
  static constexpr int kWarpsDown = 2;
  static constexpr int kWarpsAcross = 2;
  static constexpr int kRows = kWarpsDown * kWarpSide;
  static constexpr int kKeys = kWarpsAcross * kWarpSide;
  static constexpr int kThreads = kWarpsDown * kWarpsAcross * 32;

  ScoreShape tiles;    // Of d_bias, along each axis.
  ScoreShape sources;  // Of each tile, along each axis.
  std::int64_t elements = 0;
  bool in_main_kernel = false;
  int splits = 1;
  std::int64_t split_sources = 0;
  int parts = 1;  // Along a broadcast axis of rows or keys, each warp of a split has its own part.
  int lanes = 1;  // That sum one element's parts: a power of two.

  BiasTiling(const Problem& problem, const Launch& launch) {
    if (!problem.d.bias) return;
    const ScoreShape shape = problem.d.bias_shape;
    elements = size(shape);
    tiles = {shape.batch, shape.heads, ceil_div(shape.queries, kRows), ceil_div(shape.keys, kKeys)};
    sources = {shape.batch == 1 ? problem.batch : 1, shape.heads == 1 ? problem.heads : 1,
               shape.queries == 1 ? ceil_div(problem.queries, kRows) : 1,
               shape.keys == 1 ? ceil_div(problem.keys, kKeys) : 1};
    // A job's heads take turns, so it can sum them together but not apart.
    in_main_kernel =
        launch.kernel->modifiers.stages_bias && shape.queries == 1 && shape.keys == problem.keys &&
        (shape.heads == 1 || problem.group_size() == 1) && elements != 0 && problem.batch != 0;
    if (in_main_kernel) {
      parts =
          sources.batch * (shape.heads == 1 ? problem.kv_heads : 1) * launch.query_splits.count();
    } else if (elements != 0 && !problem.batch_invariant) {
      constexpr int kBlocksPerWorker = 4;
      constexpr int kFewestSources = 4;  // Of a split.
      const std::int64_t wanted = kBlocksPerWorker * launch.workers / size(tiles);
      splits = static_cast<int>(
          larger<std::int64_t>(smaller(wanted, size(sources) / kFewestSources), 1));
    }
    if (!in_main_kernel)
      parts = splits * (shape.queries == 1 ? kWarpsDown : 1) * (shape.keys == 1 ? kWarpsAcross : 1);
    split_sources = ceil_div<std::int64_t>(size(sources), splits);
    while (lanes < 32 && 8 * lanes < parts) lanes *= 2;
  }

  TW_INLINE static std::int64_t size(ScoreShape shape) {
    return std::int64_t{shape.batch} * shape.heads * shape.queries * shape.keys;
  }

  [[nodiscard]] TW_INLINE bool has_parts() const { return parts != 1 || in_main_kernel; }
  [[nodiscard]] std::int64_t blocks() const {
    return elements == 0 || in_main_kernel ? 0 : size(tiles) * splits;
  }
  [[nodiscard]] std::int64_t summing_blocks() const {
    return !has_parts() ? 0 : ceil_div<std::int64_t>(elements * lanes, kThreads);
  }
  [[nodiscard]] std::int64_t partial_bytes() const {
    return !has_parts() ? 0 : ceil_div<std::int64_t>(elements * parts, 4) * 16;
  }
};

}  // namespace tw::cuda
