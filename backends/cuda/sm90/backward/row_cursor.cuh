// A consumer's place in a job's query tiles, and the masking of the tile that it is at.
#pragma once

#include "cuda/key_mask/apply.cuh"
#include "cuda/sm90/backward/state.cuh"

namespace tw::sm90 {

// Without a block mask, a consumer follows the job's walk itself, in uniform registers.
template <class Config>
class IntervalRows {
 public:
  using Job = typename Config::Job;

  // A general kernel has no uniform registers to spare, and reads the walk from the job each time.
  static constexpr bool kHoldsWalk =
      !Config::kModifiers.is_general() || Config::kSchedule == BackwardSchedule::kStaggered;

  TW_DEVICE IntervalRows(const BackwardShared<Config>&, const Job& job, int cell)
      : job_(job),
        unmasked_(
            cuda::uniform(job.unmasked_rows(cell * kGroupRows, kGroupRows).within(job.walk.rows))),
        walk_{cuda::uniform(job.walk.heads), job.walk.rows},
        tile_(job.walk.first()) {
    if constexpr (kHoldsWalk) tile_ = {walk_.heads.begin, cuda::uniform(tile_.first_row)};
  }

  TW_DEVICE void rows_have_landed(int /*stage*/) {}
  TW_DEVICE void advance(bool may_wrap = false) {
    tile_ = kHoldsWalk ? walk_.after(tile_) : job_.walk.after(tile_);
    if constexpr (kHoldsWalk && Config::kRotates) {
      // Only a tile below the unmasked rows can have left the walk, so no register is spent on it.
      if (TW_RARELY(may_wrap && tile_.first_row < unmasked_.begin))
        tile_.first_row = cuda::uniform(job_.walk.wrapped(tile_).first_row);
    }
  }
  [[nodiscard]] TW_DEVICE HeadTile tile() const { return tile_; }
  [[nodiscard]] TW_DEVICE static unsigned skipped_modifiers(const Problem&) { return 0; }

  template <class Scores, class Coord>
  TW_DEVICE void mask(Scores& scores, const Problem& problem, Coord coord) const {
    if (TW_RARELY(!unmasked_.contains(Interval{0, Config::kQueryTile} + tile_.first_row))) {
      mask_by_column(scores, job_.sequence, coord());
      if (!job_.holes.empty()) cuda::apply_key_mask(scores, problem, coord());
    }
  }

 private:
  const Job& job_;
  const Interval unmasked_;
  const GroupWalk<Config::kQueryTile> walk_;
  HeadTile tile_;
};

// Under a block mask the producer posts each tile with its stage. For a full one, a consumer reads
// one word of that, and does so before its GEMMs start.
template <class Config>
class CellRows {
 public:
  using Job = typename Config::Job;

  TW_DEVICE CellRows(const BackwardShared<Config>& shared, const Job& job, int cell)
      : shared_(shared), job_(job), cell_(cell) {}

  TW_DEVICE void rows_have_landed(int stage) {
    stage_ = stage;
    masked_ = shared_.cells[stage].masked;
  }
  TW_DEVICE void advance(bool /*may_wrap*/ = false) {}
  [[nodiscard]] TW_DEVICE HeadTile tile() const { return shared_.tiles[stage_]; }

  // Where a boolean mask has a summary, that shows which tiles it leaves whole.
  [[nodiscard]] TW_DEVICE unsigned skipped_modifiers(const Problem& problem) const {
    return problem.cells.is_summary() && !is_masked() ? kMaskModifier : 0;
  }

  template <class Scores, class Coord>
  TW_DEVICE void mask(Scores& scores, const Problem& problem, Coord coord) const {
    if (!TW_RARELY(is_masked())) return;
    const TileCoord at = coord();
    const Interval rows = Interval{0, Config::kQueryTile} + tile().first_row;
    if (Scores::any(!job_.unmasked_rows(cell_ * kGroupRows, kGroupRows).contains(rows))) {
      mask_by_column(scores, job_.sequence, at);
      if (!job_.holes.empty()) cuda::apply_key_mask(scores, problem, at);
    }
    if (!(Config::kModifiers.is_general() && problem.cells.is_summary()))
      mask_by_cell(scores, problem.cells, shared_.cells[stage_].entries[cell_], at);
  }

 private:
  static_assert(Config::kQueryTile == kCellSide);

  [[nodiscard]] TW_DEVICE bool is_masked() const {
    return __any_sync(cuda::kWholeWarp, masked_ & 1U << cell_) != 0;
  }

  const BackwardShared<Config>& shared_;
  const Job& job_;
  const int cell_;
  int stage_ = 0;
  unsigned masked_ = 0;
};

// The constructors' `cell` says which 64 of the job's keys the consumer has.
template <class Config>
using RowCursor = std::conditional_t<Config::kSparse, CellRows<Config>, IntervalRows<Config>>;

}  // namespace tw::sm90
