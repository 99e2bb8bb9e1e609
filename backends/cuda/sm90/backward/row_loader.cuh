// A producer warp's walk over a job's query tiles, loading each into the next stage.
#pragma once

#include "cuda/sm90/backward/clean_loader.cuh"
#include "cuda/sm90/backward/state.cuh"
#include "cuda/tile/cell_walk.cuh"
#include "cuda/tile/prefetch.cuh"

namespace tw::sm90 {

// Without a block mask. The walk is taken by value, to have it in registers.
template <class Walk, class Body>
TW_DEVICE void for_each_query_tile(Walk walk, Body body) {
  HeadTile tile = walk.first();
  for (int left = walk.count(); left > 0; --left, tile = walk.after(tile)) body(tile);
}

template <class Config>
class RowLoader {
 public:
  using Job = typename Config::Job;

  // `ragged_landed` is this warp's own: see CleanLoader.
  TW_DEVICE RowLoader(const BackwardArguments& arguments, BackwardShared<Config>& shared,
                      ptx::MBarrier& ragged_landed)
      : arguments_(arguments),
        problem_(arguments.pass.problem),
        shared_(shared),
        loader_(ragged_landed) {}

  // Fills row_pipeline: with Q and the RowTerms, and with dO unless that has its own pipeline.
  TW_DEVICE void load_rows(const Job& job) {
    const auto rows = SequenceSource::of_queries(problem_, job);
    for_each_stage(job,
                   [&](HeadTile tile, Cells cells) TW_LAMBDA { load_stage(rows, tile, cells); });
  }

  // Fills d_out_pipeline.
  TW_DEVICE void load_d_out(const Job& job) {
    const auto rows = SequenceSource::of_queries(problem_, job);
    for_each_stage(job, [&](HeadTile tile, Cells) TW_LAMBDA {
      loader_.load_tile(shared_.rows[slot_.stage].d_out, arguments_.d_out,
                        rows.tile(tile.head, tile.first_row), shared_.d_out_pipeline.acquire(slot_),
                        ptx::L2Policy::kNormal);
    });
  }

 private:
  using Cells = RowCells<Config::kKeyTile / kCellSide>;
  static constexpr int kTermBytes = Config::Terms::kBytes;

  template <class Load>
  TW_DEVICE void for_each_stage(const Job& job, Load load) {
    const auto visit = [&](HeadTile tile, Cells cells = {}) TW_LAMBDA {
      load(tile, cells);
      slot_.advance();
    };
    if constexpr (Config::kSparse) {
      for_each_seen_tile(job, visit);
    } else {
      for_each_query_tile(job.walk, visit);
    }
  }

  TW_DEVICE void load_stage(SequenceSource rows, HeadTile tile, Cells cells) {
    constexpr bool kWithDOut = Config::kReducesDq;
    const TileSource from = rows.tile(tile.head, tile.first_row);
    const cuda::TermsAt terms =
        arguments_.pass.workspace.terms({rows.batch, tile.head, rows.origin, tile.first_row});
    auto& [q, d_out] = shared_.rows[slot_.stage];
    const auto start = [&](ptx::MBarrier& landed) TW_LAMBDA {
      shared_.tiles[slot_.stage] = tile;
      if constexpr (Config::kSparse) shared_.cells[slot_.stage] = cells;
      landed.arrive_expecting(Config::QueryTile::kBytes +
                              (kWithDOut ? Config::DOutTile::kBytes : 0) + kTermBytes);
      start_load(q, arguments_.q, from.corner, landed, ptx::L2Policy::kNormal);
      if (kWithDOut)
        start_load(d_out, arguments_.d_out, from.corner, landed, ptx::L2Policy::kNormal);
      // The preprocess may still be writing the terms, unless a dQ kernel has waited for it.
      if (Config::kReducesDq) ptx::wait_for_previous_grid();
      ptx::bulk_load(ptx::shared_address(&shared_.terms[slot_.stage]), terms.shifts, kTermBytes,
                     landed);
    };
    if (Config::kSparse && TW_RARELY(cells.masked != 0)) {
      TW_UNROLL
      for (const int cell : cells.entries)
        cuda::prefetch_pattern(problem_.cells, cell, kCellColumns);
    }
    ptx::MBarrier& full = shared_.row_pipeline.acquire(slot_);
    if constexpr (kWithDOut) {
      loader_.load(start, from.rows, full, q, d_out);
    } else {
      loader_.load(start, from.rows, full, q);
    }
  }

  // Under a block mask: calls body(tile, cells) for the tiles of job.walk, in its order.
  template <class Body>
  TW_DEVICE void for_each_seen_tile(const Job& job, Body body) const {
    using Walk = cuda::CellWalk<Order::kDescending>;
    const Interval heads = job.walk.heads;
    const bool heads_differ = job.walk.heads_differ();
    Walk walk(job.walk.rows);
    Cells own{};  // Of this lane's rows in the walk's word.
    const auto next = [&]() TW_LAMBDA {
      return walk.next([&]() TW_LAMBDA -> auto& { return job.walk; },
                       [&](int row) TW_LAMBDA { own = cells_at(job, {heads.begin, row}); });
    };
    for (int row = 0; (row = next()) != Walk::kEnd;) {
      Cells cells{.masked = Walk::of_cell(row, own.masked)};
      TW_UNROLL
      for (int i = 0; i < Cells::kCount; ++i) cells.entries[i] = Walk::of_cell(row, own.entries[i]);
      TW_NO_UNROLL
      for (HeadTile tile{heads.begin, row}; tile.head < heads.end; ++tile.head) {
        if (TW_RARELY(heads_differ)) {
          if (!job.walk.visits(tile)) continue;
          cells = cells_at(job, tile);
        }
        body(tile, cells);
      }
    }
  }

  [[nodiscard]] TW_DEVICE Cells cells_at(const Job& job, HeadTile tile) const {
    const CellMap& map = problem_.cells;
    Cells cells{};
    TW_UNROLL
    for (int i = 0; i < Cells::kCount; ++i) {
      cells.entries[i] = map.cell_at(map.mask_of(job.batch, tile.head), tile.first_row,
                                     job.first_key + i * kCellSide);
      const bool is_cut = !job.unmasked_rows(i * kCellSide, kCellSide)
                               .contains(Interval{0, kCellSide} + tile.first_row);
      cells.masked |= is_cut || cells.entries[i] != kFullCell ? 1U << i : 0;
    }
    return cells;
  }

  const BackwardArguments& arguments_;
  const Problem& problem_;
  BackwardShared<Config>& shared_;
  CleanLoader loader_;
  PipelineState<Config::kStages> slot_;
};

}  // namespace tw::sm90
