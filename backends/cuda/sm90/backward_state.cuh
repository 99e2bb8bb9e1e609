// What the warps of the sm_90 backward kernel share: its configuration, arguments and memory.
#pragma once

#include <cuda.h>

#include "cuda/common/key_job.hpp"
#include "cuda/common/swizzle.hpp"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tiles.hpp"
#include "cuda/sm90/warpgroup.cuh"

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

  static constexpr int kConsumers = 2;
  static constexpr int kThreads = (1 + kConsumers) * kGroupThreads;
  static constexpr bool kSharesKeys = kKeyTile == kGroupRows;
  static constexpr int kScoreStages = kSharesKeys ? 1 : 2;

  using KeyTile = cuda::SharedTile<kKeyTile, kHeadSize>;
  using RowTile = cuda::SharedTile<kRowTile, kHeadSize>;
  using ScoreTile = cuda::SharedTile<kKeyTile, kRowTile>;
  using Terms = cuda::TermTile<kRowTile, kModified>;
  using Job = cuda::KeyJob<kRowTile, kKeyTile>;
};

struct BackwardArguments {
  CUtensorMap q, k, v, d_out;
  cuda::Backward pass;
  KeySchedule<unsigned> schedule;
};

inline constexpr int kKeyJobStages = 4;
inline constexpr int kNoJob = -1;  // As a job's batch.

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
  typename Config::ScoreTile scores[2];  // dS of two steps; or, for sharers, dS and P of one.
  typename Config::Terms terms[Config::kStages];
  typename Config::Job jobs[kKeyJobStages];

  Pipeline<kKeyJobStages> job_pipeline;
  Pipeline<Config::kKeySlots> key_pipeline;
  Pipeline<Config::kScoreStages> score_pipeline;
  Pipeline<Config::kStages> row_pipeline;     // Drained once dQ has left.
  ptx::MBarrier rows_read[Config::kStages];   // Both consumers have finished with Q and dO.
  ptx::MBarrier d_q_staged[Config::kStages];  // Both have put dQ in their place.
  ptx::MBarrier ragged_keys_landed;           // These are in, but have rows to be zeroed.
  ptx::MBarrier ragged_rows_landed;

  TW_DEVICE void init_barriers() {
    constexpr int kConsumerWarps = Config::kConsumers * kGroupWarps;
    job_pipeline.init(kConsumerWarps + kGroupWarps - 1);
    key_pipeline.init(kConsumerWarps);
    score_pipeline.init(kConsumerWarps, kConsumerWarps);
    row_pipeline.init(1);
    for (int stage = 0; stage < Config::kStages; ++stage) {
      rows_read[stage].init(kConsumerWarps);
      d_q_staged[stage].init(kConsumerWarps);
    }
    ragged_keys_landed.init(1);
    ragged_rows_landed.init(1);
    ptx::fence_async_proxy();
  }
};

}  // namespace tw::sm90
