// What the warps of the sm_90 backward kernel share: its configuration, arguments and memory.
#pragma once

#include <cuda.h>

#include "cuda/common/key_job.hpp"
#include "cuda/common/swizzle.hpp"
#include "cuda/sm90/backward_parts.cuh"
#include "cuda/sm90/tiles.hpp"

namespace tw::sm90 {

template <class ElementType, const BackwardTiles& kTiles>
struct BackwardConfig {
  using Element = ElementType;
  static constexpr bool kModified = kTiles.modified;
  static constexpr int kHeadSize = kTiles.head_size;
  static constexpr int kRowTile = kTiles.row_tile;
  static constexpr int kKeyTile = kTiles.key_tile;
  static constexpr int kStages = kTiles.stages;
  static constexpr int kKeySlots = kTiles.key_slots;
  static constexpr int kTeraflops = kTiles.teraflops;

  static constexpr bool kSumsQueries = kTiles.sums_queries;
  static constexpr bool kSharesKeys = kSumsQueries && kKeyTile == kGroupRows;
  static constexpr int kScoreStages = kSharesKeys ? 1 : 2;

  using KeyTile = cuda::SharedTile<kKeyTile, kHeadSize>;
  using RowTile = cuda::SharedTile<kRowTile, kHeadSize>;
  using ScoreTile = cuda::SharedTile<kKeyTile, (kSumsQueries ? 1 : 2) * kRowTile>;
  using Terms = cuda::TermTile<kRowTile, kModified>;
  using Job = cuda::KeyJob<kRowTile, kKeyTile>;
};

struct BackwardArguments {
  CUtensorMap q, k, v, d_out;
  cuda::Backward pass;
  KeySchedule<unsigned> schedule;
};

template <class Config>
struct BackwardShared {
  // A stage comes in as Q and dO, and goes out as a share of dQ: in fp32, that is the same size.
  struct Rows {
    typename Config::RowTile q;
    typename Config::RowTile d_out;
  };

  typename Config::KeyTile
      keys[Config::kKeySlots];  // Each job's V, then its K: the order of release.
  Rows rows[Config::kStages];
  // dS of two steps; for sharers, dS and P of one; with no dQ to sum, P of two steps in fp32.
  typename Config::ScoreTile scores[2];
  typename Config::Terms terms[Config::kStages];
  JobRing<typename Config::Job> jobs;

  Pipeline<Config::kKeySlots> key_pipeline;
  Pipeline<Config::kScoreStages> score_pipeline;
  Pipeline<Config::kStages> row_pipeline;     // Drained once dQ has left.
  Pipeline<Config::kStages> d_out_pipeline;   // With no dQ to sum, dO comes and goes by itself.
  ptx::MBarrier rows_read[Config::kStages];   // Both consumers have finished with Q and dO.
  ptx::MBarrier d_q_staged[Config::kStages];  // Both have put dQ in their place.
  ptx::MBarrier ragged_keys_landed;           // These are in, but have rows to be zeroed.
  ptx::MBarrier ragged_rows_landed;

  TW_DEVICE void init_barriers() {
    if constexpr (Config::kSumsQueries) {
      jobs.init(kConsumerWarps + kGroupWarps - 1);
      key_pipeline.init(kConsumerWarps);
      score_pipeline.init(kConsumerWarps, kConsumerWarps);
      row_pipeline.init(1);
      for (int stage = 0; stage < Config::kStages; ++stage) {
        rows_read[stage].init(kConsumerWarps);
        d_q_staged[stage].init(kConsumerWarps);
      }
    } else {
      jobs.init(kConsumerWarps + 1);
      key_pipeline.init(kGroupWarps);
      score_pipeline.init(kGroupWarps, kGroupWarps);
      row_pipeline.init(kConsumerWarps);
      d_out_pipeline.init(kConsumerWarps);
    }
    ragged_keys_landed.init(1);
    ragged_rows_landed.init(1);
    ptx::fence_async_proxy();
  }
};

}  // namespace tw::sm90
