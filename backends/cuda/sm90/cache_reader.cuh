// Loads the tiles of K or of V that one job visits, by a whole warp.
//
// A tile in pages comes as several boxes, none of which crosses the end of a page. Each lane looks
// up one of the next 32, so most tiles need no look-up, and the rest have it before they wait for
// their buffer. Whatever is done after that wait, the tensor cores may be waiting for.
#pragma once

#include "core/cache.hpp"
#include "cuda/sm90/forward_state.cuh"
#include "cuda/sm90/tile_moves.cuh"

namespace tw::sm90 {

template <class Config>
class CacheReader {
 public:
  TW_DEVICE CacheReader(const ForwardArguments& arguments, const CUtensorMap& map, const Job& job)
      : problem_(arguments.problem),
        box_keys_(arguments.box_keys),
        boxes_per_tile_(arguments.boxes_per_tile),
        map_(map),
        job_(job),
        key_(job.first_key) {}

  // The first of the next tile.
  [[nodiscard]] TW_DEVICE int key() const { return key_; }

  // Starts loading that tile, once the pipeline has the slot free.
  template <class Tile, int kStages>
  TW_DEVICE void load_next(Tile& tile, Pipeline<kStages>& pipeline, Cursor<kStages> slot,
                           ptx::MBarrier& landed) {
    const int head = cuda::uniform(job_.kv_head);
    if (problem_.is_paged()) {
      load_boxes(tile, head, [&]() TW_LAMBDA { pipeline.acquire(slot); }, landed);
    } else {
      const ptx::BoxCorner corner{0, job_.sequence.key_rows.begin + key_, head, job_.batch};
      pipeline.acquire(slot);
      load_tile(tile, map_, corner, landed, ptx::L2Policy::kNormal);
    }
    key_ += kDirection * Config::kKeyTile;
  }

 private:
  static constexpr int kDirection = Config::kAscends ? 1 : -1;

  template <class Tile, class Acquire>
  TW_DEVICE void load_boxes(Tile& tile, int head, Acquire acquire, ptx::MBarrier& landed) {
    const int step = kDirection * box_keys_;
    int row = Config::kAscends ? 0 : Config::kKeyTile - box_keys_;
    TW_NO_UNROLL
    for (int left = boxes_per_tile_; left > 0;) {
      if (next_lane_ == cuda::kWarpSize) {
        held_ = find_box(key_ + row + cuda::lane_index() * step);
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
  int key_;
  Slot held_{};
  int next_lane_ = cuda::kWarpSize;  // The one that holds the next box.
};

}  // namespace tw::sm90
