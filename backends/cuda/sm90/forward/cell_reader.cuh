// Under a block mask, a key tile is the next one or two cells that any of a job's rows sees,
// wherever they lie. This finds them and loads their K or V, by a whole warp.
#pragma once

#include "core/cache.hpp"
#include "cuda/sm90/forward/key_cursor.cuh"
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
  static constexpr int kCells = Config::kCells;

  TW_DEVICE CellReader(const ForwardArguments& arguments, const Job& job)
      : arguments_(arguments),
        problem_(arguments.problem),
        job_(job),
        ahead_(job.sequence.keys_seen_by_any(Interval{0, Config::kQueryTile} + job.tile_row)) {}

  // Moves to the job's next tile. If the cells run out, the rest of it lies past the last key.
  TW_DEVICE void advance() {
    const SeenCells seen = cells_seen_by<Config>(problem_, {job_.batch, job_.head, job_.tile_row});
    TW_UNROLL
    for (int& key : keys_) {
      ahead_ = kAscends ? seen.trim_begin(ahead_) : seen.trim_end(ahead_);
      key = (kAscends ? ahead_.begin : ahead_.end - 1) & -kCellSide;
      if (ahead_.empty()) key = (problem_.keys + kCellSide - 1) & -kCellSide;
      ahead_ = ahead_.within(kAscends ? Interval{key + kCellSide, kMaxLength} : Interval{0, key});
    }
  }

  // A lane looks up each cell for each consumer, and brings its pattern into L1.
  TW_DEVICE void describe(typename Config::CellTile& tile) const {
    const CellMap& map = problem_.cells;
    const int group = cuda::lane_index() / kCells;
    const int nth = cuda::lane_index() % kCells;
    const int key = nth == 0 ? keys_[0] : keys_[kCells - 1];
    unsigned needs = 0;
    if (group < Config::kConsumers) {
      const int row = job_.tile_row + group * kGroupRows;
      const int cell = map.cell_at(map.mask_of(job_.batch, job_.head), row, key);
      if (!unmasked_keys(job_, row).contains({key, key + kCellSide})) needs = kCutByInterval;
      if (cell != kFullCell) needs |= kCutByPattern;
      if (map.has_pattern(cell)) cuda::prefetch_pattern(map, cell, kCellRows);
      tile.cells[group][nth] = cell;
      if (group == 0) tile.keys[nth] = key;
    }
    if constexpr (kCells == 2) needs |= __shfl_xor_sync(cuda::kWholeWarp, needs, 1) << kMaskingBits;
    if (group < Config::kConsumers && nth == 0) tile.masked[group] = needs;
    __syncwarp();
  }

  // The stage must be empty. What has no key in use is read from outside the tensor, as zeros.
  template <class Tile>
  TW_DEVICE void load(Tile& tile, const CUtensorMap& map, ptx::MBarrier& landed) const {
    if (problem_.is_paged()) return load_pages(tile, map, landed);
    if (ptx::elect_one()) {
      landed.arrive_expecting(Tile::kBytes);
      TW_UNROLL
      for (int i = 0; i < kCells; ++i) {
        const int row = keys_[i] < job_.sequence.keys.end ? job_.sequence.key_rows.begin + keys_[i]
                                                          : -kCellSide;
        start_load(tile, map, {0, row, job_.kv_head, job_.batch}, landed, ptx::L2Policy::kNormal,
                   i * kCellSide);
      }
    }
    __syncwarp();
  }

  // Whether the tile holds rows from outside the sequence.
  [[nodiscard]] TW_DEVICE bool is_ragged() const {
    const Interval used = job_.sequence.keys;
    bool ragged = false;
    TW_UNROLL
    for (const int key : keys_) ragged |= key < used.end && !used.contains({key, key + kCellSide});
    return ragged;
  }

  template <class Tile>
  TW_DEVICE void zero_foreign_rows(Tile& tile) const {
    TW_UNROLL
    for (int i = 0; i < kCells; ++i) {
      if (keys_[i] >= job_.sequence.keys.end) continue;
      const Interval live = job_.sequence.keys - keys_[i];
      zero_rows(tile, Interval{0, smaller(live.begin, kCellSide)} + i * kCellSide);
      zero_rows(tile, Interval{live.end, kCellSide} + i * kCellSide);
    }
  }

 private:
  static constexpr bool kAscends = Config::kOrder == Order::kAscending;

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
      const bool is_used = !job_.sequence.keys.within({key, key + box_keys}).empty();
      const Slot slot = is_used ? slot_of(problem_, job_.batch, 0, key) : Slot{-1, 0};
      start_load(tile, map, {0, slot.row, job_.kv_head, slot.batch}, landed, ptx::L2Policy::kNormal,
                 row);
    }
    __syncwarp();
  }

  const ForwardArguments& arguments_;
  const Problem& problem_;
  const Job& job_;
  Interval ahead_;  // The keys that have not been visited.
  int keys_[kCells];
};

}  // namespace tw::sm90
