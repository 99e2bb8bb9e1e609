// How the preprocess and the postprocess of a backward pass divide the rows. They are memory-bound:
// a warp takes a strip of 16 rows, and neighbouring warps take neighbouring heads. Where the
// padding is omitted, blocks that found only padding would take as long as the others. So the grid
// is then one wave, whose warps loop over the strips that are left.
#pragma once

#include "cuda/backward/workspace.hpp"
#include "cuda/tile/uneven_deal.cuh"

namespace tw::cuda {

inline constexpr int kStripWarps = 8;  // In a block.
inline constexpr int kStripThreads = kStripWarps * kWarpSize;

struct Strip {
  bool exists;
  int batch;
  int head;
  int first_row;
  std::int64_t index = 0;  // Among the strips of all heads. for_each_live does not give it.
};

// This warp's index in an UnevenDeal, in the nth block of those that share it.
TW_DEVICE int warp_among_blocks(unsigned nth) {
  return static_cast<int>(nth * kStripWarps + threadIdx.x / kWarpSize);
}

class Strips {
 public:
  explicit Strips(const Backward& pass)
      : heads_(pass.problem.heads), tiles_(pass.workspace.tiling().whole_batch().tiles) {}

  // The size of a grid that has a warp for every strip.
  static std::int64_t blocks(const Problem& problem, const Workspace& workspace) {
    return ceil_div<std::int64_t>(problem.heads * workspace.padded_strips(), kStripWarps);
  }

  [[nodiscard]] TW_DEVICE Strip of_this_warp(const Workspace& workspace, unsigned block) const {
    // In two steps, since a 64-bit division is a subroutine.
    const auto [round, place] = heads_.divide(static_cast<int>(block));
    const auto [in_round, head] =
        heads_.divide(place * kStripWarps + static_cast<int>(threadIdx.x / kWarpSize));
    const std::int64_t strip = std::int64_t{round} * kStripWarps + in_round;
    if (strip >= workspace.padded_strips()) return {};
    const int per_tile = workspace.tile_rows() / kStripRows;
    const auto tile = static_cast<int>(strip >> (__ffs(per_tile) - 1));  // A power of two.
    const SequenceRun run = workspace.tiling().find(tile);
    const auto [batch, nth] =
        run.sequences == 1 ? Division<int>{run.batch, tile - run.first_tile} : tiles_.divide(tile);
    return {
        true, batch, head,
        workspace.tiling().first_row(nth) + static_cast<int>(strip & (per_tile - 1)) * kStripRows,
        head * workspace.padded_strips() + strip};
  }

  // Calls visit(strip) for this warp's share of the strips in tiles that are not all padding.
  template <class Visit>
  TW_DEVICE void for_each_live(const Backward& pass, unsigned block, unsigned blocks,
                               Visit visit) const {
    const Problem& problem = pass.problem;
    const auto count = [&](int batch) TW_LAMBDA {
      const int rows = clamped(entry_or(problem.q_lengths, batch, kMaxLength), 0, problem.queries);
      const int tile_rows = pass.workspace.tile_rows();
      return ((rows + tile_rows - 1) & -tile_rows) / kStripRows * problem.heads;
    };
    UnevenDeal deal(warp_among_blocks(block));
    for (UnevenDeal::Item item{};
         deal.next(problem.batch, static_cast<int>(blocks * kStripWarps), count, item);) {
      const auto [strip, head] = heads_.divide(item.nth);
      visit(Strip{true, item.batch, head, strip * kStripRows});
    }
  }

 private:
  Divisor heads_;
  Divisor tiles_;  // Of each sequence, if all have as many.
};

}  // namespace tw::cuda
