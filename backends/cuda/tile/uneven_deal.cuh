// Deals items to warps in turn, where each sequence has a different number of them. Every warp gets
// an equal share, and spends no time on the sequences in which it has none.
#pragma once

#include "cuda/ptx/shared.cuh"
#include "cuda/tile/accumulator.cuh"

namespace tw::cuda {

// One warp's part. It looks at 32 sequences at a time, one in each lane.
class UnevenDeal {
 public:
  struct Item {
    int batch;
    int nth;  // Among that sequence's.
  };

  TW_DEVICE explicit UnevenDeal(int warp) : index_(warp) {}

  // Finds this warp's next item, or returns false if it has had them all. count(batch) gives a
  // sequence's number of items. They may add up to 2^30.
  template <class Count>
  TW_DEVICE bool next(int sequences, int warps, Count count, Item& item) {
    unsigned later = 0;  // The lanes whose sequences end after the item.
    TW_NO_UNROLL
    while ((later = __ballot_sync(kWholeWarp, index_ < end_)) == 0) {
      if (first_batch_ + kWarpSize >= sequences) return false;
      index_ -= __shfl_sync(kWholeWarp, end_, kWarpSize - 1);
      first_batch_ += kWarpSize;
      const int own = ptx::fresh_thread_index() & (kWarpSize - 1);
      const int batch = first_batch_ + own;
      end_ = prefix_sum(batch < sequences ? count(batch) : 0, own);
    }
    const int lane = __ffs(static_cast<int>(later)) - 1;
    const int begin = __shfl_sync(kWholeWarp, end_, larger(lane - 1, 0));
    item = {first_batch_ + lane, lane == 0 ? index_ : index_ - begin};
    index_ += warps;
    return true;
  }

 private:
  int first_batch_ = -kWarpSize;
  int index_;    // Of the next item, from the first of first_batch_.
  int end_ = 0;  // Of this lane's sequence, likewise.
};

}  // namespace tw::cuda
