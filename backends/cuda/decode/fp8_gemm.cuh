// Gemm for a B operand in e4m3, which is converted to fp16 in registers. That holds under a bf16 q
// too: fp16 takes a third of the instructions, and conversion is most of what such a kernel does.
//
// ldmatrix takes the tile for one of 16-bit elements, so a lane gets four bytes where mma wants two
// elements. They make two operands, and nothing is shuffled: the order of a sum does not matter if
// Q follows it, and the output's columns are put back on the way out.
#pragma once

#include "cuda/mma/gemm.cuh"
#include "cuda/ptx/float8.cuh"
#include "cuda/tile/half_row.cuh"

namespace tw::cuda {

// P reaches 2^8. Times this it uses all of fp16's range, and vanishes only below 2^-32.
inline constexpr float kFloat8WeightGain = 128;

// kConverts says whether the chip has an instruction that converts e4m3.
template <class Mma, bool kConverts>
struct Float8Gemm {
  static constexpr float kUnit = kConverts ? 1 : 256;  // An element is this times what widen gives.

  // Turns a row of Q, of which lane t of a quad has columns 4 t to 4 t + 3 in every 16, into the
  // A operand of nt. Returns the factor that the scores then lack.
  template <class Element, int kSteps>
  TW_DEVICE static float adapt_row(uint2 (&words)[kSteps]) {
    float factor = kUnit;
    if constexpr (std::is_same_v<Element, BFloat16>) {
      factor *= rescale_row_to_half<2 * kSteps>([&](int i) TW_LAMBDA -> std::uint32_t& {
        return i % 2 == 0 ? words[i / 2].x : words[i / 2].y;
      });
    }
    if constexpr (!kConverts) {
      TW_UNROLL
      for (uint2& four : words)
        four = {ptx::permute_bytes(four.x, four.y, 0x5410),
                ptx::permute_bytes(four.x, four.y, 0x7632)};
    }
    return factor;
  }

  template <class C, class AOf, class Tile>
  TW_DEVICE static void nt(C& c, AOf a_of, const Tile& tile) {
    const std::uint32_t block = Tile::row_major_block(0, lane_index());
    TW_UNROLL
    for (int chunk = 0; chunk < Tile::kColumns / kChunkBytes; chunk += 2) {
      TW_UNROLL
      for (int rows = 0; rows < C::kSteps; ++rows) {
        const ptx::Matrices words =
            ptx::load_matrices(ptx::shared_address(&tile) + Tile::step(block, 16 * rows, chunk));
        TW_UNROLL
        for (int m = 0; m < 4; ++m) {
          const uint2 b = widen_keys(words.pairs[m]);
          Mma::template multiply<Half>(&c.blocks[0][8 * rows + m / 2 * 4],
                                       a_of(chunk + m % 2).blocks[0], b.x, b.y);
        }
      }
    }
  }

  // Within 16 columns, lane t of a quad gets 4 t + {0, 2, 1, 3} of C.
  template <class C, class AOf, class Tile>
  TW_DEVICE static void nn(C& c, AOf a_of, const Tile& tile) {
    const std::uint32_t block = Tile::column_major_block(0, lane_index());
    TW_UNROLL
    for (int step = 0; step < Tile::kRows / 16; ++step) {
      const ptx::Matrices a = a_of(step).blocks[0];
      TW_UNROLL
      for (int chunk = 0; chunk < C::kSteps; chunk += 2) {
        const ptx::Matrices words = ptx::load_matrices_transposed(
            ptx::shared_address(&tile) + Tile::step(block, 16 * step, chunk));
        TW_UNROLL
        for (int half = 0; half < 2; ++half) {
          const uint2 upper = widen_alternate(words.pairs[2 * half]);
          const uint2 lower = widen_alternate(words.pairs[2 * half + 1]);
          float* columns = &c.blocks[0][8 * (chunk + half)];
          Mma::template multiply<Half>(columns, a, upper.x, lower.x);
          Mma::template multiply<Half>(columns + 4, a, upper.y, lower.y);
        }
      }
    }
  }

 private:
  // In whichever order is cheaper. adapt_row gives Q the same.
  TW_DEVICE static uint2 widen_keys(std::uint32_t word) {
    if constexpr (kConverts) {
      return ptx::widen_halves(word);
    } else {
      return widen_alternate(word);
    }
  }

  // Bytes 0 and 2; and 1 and 3.
  TW_DEVICE static uint2 widen_alternate(std::uint32_t word) {
    if constexpr (kConverts) {
      return ptx::widen_halves(ptx::permute_bytes(word, 0, 0x3120));
    } else {
      return {shift_odd_bytes(word << 8), shift_odd_bytes(word)};
    }
  }

  // Shifted one place to the right, an e4m3's bits are an fp16 that is 256 times smaller, subnormal
  // or not. Only NaN lacks its top exponent bit, and only from NaN does adding 1 carry into that.
  TW_DEVICE static std::uint32_t shift_odd_bytes(std::uint32_t word) {
    const std::uint32_t magnitudes = (word >> 1) & 0x3F803F80U;
    return magnitudes | ((magnitudes + 0x00800080U) & 0x40004000U) | (word & 0x80008000U);
  }
};

}  // namespace tw::cuda
