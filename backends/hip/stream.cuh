// The backward kernel's tiles of both streamed tensors, on their way to LDS. Where half the
// workgroup is enough to carry a tile, each thread helps with only one of the two.
#pragma once

#include "hip/owners.cuh"
#include "hip/tile_loader.cuh"

namespace tw::hip {

template <class Config>
class Stream {
 public:
  TW_DEVICE Stream(const Problem& problem, const OwnedBlock& block, int head)
      : first_(loader(problem, block, head, team())), second_(loader(problem, block, head, 1)) {}

  // Without a block mask, each tile follows the last.
  TW_DEVICE void fetch(StreamedTile tile) {
    const auto fetch_by = [&](Loader& loader) TW_LAMBDA {
      Config::kSparse ? loader.fetch(tile.live, tile.first) : loader.fetch();
    };
    fetch_by(first_);
    if constexpr (kCarriesBoth) fetch_by(second_);
  }

  TW_DEVICE void store(typename Config::Shared& shared) const {
    store(first_, team(), shared);
    if constexpr (kCarriesBoth) store(second_, 1, shared);
  }

 private:
  using Loader = TileLoader<typename Config::Element, kStreamedTile, Config::kHeadSize>;
  static constexpr bool kCarriesBoth = Loader::kCarriers == kThreads;

  // The tensor that this thread carries. Past the second, it carries zeros and drops them.
  TW_DEVICE static int team() {
    return kCarriesBoth ? 0 : Matrix::index() * Matrix::kLanes / Loader::kCarriers;
  }

  TW_DEVICE static Loader loader(const Problem& problem, const OwnedBlock& block, int head,
                                 int tensor) {
    const auto of = [&](int which, int columns) TW_LAMBDA {
      return Loader(
          Config::Owner::streamed(problem, which), block.batch, head,
          (Config::kSparse ? Interval{0, kStreamedTile} : block.visited) + block.streamed_start,
          columns);
    };
    return tensor == 0 ? of(0, problem.head_size) : of(1, tensor == 1 ? problem.value_size : 0);
  }

  TW_DEVICE static void store(const Loader& from, int tensor, typename Config::Shared& shared) {
    if (tensor < Config::kOperands) from.store(shared.tiles[tensor]);
    const int gradient = tensor - Config::kFirstGradient;
    if (gradient >= 0 && gradient < Config::kGradients)
      from.store_transposed(shared.transposed[gradient]);
  }

  Loader first_;
  Loader second_;
};

}  // namespace tw::hip
