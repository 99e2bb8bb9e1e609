// The second level of the sum P V in fp8.
//
// The tensor cores keep 14 bits of an fp8 sum and cut each new product off there, so a long sum
// stops growing. Every few tiles, therefore, its leading bits are carried out as bf16, and only the
// exact remainder stays in the accumulator. They wait in the warpgroup's output buffer, which is
// idle until the job ends; so the second level takes neither registers nor memory of its own.
#pragma once

#include "cuda/common/accumulator.cuh"

namespace tw::sm90 {

// `block` is where this lane points ldmatrix in the Tile.
template <class Output, class Tile>
class CarriedSums {
 public:
  TW_DEVICE void count(int keys) { keys_ += keys; }
  [[nodiscard]] TW_DEVICE bool is_due() const { return keys_ >= kKeysBetweenCarries; }
  [[nodiscard]] TW_DEVICE bool is_empty() const { return empty_; }

  template <class Factors>
  TW_DEVICE void rescale(const Factors& factors) {
    for_each_row<Output>([&](int r) TW_LAMBDA { owed_[r] *= factors[r]; });
  }

  TW_DEVICE void carry(Output& output, std::uint32_t block) {
    restore(output, block);
    TW_UNROLL
    for (int step = 0; step < Output::kSteps; ++step) {
      const ptx::Matrices leading = output.template packed<BFloat16>(0, step);
      ptx::store_matrices(Tile::step(block, 0, 2 * step), leading);
      add(output, step, leading, {-1, -1});
    }
    empty_ = false;
  }

  // Makes the output whole again.
  TW_DEVICE void restore(Output& output, std::uint32_t block) {
    if (!empty_) {
      TW_UNROLL
      for (int step = 0; step < Output::kSteps; ++step)
        add(output, step, ptx::load_matrices(Tile::step(block, 0, 2 * step)), owed_);
    }
    *this = {};
  }

 private:
  static constexpr int kKeysBetweenCarries = 512;

  TW_DEVICE static void add(Output& output, int step, const ptx::Matrices& terms,
                            const PerRow<Output>& factors) {
    TW_UNROLL
    for (int m = 0; m < 4; ++m) {
      float* pair = &output.blocks[0][8 * step + 2 * m];
      pair[0] += __uint_as_float(terms.pairs[m] << 16) * factors[m % 2];
      pair[1] += __uint_as_float(terms.pairs[m] & 0xFFFF0000U) * factors[m % 2];
    }
  }

  PerRow<Output> owed_{1, 1};  // The rescaling that the carried sums have missed.
  int keys_ = 0;               // In the accumulator.
  bool empty_ = true;
};

}  // namespace tw::sm90
