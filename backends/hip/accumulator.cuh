// A wave's accumulator, as a fragment (see core/fragment.hpp).
//
// GEMMs are transposed, so a fragment's row is a row of B and its columns are rows of A. A lane
// holds half of one row, in chunks that alternate with those of the other half of the wave.
#pragma once

#include "core/fragment.hpp"
#include "hip/math.cuh"
#include "hip/matrix.cuh"

namespace tw::hip {

template <int kWidth>
struct Accumulator {
  using Real = float;
  using Math = hip::Math;
  static constexpr int kRows = 1;
  static constexpr int kBlocks = kWidth / Matrix::kSize;
  static constexpr int kSteps = kWidth / kStepDepth;
  static constexpr bool kLazyRescale = true;

  float blocks[kBlocks][Matrix::kElements];

  TW_DEVICE static int first_column() { return Matrix::half() * kChunkColumns; }
  TW_DEVICE static constexpr int columns() { return kWidth / 2; }
  TW_DEVICE static constexpr int row_offset(int) { return 0; }
  TW_DEVICE static constexpr int column_offset(int c) {
    return c / kChunkColumns * kStepDepth + c % kChunkColumns;
  }
  TW_DEVICE float& operator()(int, int c) {
    return blocks[c / Matrix::kElements][c % Matrix::kElements];
  }

  TW_DEVICE static float max_across_row(float x) {
    return Math::max(x, Matrix::from_other_half(x));
  }
  TW_DEVICE static float sum_across_row(float x) { return x + Matrix::from_other_half(x); }
  TW_DEVICE static bool any(bool flag) { return isa::any(flag); }

  // The larger of 0 and the lane's maximum. Positive floats order as integers do, and an integer
  // maximum spares the instruction that would first quieten each possible NaN.
  TW_DEVICE float upper_bound(int r) {
    int top = 0;
    TW_UNROLL
    for (int c = 0; c < columns(); ++c) top = larger(top, bit_cast<int>((*this)(r, c)));
    return bit_cast<float>(top);
  }

  // For a rare branch. Unpinned, the compiler would copy the accumulator out of the AGPRs in
  // every iteration.
  template <bool kPinned>
  TW_DEVICE void rescale(float factor) {
    TW_UNROLL
    for (auto& block : blocks) {
      if constexpr (kPinned) isa::pin_accumulator(block);
      TW_UNROLL
      for (float& sum : block) sum *= factor;
      if constexpr (kPinned) isa::pin_accumulator(block);
    }
  }

  // Finishes the MMAs here. The compiler would move them down to the accumulator's first use, past
  // any branch, and keep all their operands until then.
  TW_DEVICE void settle() {
    TW_UNROLL
    for (auto& block : blocks) {
      Vector<float, Matrix::kElements> accumulator;
      __builtin_memcpy(&accumulator, block, sizeof accumulator);
      accumulator = isa::opaque(accumulator);
      __builtin_memcpy(block, &accumulator, sizeof accumulator);
    }
  }

  // The lane's eight of columns 16 step to 16 step + 15.
  template <class Element, Rounding kRounding>
  TW_DEVICE Chunk rounded(int step) {
    Chunk chunk{};
    TW_UNROLL
    for (int w = 0; w < 4; ++w) {
      const int c = step * kChunkColumns + 2 * w;
      chunk[w] = pack<Element, kRounding>((*this)(0, c), (*this)(0, c + 1));
    }
    return chunk;
  }
};

// The same accumulator where B holds the keys: a lane then has one column of the scores, and many
// rows.
template <class Fragment>
struct Transposed {
  using Real = float;
  using Math = hip::Math;
  static constexpr int kRows = Fragment::kSteps * kChunkColumns;
  static constexpr bool kTransposed = true;

  Fragment& accumulator;

  TW_DEVICE static constexpr int columns() { return 1; }
  TW_DEVICE static constexpr int row_offset(int r) { return Fragment::column_offset(r); }
  TW_DEVICE static constexpr int column_offset(int) { return 0; }
  TW_DEVICE float& operator()(int r, int) { return accumulator(0, r); }
  TW_DEVICE static bool any(bool flag) { return isa::any(flag); }
};

}  // namespace tw::hip
