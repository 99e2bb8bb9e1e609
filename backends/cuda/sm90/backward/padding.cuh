// The gradients of the padding that a KeyTileList omits. As jobs, these zeros would hold up the
// tensor cores. So the warp that loads K and V writes them while the consumers work.
#pragma once

#include "cuda/sm90/backward/state.cuh"
#include "cuda/tile/empty_rows.cuh"
#include "cuda/tile/uneven_deal.cuh"

namespace tw::sm90 {

// The tiles of padding are dealt to the blocks. In that deal, each gradient of each sequence counts
// as a sequence.
template <class Config>
class GradientPadding {
 public:
  TW_DEVICE explicit GradientPadding(const BackwardArguments& arguments) : arguments_(arguments) {}

  // Writes about so many more rows of this block's share.
  TW_DEVICE void write(int budget) {
    const cuda::Backward& pass = arguments_.pass;
    const cuda::KeyTileList& list = pass.workspace.key_tiles();
    if (!list.omits_padding()) return;
    const auto count = [&](unsigned part) TW_LAMBDA {
      const PaddedGradient& gradient = arguments_.padded[part % kGradients];
      const cuda::LiveTiles live = list.live_tiles(static_cast<int>(part / kGradients));
      const int first = part % kGradients == kDq ? live.of_queries : live.of_keys;
      return (gradient.tiles - first) * gradient.heads.value();
    };
    const int parts = pass.problem.batch * kGradients;
    cuda::UnevenDeal::Item item{};
    TW_NO_UNROLL
    while (budget > 0 && deal_.next(parts, static_cast<int>(gridDim.x), count, item)) {
      const auto part = static_cast<unsigned>(item.batch);
      const PaddedGradient& gradient = arguments_.padded[part % kGradients];
      const auto [from_last, head] = gradient.heads.divide(item.nth);
      const int height = part % kGradients == kDq ? Config::kQueryTile : Config::kKeyTile;
      const int first = (gradient.tiles - 1 - from_last) * height;
      const Interval rows{first, smaller(first + height, gradient.rows)};
      budget -= rows.size();
      cuda::zero_rows(gradient.view, pass.dq_type, gradient.columns,
                      static_cast<int>(part / kGradients), head, rows);
    }
  }

 private:
  static constexpr int kDq = 2;
  static constexpr int kGradients = Config::kReducesDq ? 3 : 2;  // A dQ kernel writes all of dQ.

  const BackwardArguments& arguments_;
  cuda::UnevenDeal deal_{static_cast<int>(blockIdx.x)};
};

}  // namespace tw::sm90
