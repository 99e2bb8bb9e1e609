// Three MMA instructions behind one description: CDNA's MFMA, and the WMMA of RDNA3 and RDNA4.
//
// A wave adds A B^T to a kSize x kSize accumulator, 16 deep at a step. It has two halves of kSize
// lanes. Lane i of each half brings a row of A and row i of B, and holds results for row i of B.
//
// The instructions differ in which rows of A a lane's results belong to. But which row of A a lane
// brings is ours to choose, and a_row chooses so that they all agree: in every 16 rows of A, the
// first half of the wave gets rows 0 to 7 and the second half rows 8 to 15. Eight results, rounded,
// are then a chunk: a lane's part of the next GEMM's B operand, and a 16-byte store.
#pragma once

#include "hip/isa.cuh"

namespace tw::hip {

inline constexpr int kStepDepth = 16;
inline constexpr int kStepChunks = kStepDepth / kChunkColumns;

template <int kBlockSize>
struct Wave {
  static constexpr int kSize = kBlockSize;
  static constexpr int kLanes = 2 * kSize;
  static constexpr int kElements = kSize * kSize / kLanes;

  TW_DEVICE static int index() {
    return isa::uniform(static_cast<int>(isa::thread_index() / kLanes));
  }
  TW_DEVICE static int lane() { return static_cast<int>(isa::thread_index() % kLanes); }
  TW_DEVICE static int half() { return lane() / kSize; }
  TW_DEVICE static int b_row() { return lane() % kSize; }

  // The value that the same lane of the other half holds.
  template <class T>
  TW_DEVICE static T from_other_half(T value) {
    return bit_cast<T>(isa::read_lane(bit_cast<Word>(value), lane() ^ kSize));
  }

  // The sum over a half of the wave, with the same bits in each of its lanes.
  TW_DEVICE static float sum_across_half(float value) {
    TW_UNROLL
    for (int distance = 1; distance < kSize; distance *= 2) {
      value += bit_cast<float>(isa::read_lane(bit_cast<Word>(value), lane() ^ distance));
    }
    return value;
  }
};

// Where each half of the wave brings one of a step's two chunks.
template <int kBlockSize>
struct SplitOperands : Wave<kBlockSize> {
  using Operand = Chunk;

  // load(c) is to give chunk first_chunk() + c of a step.
  TW_DEVICE static int first_chunk() { return Wave<kBlockSize>::half(); }

  template <class Load>
  TW_DEVICE static Operand load_operand(Load load) {
    return load(0);
  }

  // From eight of a lane's accumulator elements, rounded.
  TW_DEVICE static Operand to_operand(Chunk accumulator) { return accumulator; }
};

template <Family>
struct MatrixOf;

// Element r of half h is the instruction's row 8 (r / 4) + 4 h + r % 4.
template <>
struct MatrixOf<Family::kCdna> : SplitOperands<32> {
  static constexpr int kRegisters = 512;

  TW_DEVICE static int a_row() {
    const int i = b_row();
    return (i & 0b10011) | (i & 4) << 1 | (i & 8) >> 1;
  }

  // The instruction is 8 deep. A sum may take its terms in any order, so long as A and B agree.
  template <class Element>
  TW_DEVICE static void multiply(Operand a, Operand b, float (&accumulator)[kElements]) {
    isa::mfma_32x32x8<Element>(Words<2>{a[0], a[1]}, Words<2>{b[0], b[1]}, accumulator);
    isa::mfma_32x32x8<Element>(Words<2>{a[2], a[3]}, Words<2>{b[2], b[3]}, accumulator);
  }
};

// Element r of half h is the instruction's row 2 r + h, and both halves must bring the whole step.
template <>
struct MatrixOf<Family::kRdna3> : Wave<16> {
  using Operand = Words<8>;
  static constexpr int kRegisters = 256;

  TW_DEVICE static int a_row() { return b_row() % 2 * 8 + b_row() / 2; }
  TW_DEVICE static int first_chunk() { return 0; }

  template <class Load>
  TW_DEVICE static Operand load_operand(Load load) {
    const Chunk low = load(0);
    const Chunk high = load(1);
    return Operand{low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
  }

  TW_DEVICE static Operand to_operand(Chunk accumulator) {
    Chunk others{};
    TW_UNROLL
    for (int w = 0; w < 4; ++w) others[w] = from_other_half<Word>(accumulator[w]);
    return load_operand([&](int c) TW_LAMBDA { return c == half() ? accumulator : others; });
  }

  template <class Element>
  TW_DEVICE static void multiply(Operand a, Operand b, float (&accumulator)[kElements]) {
    isa::wmma_16x16x16<Element>(a, b, accumulator);
  }
};

// Element r of half h is the instruction's row 8 h + r.
template <>
struct MatrixOf<Family::kRdna4> : SplitOperands<16> {
  static constexpr int kRegisters = 256;

  TW_DEVICE static int a_row() { return b_row(); }

  template <class Element>
  TW_DEVICE static void multiply(Operand a, Operand b, float (&accumulator)[kElements]) {
    isa::wmma_16x16x16<Element>(a, b, accumulator);
  }
};

using Matrix = MatrixOf<isa::kFamily>;

}  // namespace tw::hip
