// What every sm_90 backward kernel is built from: a ring of jobs, loads that zero the rows that
// cannot matter, and the two shapes of product.
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tile_moves.cuh"
#include "cuda/sm90/warpgroup.cuh"

namespace tw::sm90 {

inline constexpr int kBackwardConsumers = 2;
inline constexpr int kConsumerWarps = kBackwardConsumers * kGroupWarps;
inline constexpr int kBackwardThreads = (1 + kBackwardConsumers) * kGroupThreads;

// One warp claims jobs, and the others follow it.
template <class Job>
class JobRing {
 public:
  TW_DEVICE void init(int following_warps) { pipeline_.init(following_warps); }

  // claim(job) is called by one lane, and says whether there was another.
  template <class Claim, class Body>
  TW_DEVICE void lead(Claim claim, Body body) {
    for (Cursor<kStages> slot;; slot.advance()) {
      ptx::MBarrier& posted = pipeline_.acquire(slot);
      Job& job = jobs_[slot.stage];
      if (cuda::lane_index() == 0) {
        if (!claim(job)) job.batch = kNone;
        posted.arrive();
      }
      __syncwarp();
      if (job.batch == kNone) return;
      body(job);
    }
  }

  template <class Body>
  TW_DEVICE void follow(Body body) {
    for (Cursor<kStages> slot;; slot.advance()) {
      pipeline_.wait(slot);
      const Job& job = jobs_[slot.stage];
      if (cuda::uniform(job.batch) == kNone) return;
      body(job);
      __syncwarp();
      pipeline_.release(slot);
    }
  }

 private:
  static constexpr int kStages = 4;
  static constexpr int kNone = -1;

  Job jobs_[kStages];
  Pipeline<kStages> pipeline_;
};

// Which of a tile's rows can matter. TMA gives zeros only from `present` on.
struct LiveRows {
  Interval live;
  int present;
};

// A warp's loads of tiles that must be zero outside their live rows.
class CleanLoader {
 public:
  // The barrier is this warp's alone.
  TW_DEVICE explicit CleanLoader(ptx::MBarrier& landed) : landed_(landed) {}

  // start(barrier) is called by one lane.
  template <class Start, class... Tiles>
  TW_DEVICE void load(Start start, LiveRows rows, ptx::MBarrier& filled, Tiles&... tiles) {
    constexpr int kRows = (Tiles::kRows + ...) / sizeof...(Tiles);
    const bool ragged = !rows.live.contains({0, smaller(rows.present, kRows)});
    if (ptx::elect_one()) start(ragged ? landed_ : filled);
    __syncwarp();
    if (!ragged) return;
    landed_.wait(parity_);
    parity_ ^= 1;
    (zero_rows(tiles, {0, smaller(rows.live.begin, kRows)}), ...);
    (zero_rows(tiles, {larger(rows.live.end, 0), kRows}), ...);
    filled.warp_arrive();
  }

  template <class Tile>
  TW_DEVICE void load_tile(Tile& tile, const CUtensorMap& map, ptx::BoxCorner at, LiveRows rows,
                           ptx::MBarrier& filled, ptx::L2Policy policy) {
    const auto start = [&](ptx::MBarrier& landed) TW_LAMBDA {
      landed.arrive_expecting(Tile::kBytes);
      start_load(tile, map, at, landed, policy);
    };
    load(start, rows, filled, tile);
  }

 private:
  ptx::MBarrier& landed_;
  std::uint32_t parity_ = 0;
};

TW_DEVICE Interval uniform(Interval interval) {
  return {cuda::uniform(interval.begin), cuda::uniform(interval.end)};
}

// The part of a tile that starts at this row, and at this column of a whole panel.
template <class Tile>
TW_DEVICE ptx::Descriptor operand(const Tile& tile, int row = 0, int column = 0) {
  return {ptx::shared_address(&tile) + row * cuda::kPanelRowBytes +
              column / cuda::kPanelColumns * Tile::kPanelBytes,
          Tile::kPanelBytes};
}

// dots = the products of rows of a tile that stays put with rows of one that streams past.
template <class Element, class Dots, class Held, class Passing>
TW_DEVICE void issue_dots(Dots& dots, const Held& held, int held_row, const Passing& passing,
                          int passing_row = 0) {
  const ptx::Descriptor a = operand(held, held_row).afresh();
  const ptx::Descriptor b = operand(passing, passing_row);
  ptx::wgmma_fence();
  TW_UNROLL
  for (int step = 0; step < Held::kPanels * cuda::kPanelColumns / 16; ++step) {
    ptx::wgmma<Element, false>(dots.blocks[0], a.at(Held::offset(0, 2 * step)),
                               b.at(Passing::offset(0, 2 * step)), step > 0);
  }
  ptx::wgmma_commit();
}

// sums += weights x the tile's rows. The caller fences and commits.
template <class Element, class Sums, int kSteps, class Tile>
TW_DEVICE void add_weighted_rows(Sums& sums, const ptx::Matrices (&weights)[kSteps],
                                 const Tile& tile) {
  const ptx::Descriptor b = operand(tile);
  TW_UNROLL
  for (int step = 0; step < kSteps; ++step)
    ptx::wgmma<Element, true>(sums.blocks[0], weights[step], b.at(Tile::offset(16 * step, 0)),
                              true);
}

// The same as a batch of its own, to its end.
template <class Element, class Sums, int kSteps, class Tile>
TW_DEVICE void finish_weighted_rows(Sums& sums, ptx::Matrices (&weights)[kSteps],
                                    const Tile& tile) {
  ptx::pin(weights);
  ptx::pin(sums.blocks[0]);
  ptx::wgmma_fence();
  add_weighted_rows<Element>(sums, weights, tile);
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  ptx::pin(sums.blocks[0]);
}

template <class Element, class Held, int kSteps>
TW_DEVICE void round_into(ptx::Matrices (&rounded)[kSteps], const Held& held) {
  TW_UNROLL
  for (int i = 0; i < kSteps; ++i) rounded[i] = held.template packed<Element>(0, i);
}

}  // namespace tw::sm90
