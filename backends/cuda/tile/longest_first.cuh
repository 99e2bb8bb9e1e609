// How one block sorts the sequences of an uneven batch for a tile scheduler. It fills a list that
// gives, for each tile of a head, the sequence that the tile belongs to. Sequences with the longest
// jobs come first. If there are fewer tiles than places, the list ends in runs of no tiles.
#pragma once

#include "core/tiling.hpp"
#include "cuda/ptx/shared.cuh"

namespace tw::cuda {

struct ListedSequence {
  int tiles;
  int job_length;  // The keys, or the rows, that one of its tiles may visit.
};

// A counting sort.
class LongestFirst {
 public:
  // describe(batch) gives a ListedSequence. Only bad offsets give more tiles than `capacity`.
  template <class Describe>
  TW_DEVICE void fill(SequenceRun* list, unsigned capacity, int sequences, Describe describe) {
    const unsigned thread = threadIdx.x;
    if (thread < kClasses) tiles_[thread] = 0;
    __syncthreads();  // The counts are zeros.

    for_each(sequences, describe,
             [&](int, int tiles, int kind) TW_LAMBDA { atomicAdd(&tiles_[kind], tiles); });
    __syncthreads();  // The counts are complete.

    if (thread < kClasses) {
      unsigned longer = 0;
      TW_UNROLL
      for (unsigned kind = 0; kind < kClasses; ++kind) longer += kind > thread ? tiles_[kind] : 0;
      next_[thread] = longer;
      if (thread == 0) end_ = longer + tiles_[0];
    }
    __syncthreads();  // Each class has its place.

    for_each(sequences, describe, [&](int batch, int tiles, int kind) TW_LAMBDA {
      const unsigned first = atomicAdd(&next_[kind], tiles);
      const unsigned end = first < capacity ? smaller(first + tiles, capacity) : 0;
      for (unsigned tile = first; tile < end; ++tile)
        list[tile] = {batch, 1, static_cast<int>(first), tiles};
    });
    for (unsigned tile = smaller(end_, capacity) + thread; tile < capacity; tile += blockDim.x)
      list[tile] = {};
  }

 private:
  static constexpr int kClasses = 64;

  // Calls visit(batch, tiles, class) for this thread's part of the sequences. A class is half an
  // octave of job lengths: a float's exponent, and its first bit after that.
  template <class Describe, class Visit>
  TW_DEVICE static void for_each(int sequences, Describe describe, Visit visit) {
    const auto threads = static_cast<int>(blockDim.x);
    for (auto batch = static_cast<int>(threadIdx.x); batch < sequences; batch += threads) {
      const ListedSequence sequence = describe(batch);
      const auto length = static_cast<float>(sequence.job_length + 1);
      visit(batch, sequence.tiles, (bit_cast<int>(length) - bit_cast<int>(1.0F)) >> 22);
    }
  }

  unsigned tiles_[kClasses];  // How many tiles each class has.
  unsigned next_[kClasses];   // Where in the list its next sequence goes.
  unsigned end_;
};

}  // namespace tw::cuda
