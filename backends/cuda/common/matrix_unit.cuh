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
  template <int kWidth>
  using Accumulator = cuda::Accumulator<1, kWidth>;

  static constexpr int kLanes = kWarpSize;
  static constexpr int kSide = 16;
  static constexpr int kDepth = 32;
  static constexpr int kChunks = 2;
  static constexpr int kScratchBytes = 40000;
  static constexpr int kFewestRows = kSide;

  template <class Sums>
  TW_DEVICE static float* elements(Sums& sums) {
    return sums.blocks[0];
  }
  TW_DEVICE static int first_row() { return lane_row(); }
  TW_DEVICE static int first_column() { return lane_column(); }

  // A sum may take its terms in any order, so long as both operands agree. So a lane brings eight
  // consecutive columns to two instructions, and its own rows need no ldmatrix, nor any scratch.
  TW_DEVICE static Place own_place(int i) { return {lane_row() + 8 * i, lane_index() % 4}; }
  TW_DEVICE static Place streamed_place(int i) { return own_place(i); }

  template <class Term>
  TW_DEVICE static void dot(float* block, const Chunk* own, const Chunk* streamed) {
    TW_UNROLL
    for (int w = 0; w < 4; w += 2) {
      const ptx::Matrices a{
          {own[0].words[w], own[1].words[w], own[0].words[w + 1], own[1].words[w + 1]}};
      TW_UNROLL
      for (int half = 0; half < 2; ++half)
        ptx::MmaK16::multiply<Term>(block + 4 * half, a, streamed[half].words[w],
                                    streamed[half].words[w + 1]);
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

  template <class Term>
  TW_DEVICE static std::uint32_t pack(float low, float high) {
    return ptx::pack<Term>(low, high);
  }
  TW_DEVICE static std::uint32_t high_halves(std::uint32_t low, std::uint32_t high) {
    return __byte_perm(low, high, 0x7632);
  }
};

}  // namespace tw::cuda
