// Where neighbouring warps share rows and each has a part of the head, this sums their scores.
#pragma once

#include "kokkos/gpu/matrix_unit.hpp"

namespace tw::kokkos {

// It lies in the scratch, and serves kCount fragments. A barrier goes between post and sum.
template <MatrixUnit Unit, class Scores, int kCount, int kParts, int kThreads>
class PartialScores {
  static_assert(kParts == 2 || kParts == 4);
  struct Four {
    float at[4];
  };
  struct Fours {
    Four at[kCount * sizeof(Scores) / sizeof(Four)];
  };
  static constexpr int kChunks = sizeof(Fours) / sizeof(Chunk);

 public:
  TW_INLINE void post(const Scores* scores, int rank) {
    const Fours own = copy_of(scores);
    TW_UNROLL
    for (int i = 0; i < kChunks; ++i) Unit::store(slot(i, rank), bit_cast<Chunk>(own.at[i]));
  }

  // Every warp adds in the same tree, and addition commutes, so they all get the same bits.
  TW_INLINE void sum(Scores* scores, int rank) {
    Fours sums = copy_of(scores);
    TW_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      Four others[4];
      TW_UNROLL
      for (int p = 1; p < kParts; ++p)
        others[p] = bit_cast<Four>(Unit::load(slot(i, rank ^ p * Unit::kLanes)));
      TW_UNROLL
      for (int e = 0; e < 4; ++e) {
        sums.at[i].at[e] += others[1].at[e];
        if constexpr (kParts == 4) sums.at[i].at[e] += others[2].at[e] + others[3].at[e];
      }
    }
    __builtin_memcpy(static_cast<void*>(scores), &sums, sizeof sums);
  }

 private:
  TW_INLINE static Fours copy_of(const Scores* scores) {
    Fours copy;
    __builtin_memcpy(&copy, scores, sizeof copy);
    return copy;
  }

  TW_INLINE unsigned char* slot(int nth, int rank) {
    return reinterpret_cast<unsigned char*>(&posted_[nth * kThreads + rank]);
  }

  Chunk posted_[kChunks * kThreads];
};

template <MatrixUnit Unit, class Scores, int kCount, int kThreads>
class PartialScores<Unit, Scores, kCount, 1, kThreads> {
 public:
  TW_INLINE static void post(const Scores* /*scores*/, int /*rank*/) {}
  TW_INLINE static void sum(Scores* /*scores*/, int /*rank*/) {}
};

}  // namespace tw::kokkos
