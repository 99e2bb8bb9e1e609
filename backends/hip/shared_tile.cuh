// How a tile of 16-bit elements lies in LDS, and the GEMM that reads it.
//
// LDS has 32 banks, so it serves eight chunks at once if their addresses differ modulo 128 bytes.
// A tile is stored a column of chunks at a time, and the swizzle keeps three kinds of eight apart:
//
//   written by TileLoader::store              one row, consecutive chunks
//   written by TileLoader::store_transposed   one chunk, rows 8 apart
//   read as an operand                        one chunk, in the rows of Matrix::a_row
#pragma once

#include "hip/accumulator.cuh"

namespace tw::hip {

template <int kRows, int kColumns>
class alignas(128) SharedTile {
 public:
  // Where a lane's accesses start. The rest lie a constant number of rows and chunks from there.
  struct Origin {
    int offset;

    // The compiler keeps every swizzled form of an origin in a register of its own. With this it
    // works them out at each use.
    [[nodiscard]] TW_DEVICE Origin unhoisted() const { return {isa::opaque(offset)}; }
  };

  TW_DEVICE static Origin origin(int row, int chunk, int byte = 0) {
    return {offset(row, chunk) + byte};
  }

  // `rows` and `chunks` share no bit with the origin's, so all but the swizzle is an immediate.
  TW_DEVICE unsigned char* at(Origin from, int rows, int chunks) {
    constexpr int kSwizzled = 7 * sizeof(Chunk);
    const int step = offset(rows, chunks);
    return bytes_ + (from.offset ^ (step & kSwizzled)) + (step & ~kSwizzled);
  }

  // Adds this tile times B^T to the accumulator; b(step) gives B's operands. Each read is issued a
  // few MMAs before it is needed, and neighbouring MMAs go to different blocks of the accumulator.
  template <class Element, class OperandOfB>
  TW_DEVICE void multiply(const OperandOfB& b, Accumulator<kRows>& accumulator) {
    constexpr int kBlocks = Accumulator<kRows>::kBlocks;
    constexpr int kMmas = kBlocks * kColumns / kStepDepth;
    constexpr int kAhead = 64 / sizeof(Matrix::Operand);
    const Origin from = origin(Matrix::a_row(), Matrix::first_chunk());
    const auto read = [&](int mma) TW_LAMBDA {
      return Matrix::load_operand([&](int c) TW_LAMBDA {
        return isa::load_shared<Chunk>(
            at(from, mma % kBlocks * Matrix::kSize, mma / kBlocks * kStepChunks + c));
      });
    };

    Matrix::Operand queue[kAhead];
    TW_UNROLL
    for (int mma = 0; mma < kAhead; ++mma) queue[mma] = read(mma);
    Matrix::Operand next_b = b(0);
    Matrix::Operand this_b{};
    TW_UNROLL
    for (int mma = 0; mma < kMmas; ++mma) {
      if (mma % kBlocks == 0) {
        this_b = next_b;
        if (mma + kBlocks < kMmas) next_b = b(mma / kBlocks + 1);
      }
      Matrix::multiply<Element>(queue[mma % kAhead], this_b, accumulator.blocks[mma % kBlocks]);
      if (mma + kAhead < kMmas) queue[mma % kAhead] = read(mma + kAhead);
      isa::pin_schedule();
    }
  }

 private:
  TW_DEVICE static constexpr int offset(int row, int chunk) {
    const int swizzle = (chunk & 7) ^ (row >> 1 & 4) ^ (row >> 4 & 3);
    return (chunk * kRows + (row ^ swizzle)) * static_cast<int>(sizeof(Chunk));
  }

  unsigned char bytes_[kRows * kColumns * 2];
};

}  // namespace tw::hip
