// A warp's own rows of a GEMM on matrix cores, as operands. They are read straight from the tensor
// into registers. To leave more of those for the accumulators, some terms may be parked in the
// scratch, where each thread reads back only what it stored.
#pragma once

#include "kokkos/gpu/run_reader.hpp"

namespace tw::kokkos {

// kBlocks blocks of rows, by kSteps times the unit's depth.
template <MatrixUnit Unit, class Element, int kBlocks, int kSteps, int kParkedTerms, int kThreads>
class OwnRows {
  using Split = Splitting<Unit, Element>;
  static constexpr int kHeldTerms = Split::kTerms - kParkedTerms;
  static constexpr int kOfTerm = kBlocks * Unit::kChunks;

 public:
  static constexpr int kParkedChunks = kSteps * kParkedTerms * kOfTerm * kThreads;

  struct Step {
    Chunk at[Split::kTerms][kBlocks][Unit::kChunks];
  };

  // place(row) says which row of the operand's tile one of the warp's is. `parking` is this
  // thread's first of the team's kParkedChunks.
  template <class Place>
  TW_INLINE void read(const Operand& operand, Interval columns, Chunk* parking, Place place) {
    RunReader<Unit, Element, kOfTerm, kSteps> reader;
    reader.read(operand, columns, Unit::kDepth / kChunkColumns, [&](int i) TW_LAMBDA {
      const ChunkPlace at = Unit::own_place(i % Unit::kChunks);
      return ChunkPlace{place(i / Unit::kChunks * Unit::kSide + at.row), at.chunk};
    });
    TW_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      Step& operands = steps_[step];
      TW_UNROLL
      for (int i = 0; i < kOfTerm; ++i) {
        const auto terms = Split::of(reader.at(i, step));
        TW_UNROLL
        for (int t = 0; t < Split::kTerms; ++t)
          operands.at[t][i / Unit::kChunks][i % Unit::kChunks] = terms.at[t];
      }
      TW_UNROLL
      for (int i = 0; i < Split::kTerms * kBlocks; ++i)
        Unit::arrange_own(operands.at[i / kBlocks][i % kBlocks]);
      for_each_parked(operands, step, parking, [](Chunk& chunk, unsigned char* slot) TW_LAMBDA {
        Unit::store(slot, chunk);
      });
    }
  }

  [[nodiscard]] TW_INLINE Step at(int step, Chunk* parking) const {
    Step operands = steps_[step];
    for_each_parked(operands, step, parking, [](Chunk& chunk, const unsigned char* slot) TW_LAMBDA {
      chunk = Unit::load(slot);
    });
    return operands;
  }

 private:
  template <class Visit>
  TW_INLINE static void for_each_parked(Step& operands, int step, Chunk* parking, Visit visit) {
    TW_UNROLL
    for (int i = 0; i < kParkedTerms * kOfTerm; ++i) {
      const int slot = (step * kParkedTerms * kOfTerm + i) * kThreads;
      visit(operands.at[kHeldTerms + i / kOfTerm][i % kOfTerm / Unit::kChunks][i % Unit::kChunks],
            reinterpret_cast<unsigned char*>(parking + slot));
    }
  }

  Step steps_[kSteps];  // The parked terms are dead after read(), so they take no registers.
};

}  // namespace tw::kokkos
