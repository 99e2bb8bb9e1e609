// MFMA and WMMA as the MatrixUnit of the common algorithm: see kokkos/gpu/matrix_unit.hpp. A wave's
// own rows are the B operand of matrix.cuh, and the streamed rows are A.
#pragma once

#include "hip/accumulator.cuh"
#include "kokkos/gpu/matrix_unit.hpp"

namespace tw::hip {

struct MatrixUnit {
  using Piece = kokkos::Chunk;
  using Place = kokkos::ChunkPlace;
  using Math = hip::Math;
  using Columns = Matrix::Operand;
  template <int /*kBlocks*/, int kWidth>
  using Accumulator = hip::Accumulator<kWidth>;

  static constexpr int kLanes = Matrix::kLanes;
  static constexpr int kSide = Matrix::kSize;
  static constexpr int kDepth = kStepDepth;
  static constexpr int kChunks = sizeof(Matrix::Operand) / sizeof(Chunk);
  static constexpr int kMostRowBlocks = 1;
  // RDNA3 holds each operand twice, which would also double the scratch for parked rows.
  static constexpr int kResidentBytes = 384;
  static constexpr bool kParksRows = false;
  static constexpr int kFewestRows = 32;  // CDNA's side, since the host plans alike for every chip.

  template <class Sums>
  TW_INLINE static float* elements(Sums& sums, int /*row_block*/) {
    return sums.blocks[0];
  }
  TW_INLINE static int first_row() { return Matrix::b_row(); }
  TW_INLINE static int first_column() { return Matrix::half() * kChunkColumns; }

  TW_INLINE static Place own_place(int i) { return {Matrix::b_row(), Matrix::first_chunk() + i}; }
  TW_INLINE static Place streamed_place(int i) {
    return {Matrix::a_row(), Matrix::first_chunk() + i};
  }

  TW_INLINE static void arrange_own(Piece* /*own*/) {}

  template <class Term>
  TW_INLINE static void dot(float* block, const Piece* own, const Piece* streamed) {
    weigh<Term>(block, operand_of(own), operand_of(streamed));
  }

  TW_INLINE static Matrix::Operand to_weights(Piece rounded) {
    return Matrix::to_operand(bit_cast<Chunk>(rounded));
  }

  // Most of these chips cannot transpose as they read LDS. So two lanes read the word that has both
  // of their columns, from each row, and keep a half each.
  template <class Address>
  TW_INLINE static Columns load_columns(Address address) {
    const int column = Matrix::a_row();
    const auto word = [&](int row) TW_LAMBDA {
      return isa::load_shared<Word>(address(Place{row, column / kChunkColumns}) +
                                    column % kChunkColumns / 2 * sizeof(Word));
    };
    return Matrix::load_operand([&](int c) TW_LAMBDA {
      Chunk chunk{};
      TW_UNROLL
      for (int w = 0; w < 4; ++w) {
        const int row = (Matrix::first_chunk() + c) * kChunkColumns + 2 * w;
        const Word even = word(row);
        const Word odd = word(row + 1);
        chunk[w] = column % 2 == 0 ? isa::low_halves(even, odd) : isa::high_halves(even, odd);
      }
      return chunk;
    });
  }

  template <class Term>
  TW_INLINE static void weigh(float* block, Matrix::Operand weights, Columns columns) {
    Matrix::multiply<Term>(columns, weights, *reinterpret_cast<float(*)[Matrix::kElements]>(block));
  }

  TW_INLINE static Piece load_global(const void* source, bool exists) {
    return bit_cast<Piece>(isa::load_chunk(exists ? source : isa::zero_row<Half>()));
  }
  TW_INLINE static Piece load(const unsigned char* scratch) {
    return bit_cast<Piece>(isa::load_shared<Chunk>(scratch));
  }
  TW_INLINE static void store(unsigned char* scratch, Piece chunk) {
    isa::store_shared(scratch, bit_cast<Chunk>(chunk));
  }

  template <class Term>
  TW_INLINE static Word pack(float low, float high) {
    return hip::pack<Term, Rounding::kNearestEven>(low, high);
  }
  TW_INLINE static Word high_halves(Word low, Word high) { return isa::high_halves(low, high); }

 private:
  TW_INLINE static Matrix::Operand operand_of(const Piece* chunks) {
    return Matrix::load_operand([&](int c) TW_LAMBDA { return bit_cast<Chunk>(chunks[c]); });
  }
};

}  // namespace tw::hip
