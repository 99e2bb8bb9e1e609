// The layout of V in fp8, where wgmma takes only K-major operands.
//
// So a tile of V is cut into squares, and each is transposed where it lies. Within each 16, its
// keys then run 0 1 8 9  2 3 10 11  4 5 12 13  6 7 14 15. That is the order in which ldmatrix
// delivers them, and also that in which a quad of lanes holds their scores, so neither side
// shuffles.
#pragma once

#include "cuda/ptx/float8.cuh"
#include "cuda/sm90/warpgroup.cuh"
#include "cuda/tile/accumulator.cuh"
#include "cuda/tile/shared_tile.hpp"

namespace tw::sm90 {

template <class Tile>
class Fp8ValueLayout {
 public:
  static constexpr int kValueSize = Tile::kColumns;
  static constexpr int kSide = smaller(smaller(Tile::kRows, kValueSize), cuda::kPanelRowBytes);
  static constexpr int kAcross = kValueSize / kSide;

  // The B operand for 32 keys and one square's columns.
  TW_INLINE static constexpr std::uint32_t operand(int key, int square) {
    return Tile::offset(key / kSide * kSide, square * kBlocks + key % kSide / 16);
  }

  // The A operand for keys 32 step to 32 step + 31.
  template <class Scores>
  TW_DEVICE static ptx::Matrices weights(const Scores& scores, int step) {
    ptx::Matrices result;
    TW_UNROLL
    for (int m = 0; m < 4; ++m) {
      const float* x = &scores.blocks[0][16 * step + m / 2 * 8 + m % 2 * 2];
      result.pairs[m] = ptx::pack_bytes(x[0], x[1], x[4], x[5]);
    }
    return result;
  }

  // One warp's part of a warpgroup's transpose.
  TW_DEVICE static void transpose(Tile& tile, unsigned warp) {
    constexpr unsigned kTasks = Tile::kRows / kSide * kAcross * kBlocks;
    static_assert(Tile::kRows % kSide == 0 && kValueSize % kSide == 0);
    const int lane = cuda::lane_index();
    const int half = lane / 16;
    const std::uint32_t from = Tile::offset(lane, half);
    const std::uint32_t to = Tile::offset(16 * half + column_of(lane % 8, lane / 8), half);
    TW_NO_UNROLL
    for (unsigned task = warp; task < kTasks; task += kGroupWarps) {
      const auto diagonal = static_cast<int>(task % kBlocks);
      const auto square = static_cast<int>(task / kBlocks);
      const std::uint32_t corner = operand(square / kAcross * kSide, square % kAcross);
      mirror(tile, corner ^ from ^ Tile::offset(0, diagonal),
             corner ^ to ^ Tile::offset(16 * diagonal, 0));
    }
  }

 private:
  static constexpr int kBlocks = kSide / 16;  // Of 16x16 bytes, along a square's side.

  // ldmatrix transposes pairs of bytes. The bytes are separated into two matrices, whose rows take
  // these columns of V: each then has both odd and even ones, and so covers all the banks.
  TW_INLINE static constexpr int column_of(int row, int matrix) {
    return 2 * row + (row / 4 + matrix) % 2;
  }

  // The blocks (i, i ^ d) are one another's mirror images, so a warp can swap them through its
  // registers. Each instruction moves two, and the offsets are this lane's for i < 2.
  TW_DEVICE static void mirror(Tile& tile, std::uint32_t from, std::uint32_t to) {
    const auto moved = [&](std::uint32_t offset, int pair) TW_LAMBDA {
      return ptx::shared_address(&tile) + (offset ^ Tile::offset(32 * pair, 2 * pair));
    };
    ptx::Matrices blocks[kBlocks / 2];
    TW_UNROLL
    for (int pair = 0; pair < kBlocks / 2; ++pair)
      blocks[pair] = ptx::load_matrices_transposed(moved(from, pair));
    TW_UNROLL
    for (int pair = 0; pair < kBlocks / 2; ++pair) {
      ptx::Matrices separated;
      TW_UNROLL
      for (int m = 0; m < 4; ++m) {
        const std::uint32_t* keys = &blocks[pair].pairs[m / 2 * 2];
        const bool odd = column_of(cuda::lane_row(), m) % 2 != 0;
        separated.pairs[m] = ptx::permute_bytes(keys[0], keys[1], odd ? 0x7531 : 0x6420);
      }
      ptx::store_matrices(moved(to, pair), separated);
    }
  }
};

}  // namespace tw::sm90
