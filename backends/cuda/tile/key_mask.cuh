// A mask that is the same for every row, as a padding mask is. A warp fetches a tile's entries
// once, and votes them into one word for each lane.
#pragma once

#include "core/problem.hpp"
#include "cuda/tile/accumulator.cuh"

namespace tw::cuda {

template <class Scores>
class KeyMask {
 public:
  TW_DEVICE static bool takes(const View& mask) {
    return mask.row_stride == 0 && mask.column_stride == 1;
  }

  KeyMask() = default;

  // Lane c fetches column c for each lane of a quad.
  TW_DEVICE KeyMask(const View& mask, int batch, int head)
      : row_(mask.at<const std::uint8_t>(batch, head) +
             Scores::column_offset(lane_index() % Scores::columns())) {}

  // Starts the loads. The whole tile must lie within the mask.
  TW_DEVICE void fetch(int first_key) {
    TW_UNROLL
    for (int i = 0; i < 4; ++i) entries_[i] = (row_ + first_key)[2 * i];
  }

  // Bit c says whether this lane's column c is kept.
  [[nodiscard]] TW_DEVICE std::uint32_t vote() const {
    static_assert(Scores::columns() <= kWarpSize);
    std::uint32_t kept = 0;
    TW_UNROLL
    for (int i = 0; i < 4; ++i) {
      const std::uint32_t votes = __ballot_sync(kWholeWarp, entries_[i] != 0);
      if (lane_index() % 4 == i) kept = votes;
    }
    return kept;
  }

  TW_DEVICE static void apply(Scores& scores, std::uint32_t kept) {
    if (!Scores::any(kept != kWholeWarp)) return;
    for_each_element(scores, [&](float& score, int, int c) TW_LAMBDA {
      score = (kept & 1U << c) != 0 ? score : -kInfinity<float>;
    });
  }

 private:
  const std::uint8_t* row_ = nullptr;
  std::uint32_t entries_[4] = {};
};

}  // namespace tw::cuda
