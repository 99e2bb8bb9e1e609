// mma.sync as the MatrixUnit of the common algorithm: see kokkos/gpu/matrix_unit.hpp.
#pragma once

#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/tile/accumulator.cuh"
#include "kokkos/gpu/matrix_unit.hpp"

namespace tw::cuda {

struct MatrixUnit {
  using Chunk = kokkos::Chunk;
  using Place = kokkos::ChunkPlace;
  using Math = ptx::Math;
  using Columns = ptx::Matrices;
  template <int kBlocks, int kWidth>
  using Accumulator = cuda::Accumulator<kBlocks, kWidth>;

  static constexpr int kLanes = kWarpSize;
  static constexpr int kSide = 16;
  static constexpr int kDepth = 32;
  static constexpr int kChunks = 2;
  static constexpr int kMostRowBlocks = 2;
  static constexpr int kResidentBytes = 768;
  static constexpr bool kParksRows = true;
  static constexpr int kFewestRows = kSide;

  template <class Sums>
  TW_DEVICE static float* elements(Sums& sums, int row_block) {
    return sums.blocks[row_block];
  }
  TW_DEVICE static int first_row() { return lane_row(); }
  TW_DEVICE static int first_column() { return lane_column(); }

  // A sum may take its terms in any order, so long as both operands agree. So a lane brings eight
  // consecutive columns to two instructions, and its own rows need no ldmatrix, nor any scratch.
  TW_DEVICE static Place own_place(int i) { return {lane_row() + 8 * i, lane_index() % 4}; }
  TW_DEVICE static Place streamed_place(int i) { return own_place(i); }

  // Each chunk becomes the A operand of one instruction, which alternates between the two rows.
  TW_DEVICE static void arrange_own(Chunk* own) {
    const Chunk upper = own[0];
    const Chunk lower = own[1];
    TW_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      own[i] = {
          {upper.words[2 * i], lower.words[2 * i], upper.words[2 * i + 1], lower.words[2 * i + 1]}};
    }
  }

  template <class Term>
  TW_DEVICE static void dot(float* block, const Chunk* own, const Chunk* streamed) {
    TW_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      TW_UNROLL
      for (int half = 0; half < 2; ++half)
        ptx::MmaK16::multiply<Term>(block + 4 * half, bit_cast<ptx::Matrices>(own[i]),
                                    streamed[half].words[2 * i], streamed[half].words[2 * i + 1]);
    }
  }

  TW_DEVICE static ptx::Matrices to_weights(Chunk rounded) {
    return bit_cast<ptx::Matrices>(rounded);
  }

  template <class Address>
  TW_DEVICE static Columns load_columns(Address address) {
    return ptx::load_matrices_transposed(
        ptx::shared_address(address(Place{lane_index() % 16, lane_index() / 16})));
  }

  template <class Term>
  TW_DEVICE static void weigh(float* block, const ptx::Matrices& weights, const Columns& columns) {
    TW_UNROLL
    for (int half = 0; half < 2; ++half)
      ptx::MmaK16::multiply<Term>(block + 4 * half, weights, columns.pairs[2 * half],
                                  columns.pairs[2 * half + 1]);
  }

  TW_DEVICE static Chunk load_global(const void* source, bool exists) {
    return bit_cast<Chunk>(ptx::load_global(source, exists));
  }
  TW_DEVICE static Chunk load(const unsigned char* scratch) {
    return bit_cast<Chunk>(ptx::load_shared(ptx::shared_address(scratch)));
  }
  TW_DEVICE static void store(unsigned char* scratch, Chunk chunk) {
    ptx::store_shared(ptx::shared_address(scratch), bit_cast<uint4>(chunk));
  }

  TW_DEVICE static void store(unsigned char* scratch, kokkos::HalfChunk half) {
    ptx::store_shared(ptx::shared_address(scratch), bit_cast<uint2>(half));
  }
  TW_DEVICE static void copy_async(unsigned char* scratch, const void* source, bool exists) {
    ptx::copy_async(ptx::shared_address(scratch), source, exists);
  }
  TW_DEVICE static void wait_for_copies() {
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  }

  template <class Term>
  TW_DEVICE static std::uint32_t pack(float low, float high) {
    return ptx::pack<Term>(low, high);
  }
  TW_DEVICE static std::uint32_t high_halves(std::uint32_t low, std::uint32_t high) {
    return __byte_perm(low, high, 0x7632);
  }
};

}  // namespace tw::cuda
