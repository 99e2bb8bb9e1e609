// Under a block mask, a key tile is the next one or two cells that any of a job's rows sees,
// wherever they lie. This finds them and loads their K or V, by a whole warp.
#pragma once

#include "core/cache.hpp"
#include "cuda/sm90/forward/key_cursor.cuh"
#include "cuda/tile/cell_walk.cuh"
#include "cuda/tile/prefetch.cuh"
#include "cuda/tma/tile_copies.cuh"

namespace tw::sm90 {

template <class Config>
TW_DEVICE SeenCells cells_seen_by(const Problem& problem, QueryBlock tile) {
  return problem.cells.seen_by(kCellRows, problem.cells.mask_of(tile.batch, tile.head),
                               Interval{0, Config::kQueryTile} + tile.first_row);
}

template <class Config>
class CellReader {
 public:
  using Job = typename Config::Job;
  using CellTile = typename Config::CellTile;
  static constexpr int kCells = Config::kCells;

  TW_DEVICE CellReader(const ForwardArguments& arguments, const Job& job)
      : arguments_(arguments),
        problem_(arguments.problem),
        job_(job),
        used_(job.sequence.keys),
        walk_(job.sequence.keys_seen_by_any(Interval{0, Config::kQueryTile} + job.tile_row)) {}

  // Moves to the job's next tile. If the cells run out, the rest of it lies past the last key.
  TW_DEVICE void advance() {
    TW_UNROLL
    for (int& key : keys_) key = next_key([](int) TW_LAMBDA {});
  }

  // The same, and tells the consumers what they must mask.
  TW_DEVICE void advance(CellTile& posted) {
    unsigned masked = 0;
    TW_UNROLL
    for (int i = 0; i < kCells; ++i) {
      keys_[i] = next_key([&](int key) TW_LAMBDA { own_needs_ = needs_of(key); });
      const unsigned needs = Walk::of_cell(keys_[i], own_needs_);
      masked |= (keys_[i] < used_.end ? needs : for_all(kCutByInterval)) << (kMaskingBits * i);
    }
    if (ptx::elect_one()) {
      TW_UNROLL
      for (int i = 0; i < kCells; ++i) posted.keys[i] = keys_[i];
      posted.masked = masked;
    }
    if (TW_RARELY(masked & for_all(kCutByPattern | kCutByPattern << kMaskingBits)))
      post_entries(posted);
    __syncwarp();
  }

  // What has no key in use is read from outside the tensor, as zeros. acquire() waits until the
  // stage is empty and gives its barrier. Any work after that wait can stall a consumer.
  template <class Tile, class Acquire>
  TW_DEVICE void load(Tile& tile, const CUtensorMap& map, Acquire acquire) const {
    if (problem_.is_paged()) return load_pages(tile, map, acquire());
    const ptx::BoxCorner first{0, job_.sequence.key_rows.begin, cuda::uniform(job_.kv_head),
                               job_.batch};
    ptx::MBarrier& landed = acquire();
    if (ptx::elect_one()) {
      landed.arrive_expecting(Tile::kBytes);
      TW_UNROLL
      for (int i = 0; i < kCells; ++i) {
        ptx::BoxCorner corner = first;
        corner.row = keys_[i] < used_.end ? first.row + keys_[i] : -kCellSide;
        start_load(tile, map, corner, landed, ptx::L2Policy::kNormal, i * kCellSide);
      }
    }
    __syncwarp();
  }

  // Whether the tile holds rows from outside the sequence.
  [[nodiscard]] TW_DEVICE bool is_ragged() const {
    bool ragged = false;
    TW_UNROLL
    for (const int key : keys_)
      ragged |= key < used_.end && !used_.contains({key, key + kCellSide});
    return ragged;
  }

