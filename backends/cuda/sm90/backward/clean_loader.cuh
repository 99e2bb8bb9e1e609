// TMA loads that zero the rows that cannot matter, so that a NaN in one never reaches a GEMM.
#pragma once

#include "core/problem.hpp"
#include "cuda/tma/tile_copies.cuh"

namespace tw::sm90 {

// The rows of a tile that can matter. TMA itself gives zeros from row `present` on.
struct LiveRows {
  Interval live;
  int present;
};

// Where a tile lies in its tensor.
struct TileSource {
  ptx::BoxCorner corner;
  LiveRows rows;
};

// Where a sequence lies in Q and dO, or in K and V. A loader makes this once for each job, and so
// has it in registers. The job itself is in shared memory, where a read takes hundreds of cycles
// while GEMMs run: a few of those for each tile would starve a short pipeline.
struct SequenceSource {
  int batch;
  int origin;
  Interval live;
  int tensor_rows;

  template <class Job>
  TW_DEVICE static SequenceSource of_queries(const Problem& problem, const Job& job) {
    const Sequence& sequence = job.sequence;
    return {job.batch, sequence.query_rows.begin, sequence.rows_seeing_any(sequence.keys),
            problem.packed_queries.rows};
  }

  template <class Job>
  TW_DEVICE static SequenceSource of_keys(const Problem& problem, const Job& job) {
    return {job.batch, job.sequence.key_rows.begin, job.sequence.keys, problem.packed_keys.rows};
  }

  [[nodiscard]] TW_DEVICE TileSource tile(int head, int first) const {
    return {{0, origin + first, head, batch}, {live - first, tensor_rows - (origin + first)}};
  }
};

// For one warp. A ragged tile lands on the warp's own barrier, and is marked full once it is
// zeroed.
class CleanLoader {
 public:
  // At a full barrier: one for the tile, and one from each lane for any zeros that it wrote.
  static constexpr int kArrivals = 1 + cuda::kWarpSize;

  TW_DEVICE explicit CleanLoader(ptx::MBarrier& landed) : landed_(landed) {}

  // start(barrier) is called by one lane.
  template <class Start, class... Tiles>
  TW_DEVICE void load(Start start, LiveRows rows, ptx::MBarrier& full, Tiles&... tiles) {
    constexpr int kRows = (Tiles::kRows + ...) / sizeof...(Tiles);
    const bool ragged = !rows.live.contains({0, smaller(rows.present, kRows)});
    if (ptx::elect_one()) start(ragged ? landed_ : full);
    __syncwarp();
    if (ragged) {
      landed_.wait(parity_);
      parity_ ^= 1;
      (zero_rows(tiles, {0, smaller(rows.live.begin, kRows)}), ...);
      (zero_rows(tiles, {larger(rows.live.end, 0), kRows}), ...);
      full.warp_arrive();
    }
    full.arrive();
  }

  template <class Tile>
  TW_DEVICE void load_tile(Tile& tile, const CUtensorMap& map, TileSource from, ptx::MBarrier& full,
                           ptx::L2Policy policy) {
    const auto start = [&](ptx::MBarrier& landed) TW_LAMBDA {
      landed.arrive_expecting(Tile::kBytes);
      start_load(tile, map, from.corner, landed, policy);
    };
    load(start, from.rows, full, tile);
  }

 private:
  ptx::MBarrier& landed_;
  std::uint32_t parity_ = 0;
};

}  // namespace tw::sm90
