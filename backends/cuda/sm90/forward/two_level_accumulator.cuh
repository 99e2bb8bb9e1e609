// Two-level accumulation of P V in fp8.
//
// An fp8 wgmma keeps only 14 bits of its sum and truncates each new product there, so a long sum
// stops growing. Every few tiles, therefore, the accumulator's leading bits are promoted to a
// second level in bf16, and only the exact remainder stays. That level lies in the warpgroup's
// output buffer, which is idle until the job ends, so it takes neither registers nor memory of its
// own.
#pragma once

#include "cuda/tile/accumulator.cuh"

namespace tw::sm90 {

// `block` is where this lane points ldmatrix in the Tile.
template <class Output, class Tile>
class TwoLevelAccumulator {
 public:
  TW_DEVICE void count(int keys) { keys_ += keys; }
  [[nodiscard]] TW_DEVICE bool is_due() const { return keys_ >= kKeysBetweenPromotions; }
  [[nodiscard]] TW_DEVICE bool is_empty() const { return empty_; }

  template <class Factors>
  TW_DEVICE void rescale(const Factors& factors) {
    for_each_row<Output>([&](int r) TW_LAMBDA { pending_rescale_[r] *= factors[r]; });
  }

  TW_DEVICE void promote(Output& output, std::uint32_t block) {
    restore(output, block);
    TW_UNROLL
    for (int step = 0; step < Output::kSteps; ++step) {
      const ptx::Matrices leading = output.template packed<BFloat16>(0, step);
      ptx::store_matrices(Tile::step(block, 0, 2 * step), leading);
      add(output, step, leading, {-1, -1});
    }
    empty_ = false;
  }

  // Adds the second level back to the accumulator, and empties it.
  TW_DEVICE void restore(Output& output, std::uint32_t block) {
    if (!empty_) {
      TW_UNROLL
      for (int step = 0; step < Output::kSteps; ++step)
        add(output, step, ptx::load_matrices(Tile::step(block, 0, 2 * step)), pending_rescale_);
    }
    *this = {};
  }

 private:
  static constexpr int kKeysBetweenPromotions = 512;

  TW_DEVICE static void add(Output& output, int step, const ptx::Matrices& terms,
                            const PerRow<Output>& factors) {
    TW_UNROLL
    for (int m = 0; m < 4; ++m) {
      float* pair = &output.blocks[0][8 * step + 2 * m];
      pair[0] += __uint_as_float(terms.pairs[m] << 16) * factors[m % 2];
      pair[1] += __uint_as_float(terms.pairs[m] & 0xFFFF0000U) * factors[m % 2];
    }
  }

  PerRow<Output> pending_rescale_{1, 1};  // What the second level has yet to be multiplied by.
  int keys_ = 0;                          // Accumulated since the last promotion.
  bool empty_ = true;
};

}  // namespace tw::sm90