  template <class Tile>
  TW_DEVICE void zero_foreign_rows(Tile& tile) const {
    TW_UNROLL
    for (int i = 0; i < kCells; ++i) {
      if (keys_[i] >= used_.end) continue;
      const Interval live = used_ - keys_[i];
      zero_rows(tile, Interval{0, smaller(live.begin, kCellSide)} + i * kCellSide);
      zero_rows(tile, Interval{live.end, kCellSide} + i * kCellSide);
    }
  }

 private:
  using Walk = cuda::CellWalk<Config::kOrder>;

  // The same bits for every consumer.
  TW_DEVICE static constexpr unsigned for_all(unsigned needs) {
    unsigned all = 0;
    for (int group = 0; group < Config::kConsumers; ++group)
      all |= needs << CellTile::first_bit(group);
    return all;
  }

  template <class LookUp>
  TW_DEVICE int next_key(LookUp look_up) {
    const auto seen = [&]() TW_LAMBDA {
      return cells_seen_by<Config>(problem_, {job_.batch, job_.head, job_.tile_row});
    };
    const int key = walk_.next(seen, look_up);
    return key == Walk::kEnd ? (problem_.keys + kCellSide - 1) & -kCellSide : key;
  }

  [[nodiscard]] TW_DEVICE int entry_of(int group, int key) const {
    const CellMap& map = problem_.cells;
    return map.cell_at(map.mask_of(job_.batch, job_.head), job_.tile_row + group * kGroupRows, key);
  }

  // Why each consumer must mask a cell.
  [[nodiscard]] TW_DEVICE unsigned needs_of(int key) const {
    unsigned needs = 0;
    TW_UNROLL
    for (int group = 0; group < Config::kConsumers; ++group)
      needs |= entry_of(group, key) == kFullCell ? 0 : kCutByPattern << CellTile::first_bit(group);
    TW_NO_UNROLL
    for (int group = 0; group < Config::kConsumers; ++group) {
      if (!unmasked_keys(job_, job_.tile_row + group * kGroupRows).contains({key, key + kCellSide}))
        needs |= kCutByInterval << CellTile::first_bit(group);
    }
    return needs;
  }

  // A lane fetches each cell's entry for each consumer.
  TW_DEVICE void post_entries(CellTile& posted) const {
    constexpr int kEntries = Config::kConsumers * kCells;
    const int group = cuda::lane_index() % kEntries / kCells;
    const int nth = cuda::lane_index() % kCells;
    const int cell = entry_of(group, nth == 0 ? keys_[0] : keys_[kCells - 1]);
    if (cuda::lane_index() < kEntries) posted.cells[group][nth] = cell;
    TW_UNROLL
    for (int lane = 0; lane < kEntries; ++lane)
      cuda::prefetch_pattern(problem_.cells, __shfl_sync(cuda::kWholeWarp, cell, lane), kCellRows);
  }

  // Each lane looks up the page of one box, and loads it.
  template <class Tile>
  TW_DEVICE void load_pages(Tile& tile, const CUtensorMap& map, ptx::MBarrier& landed) const {
    const int box_keys = arguments_.box_keys;
    if (ptx::elect_one()) landed.arrive_expecting(Tile::kBytes);
    __syncwarp();
    TW_NO_UNROLL
    for (int row = cuda::lane_index() * box_keys; row < Config::kKeyTile;
         row += cuda::kWarpSize * box_keys) {
      const int key = (row < kCellSide ? keys_[0] : keys_[kCells - 1]) + row % kCellSide;
      const bool is_used = !used_.within({key, key + box_keys}).empty();
      const Slot slot = is_used ? slot_of(problem_, job_.batch, 0, key) : Slot{-1, 0};
      start_load(tile, map, {0, slot.row, job_.kv_head, slot.batch}, landed, ptx::L2Policy::kNormal,
                 row);
    }
    __syncwarp();
  }

  const ForwardArguments& arguments_;
  const Problem& problem_;
  const Job& job_;
  const Interval used_;
  Walk walk_;
  unsigned own_needs_ = 0;  // Of this lane's cell in the walk's word.
  int keys_[kCells];
};

}  // namespace tw::sm90
