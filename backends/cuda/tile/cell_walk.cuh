// A warp's walk over the cells of a block mask that are not empty.
//
// It holds one word of the plane, for 32 neighbouring cells. On entering a word, lane l looks up
// whatever the kernel needs to know of its cell l. So a step within a word reads no memory, and
// takes a few instructions: a producer warp that did more would keep the consumers waiting.
#pragma once

#include "core/key_tiles.hpp"
#include "cuda/tile/accumulator.cuh"

namespace tw::cuda {

template <Order kOrder>
class CellWalk {
 public:
  static constexpr int kEnd = -1;

  // Over the cells that hold these rows or keys.
  TW_DEVICE explicit CellWalk(Interval indices) : ahead_(cells_of(indices)) {}

  // The first row or key of the next cell, or kEnd. seen() gives something with SeenCells::word.
  // On entering a word, each lane calls look_up(index) with the first row or key of its own cell.
  template <class Seen, class LookUp>
  TW_DEVICE int next(Seen seen, LookUp look_up) {
    if (TW_RARELY(bits_ == 0)) {
      if (!find_word(seen())) return kEnd;
      look_up(index_of(lane_index()));
    }
    const int bit = kAscends ? lowest_bit(bits_) : highest_bit(bits_);
    bits_ ^= 1U << bit;
    return index_of(bit);
  }

  // What was looked up for the cell that next() gave, from each lane's own result.
  template <class T>
  TW_DEVICE static T of_cell(int index, T own) {
    return __shfl_sync(kWholeWarp, own, static_cast<unsigned>(index) / kCellSide % kWarpSize);
  }

 private:
  static constexpr bool kAscends = kOrder == Order::kAscending;

  [[nodiscard]] TW_DEVICE int index_of(int bit) const { return (32 * word_ + bit) * kCellSide; }

  // The lanes search 32 words at a time.
  template <class Seen>
  TW_DEVICE bool find_word(const Seen& seen) {
    constexpr int kStep = kAscends ? 1 : -1;
    TW_NO_UNROLL
    while (bits_ == 0 && !ahead_.empty()) {
      const int first = (kAscends ? ahead_.begin : ahead_.end - 1) / 32;
      const unsigned own = seen.word(first + kStep * lane_index(), ahead_);
      const int lane = lowest_bit(__ballot_sync(kWholeWarp, own != 0) | 1U << (kWarpSize - 1));
      word_ = first + kStep * lane;
      bits_ = __shfl_sync(kWholeWarp, own, lane);
      ahead_ =
          kAscends ? Interval{32 * word_ + 32, ahead_.end} : Interval{ahead_.begin, 32 * word_};
    }
    return bits_ != 0;
  }

  Interval ahead_;  // The cells that lie beyond the word.
  int word_ = 0;
  unsigned bits_ = 0;  // The word's cells that are still to come.
};

}  // namespace tw::cuda
