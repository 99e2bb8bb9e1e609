// Product, for a tile of fp8 that is widened in registers.
//
// ldmatrix takes the tile for one of 16-bit elements, so a lane gets four bytes where mma wants two
// elements. The even bytes and the odd ones make an operand each, and nothing is shuffled: the
// order of a sum does not matter if Q follows it, and the output's columns are put back on the way
// out.
#pragma once

#include "cuda/common/mma_product.cuh"
#include "cuda/ptx/float8.cuh"

namespace tw::cuda {

// Bytes 1 and 3, exactly, on a chip that cannot convert them. Moved into place they make a number
// that is too small by a power of two, subnormal or not. Only NaN's exponent needs filling up.
template <class Element>
TW_DEVICE std::uint32_t widen_odd_bytes(std::uint32_t word) {
  constexpr int kExtraBits = std::is_same_v<Element, Half> ? 1 : 4;
  constexpr std::uint32_t kBoth = 0x00010001U;
  constexpr std::uint32_t kPower = std::is_same_v<Element, Half> ? 0x5C00U : 0x7B80U;  // 2^8, 2^120
  const std::uint32_t magnitude = (word >> kExtraBits) & (0x7F00U >> kExtraBits) * kBoth;
  const std::uint32_t is_nan =
      (magnitude + (0x0100U >> kExtraBits) * kBoth) & (0x8000U >> kExtraBits) * kBoth;
  const std::uint32_t small =
      (magnitude + is_nan * ((1U << kExtraBits) - 1)) | (word & 0x8000U * kBoth);
  return ptx::multiply_pairs<Element>(small, kPower * kBoth);
}

template <class Element, class Mma, bool kConverts>
struct Float8Product {
  // Within 16 columns, lane t of a quad must hold 4 t + {0, 2} and 4 t + {1, 3} of `left`.
  template <class Sums, class Left, class Tile>
  TW_DEVICE static void with_rows(Sums& sums, Left left, const Tile& tile) {
    const std::uint32_t block = Tile::row_major_block(0, lane_index());
    TW_UNROLL
    for (int chunk = 0; chunk < Tile::kPanels * kPanelChunks; chunk += 2) {
      TW_UNROLL
      for (int rows = 0; rows < Sums::kSteps; ++rows) {
        const ptx::Matrices words =
            ptx::load_matrices(ptx::shared_address(&tile) + Tile::step(block, 16 * rows, chunk));
        TW_UNROLL
        for (int m = 0; m < 4; ++m) {
          const auto [even, odd] = widen(words.pairs[m]);
          Mma::template multiply<Element>(&sums.blocks[0][8 * rows + m / 2 * 4],
                                          left(chunk + m % 2).blocks[0], even, odd);
        }
      }
    }
  }

  // Within 16 columns, lane t of a quad gets 4 t + {0, 2, 1, 3} of the sums.
  template <class Sums, class Left, class Tile>
  TW_DEVICE static void with_columns(Sums& sums, Left left, const Tile& tile) {
    const std::uint32_t block = Tile::column_major_block(0, lane_index());
    TW_UNROLL
    for (int step = 0; step < Tile::kRows / 16; ++step) {
      const ptx::Matrices a = left(step).blocks[0];
      TW_UNROLL
      for (int chunk = 0; chunk < Sums::kSteps; chunk += 2) {
        const ptx::Matrices words = ptx::load_matrices_transposed(
            ptx::shared_address(&tile) + Tile::step(block, 16 * step, chunk));
        TW_UNROLL
        for (int half = 0; half < 2; ++half) {
          const auto upper = widen(words.pairs[2 * half]);
          const auto lower = widen(words.pairs[2 * half + 1]);
          float* columns = &sums.blocks[0][8 * (chunk + half)];
          Mma::template multiply<Element>(columns, a, upper.even, lower.even);
          Mma::template multiply<Element>(columns + 4, a, upper.odd, lower.odd);
        }
      }
    }
  }

 private:
  struct Widened {
    std::uint32_t even, odd;
  };

  TW_DEVICE static Widened widen(std::uint32_t word) {
    if constexpr (kConverts) {
      const std::uint32_t sorted = ptx::permute_bytes(word, 0, 0x3120);
      return {ptx::widen_pair<Element>(static_cast<std::uint16_t>(sorted)),
              ptx::widen_pair<Element>(static_cast<std::uint16_t>(sorted >> 16))};
    } else {
      return {widen_odd_bytes<Element>(word << 8), widen_odd_bytes<Element>(word)};
    }
  }
};

}  // namespace tw::cuda
