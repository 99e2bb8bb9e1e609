// The backward kernel's tiles of both streamed tensors, on their way to LDS. Where half the
// workgroup is enough to carry a tile, each thread helps with only one of the two.
#pragma once

#include "hip/owners.cuh"
#include "hip/stage.cuh"

namespace tw::hip {

template <class Config>
class Stream {
 public:
  TW_DEVICE Stream(const Problem& problem, const OwnedShare& share, int head)
      : first_(stage(problem, share, head, team())), second_(stage(problem, share, head, 1)) {}

  TW_DEVICE void fetch() {
    first_.fetch();
    if constexpr (kCarriesBoth) second_.fetch();
  }

  TW_DEVICE void store(typename Config::Shared& shared) const {
    store(first_, team(), shared);
    if constexpr (kCarriesBoth) store(second_, 1, shared);
  }

 private:
  using TileStage = Stage<typename Config::Element, kStreamedTile, Config::kHeadSize>;
  static constexpr bool kCarriesBoth = TileStage::kCarriers == kThreads;

  // The tensor that this thread carries. Past the second, it carries zeros and drops them.
  TW_DEVICE static int team() {
    return kCarriesBoth ? 0 : Matrix::index() * Matrix::kLanes / TileStage::kCarriers;
  }

  TW_DEVICE static TileStage stage(const Problem& problem, const OwnedShare& share, int head,
                                   int tensor) {
    const auto of = [&](int which, int columns) TW_LAMBDA {
      return TileStage(Config::Owner::streamed(problem, which), share.batch, head,
                       share.visited + share.streamed_start, columns);
    };
    return tensor == 0 ? of(0, problem.head_size) : of(1, tensor == 1 ? problem.value_size : 0);
  }

  TW_DEVICE static void store(const TileStage& stage, int tensor, typename Config::Shared& shared) {
    if (tensor < Config::kOperands) stage.store(shared.tiles[tensor]);
    const int sum = tensor - Config::kFirstSum;
    if (sum >= 0 && sum < Config::kSums) stage.store_transposed(shared.transposed[sum]);
  }

  TileStage first_;
  TileStage second_;
};

}  // namespace tw::hip
