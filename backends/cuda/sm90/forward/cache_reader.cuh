// Loads the tiles of K or of V that one job visits, by a whole warp.
//
// A tile of a paged cache comes as several TMA boxes, none of which crosses the end of a page. Each
// lane looks up the page of one of the next 32 boxes, so most tiles need no look-up. The rest make
// theirs before they wait for an empty stage, since any work after that wait can stall a consumer.
#pragma once

#include "core/cache.hpp"
#include "cuda/sm90/forward/state.cuh"
#include "cuda/tma/tile_copies.cuh"

namespace tw::sm90 {

template <class Config>
class CacheReader {
 public:
  using Job = typename Config::Job;

  TW_DEVICE CacheReader(const ForwardArguments& arguments, const CUtensorMap& map, const Job& job)
      : problem_(arguments.problem),
        box_keys_(arguments.box_keys),
        boxes_per_tile_(arguments.boxes_per_tile),
        map_(map),
        job_(job) {}

  // Starts loading the walk's next tile, which begins at `key`, once the stage is empty.
  template <class Tile, int kStages>
  TW_DEVICE void load(int key, Tile& tile, OperandPipeline<kStages>& pipeline,
                      PipelineState<kStages> slot, ptx::MBarrier& landed) {
    const int head = cuda::uniform(job_.kv_head);
    if (problem_.is_paged()) {
      load_boxes(key, tile, head, [&]() TW_LAMBDA { pipeline.acquire(slot); }, landed);
    } else {
      const ptx::BoxCorner corner{0, job_.sequence.key_rows.begin + key, head, job_.batch};
      pipeline.acquire(slot);
      load_tile(tile, map_, corner, landed, ptx::L2Policy::kNormal);
    }
  }

 private:
  static constexpr bool kAscends = Config::kOrder == Order::kAscending;

  template <class Tile, class Acquire>
  TW_DEVICE void load_boxes(int key, Tile& tile, int head, Acquire acquire, ptx::MBarrier& landed) {
    const int step = kAscends ? box_keys_ : -box_keys_;
    int row = kAscends ? 0 : Config::kKeyTile - box_keys_;
    TW_NO_UNROLL
    for (int left = boxes_per_tile_; left > 0;) {
      if (next_lane_ == cuda::kWarpSize) {
        held_ = find_box(key + row + cuda::lane_index() * step);
        next_lane_ = 0;
      }
      if (left == boxes_per_tile_) {
        acquire();
        if (ptx::elect_one()) landed.arrive_expecting(Tile::kBytes);
      }
      const int end = smaller(next_lane_ + left, cuda::kWarpSize);
      left -= end - next_lane_;
      TW_KEEP_LOOP
      for (; next_lane_ < end; ++next_lane_, row += step) {
        const ptx::BoxCorner corner{0, __shfl_sync(cuda::kWholeWarp, held_.row, next_lane_), head,
                                    __shfl_sync(cuda::kWholeWarp, held_.batch, next_lane_)};
        if (ptx::elect_one()) start_load(tile, map_, corner, landed, ptx::L2Policy::kNormal, row);
      }
    }
  }

  // A box with no key in use may have no page. It is read from outside the cache, as zeros.
  // Lanes also look up boxes beyond the job's last, and one of those may straddle key 0.
  [[nodiscard]] TW_DEVICE Slot find_box(int key) const {
    if (key < 0 || job_.sequence.keys.within({key, key + box_keys_}).empty()) return {-1, 0};
    return slot_of(problem_, job_.batch, 0, key);
  }

  const Problem& problem_;
  const int box_keys_;
  const int boxes_per_tile_;
  const CUtensorMap& map_;
  const Job& job_;
  Slot held_{};
  int next_lane_ = cuda::kWarpSize;  // The lane that has looked up the next box.
};

}  // namespace tw::sm90
