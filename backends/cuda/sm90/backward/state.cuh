// What the warps of the sm_90 backward kernel share: its configuration, arguments and memory.
#pragma once

#include <cuda.h>

#include "cuda/backward/key_job.hpp"
#include "cuda/sm90/backward/job_ring.cuh"
#include "cuda/sm90/policies.hpp"
#include "cuda/sm90/warpgroup.cuh"
#include "cuda/tile/shared_tile.hpp"

namespace tw::sm90 {

inline constexpr int kBackwardConsumers = 2;
inline constexpr int kConsumerWarps = kBackwardConsumers * kGroupWarps;
inline constexpr int kBackwardThreads = (1 + kBackwardConsumers) * kGroupThreads;

template <class ElementType, const BackwardPolicy& kPolicy>
struct BackwardConfig {
  using Element = ElementType;
  static constexpr bool kModified = kPolicy.modified;
  static constexpr BackwardSchedule kSchedule = kPolicy.schedule;
  static constexpr int kHeadSize = kPolicy.head_size;
  static constexpr int kQueryTile = kPolicy.query_tile;
  static constexpr int kKeyTile = kPolicy.key_tile;
  static constexpr int kStages = kPolicy.stages;
  static constexpr int kKeySlots = kPolicy.key_slots;

  static constexpr bool kReducesDq = kSchedule != BackwardSchedule::kSeparateDq;
  static constexpr cuda::DqReduction kDqReduction =
      kReducesDq ? cuda::DqReduction::kBulk : cuda::DqReduction::kNone;
  static constexpr bool kSharesKeys = kSchedule == BackwardSchedule::kSharedKeys;
  static constexpr int kScoreStages = kSharesKeys ? 1 : 2;

  using KeyTile = cuda::SharedTile<Element, kKeyTile, kHeadSize>;
  using QueryTile = cuda::SharedTile<Element, kQueryTile, kHeadSize>;
  using ScoreTile =
      cuda::SharedTile<std::conditional_t<kReducesDq, Element, float>, kKeyTile, kQueryTile>;
  using Terms = cuda::TermTile<kQueryTile, kModified>;
  using Job = cuda::KeyJob<kQueryTile, kKeyTile>;
};

struct BackwardArguments {
  CUtensorMap q, k, v, d_out;
  cuda::Backward pass;
  KeyScheduler<unsigned> scheduler;
};

template <class Config>
struct BackwardShared {
  // A stage comes in as Q and dO, and goes out as a contribution to dQ, which in fp32 is as large.
  struct Rows {
    typename Config::QueryTile q;
    typename Config::QueryTile d_out;
  };

  // Each job's V and then its K, which is the order in which they are released.
  typename Config::KeyTile keys[Config::kKeySlots];
  Rows rows[Config::kStages];
  // What the consumers exchange: dS of two query tiles. Under kSharedKeys it is dS and P of one,
  // and under kSeparateDq, P of two in fp32.
  typename Config::ScoreTile scores[2];
  typename Config::Terms terms[Config::kStages];
  JobRing<typename Config::Job> jobs;

  Pipeline<Config::kKeySlots> key_pipeline;
  Pipeline<Config::kScoreStages> score_pipeline;
  Pipeline<Config::kStages> row_pipeline;     // A stage is empty once its dQ has left.
  Pipeline<Config::kStages> d_out_pipeline;   // Under kSeparateDq, dO has its own pipeline.
  ptx::MBarrier rows_read[Config::kStages];   // Both consumers have finished with Q and dO.
  ptx::MBarrier d_q_staged[Config::kStages];  // Both have overwritten them with dQ.
  ptx::MBarrier ragged_keys_landed;           // This and the next are CleanLoader's.
  ptx::MBarrier ragged_rows_landed;

  TW_DEVICE void init_barriers() {
    if constexpr (Config::kReducesDq) {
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
