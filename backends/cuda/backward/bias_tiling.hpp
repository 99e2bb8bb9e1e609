// How the gradient of a bias is divided among blocks.
//
// A block owns a tile of d_bias, and sums dS over that tile's sources: the tiles of scores to which
// it is broadcast. If there are too few tiles for the GPU, the sources of each are split among
// several blocks. Their parts go to the workspace, and a second launch sums them in a fixed order.
#pragma once

#include <cstdint>

#include "plan/launch.hpp"

namespace tw::cuda {

struct BiasTiling {
  static constexpr int kWarpSide = 32;
  static constexpr int kWarpsDown = 4;
  static constexpr int kWarpsAcross = 2;
  static constexpr int kRows = kWarpsDown * kWarpSide;
  static constexpr int kKeys = kWarpsAcross * kWarpSide;
  static constexpr int kThreads = kWarpsDown * kWarpsAcross * 32;

  ScoreShape tiles;    // Of d_bias, along each axis.
  ScoreShape sources;  // Of each tile, along each axis.
  std::int64_t elements = 0;
  int splits = 1;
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
    if (elements != 0 && !problem.batch_invariant) {
      constexpr int kBlocksPerWorker = 6;
      constexpr int kFewestSources = 4;  // Of a split.
      const std::int64_t wanted = kBlocksPerWorker * launch.workers / size(tiles);
      splits = static_cast<int>(
          larger<std::int64_t>(smaller(wanted, size(sources) / kFewestSources), 1));
    }
    parts = splits * (shape.queries == 1 ? kWarpsDown : 1) * (shape.keys == 1 ? kWarpsAcross : 1);
    while (lanes < 32 && 8 * lanes < parts) lanes *= 2;
  }

  TW_INLINE static std::int64_t size(ScoreShape shape) {
    return std::int64_t{shape.batch} * shape.heads * shape.queries * shape.keys;
  }

  [[nodiscard]] std::int64_t blocks() const { return elements == 0 ? 0 : size(tiles) * splits; }
  [[nodiscard]] std::int64_t summing_blocks() const {
    return parts == 1 ? 0 : ceil_div<std::int64_t>(elements * lanes, kThreads);
  }
  [[nodiscard]] std::int64_t partial_bytes() const {
    return parts == 1 ? 0 : ceil_div<std::int64_t>(elements * parts, 4) * 16;
  }
};

}  // namespace tw::cuda
