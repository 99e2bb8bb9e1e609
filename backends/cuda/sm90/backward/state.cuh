// What the warps of the sm_90 backward kernel share: its configuration, arguments and memory.
#pragma once

#include <cuda.h>

#include "cuda/backward/key_job.hpp"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/backward/clean_loader.cuh"
#include "cuda/sm90/backward/job_ring.cuh"
#include "cuda/sm90/bias_ring.cuh"
#include "cuda/sm90/policies.hpp"
#include "cuda/sm90/warpgroup.cuh"
#include "cuda/tile/shared_tile.hpp"

namespace tw::sm90 {

inline constexpr int kBackwardConsumers = 2;
inline constexpr int kConsumerWarps = kBackwardConsumers * kGroupWarps;
inline constexpr int kConsumerThreads = kBackwardConsumers * kGroupThreads;
inline constexpr int kBackwardThreads = (1 + kBackwardConsumers) * kGroupThreads;

template <class ElementType, const BackwardPolicy& kPolicy>
struct BackwardConfig {
  using Element = ElementType;
  static constexpr ModifierSet kModifiers = kPolicy.modifiers;
  static constexpr bool kMayDrop = kModifiers.may_have(kDropoutModifier);
  static constexpr BackwardSchedule kSchedule = kPolicy.schedule;
  static constexpr int kHeadSize = kPolicy.head_size;
  static constexpr int kValueSize = kPolicy.value_size;
  static constexpr int kQueryTile = kPolicy.query_tile;
  static constexpr int kStages = kPolicy.stages;
  static constexpr int kKeySlots = kPolicy.key_slots;
  static constexpr bool kValuesInRegisters = kPolicy.v_in_registers;
  static constexpr int kBiasCells = kPolicy.bias_cells;
  static constexpr bool kSparse = kPolicy.sparse;
  static constexpr bool kListsTiles = !kSparse && kBiasCells == 0;  // See KeyTileList.

  static constexpr bool kReducesDq = kSchedule != BackwardSchedule::kSeparateDq;
  static constexpr cuda::DqReduction kDqReduction =
      kReducesDq ? cuda::DqReduction::kBulk : cuda::DqReduction::kNone;
  static constexpr int kKeyTile = (kReducesDq ? kBackwardConsumers : 1) * kGroupRows;
  // The consumers split the GEMM for dQ by rows if there are enough, and otherwise by K's columns.
  static constexpr bool kSplitsDqColumns = kReducesDq && kQueryTile == kGroupRows;
  // Whether jobs may take a RotatedWalk. With a taller query tile, its code would cause a spill.
  static constexpr bool kRotates = kReducesDq && kQueryTile == kGroupRows;

  // At head size 64 a tile is over so soon that a producer that spilled would fall behind.
  static constexpr int kProducerRegisters =
      kSparse && kHeadSize == 64 && kModifiers.is_plain() ? 72 : 40;

  using KeyTile =
      std::conditional_t<kSplitsDqColumns, cuda::HalvedTile<Element, kKeyTile, kHeadSize>,
                         cuda::SharedTile<Element, kKeyTile, kHeadSize>>;
  using ValueTile = cuda::SharedTile<Element, kKeyTile, kValueSize>;
  using QueryTile = cuda::SharedTile<Element, kQueryTile, kHeadSize>;
  using DOutTile = cuda::SharedTile<Element, kQueryTile, kValueSize>;
  using ScoreTile =
      cuda::SharedTile<std::conditional_t<kReducesDq, Element, float>, kKeyTile, kQueryTile>;
  using Terms = cuda::TermTile<kQueryTile, kMayDrop>;
  using Job = cuda::KeyJob<kQueryTile, kKeyTile, kSparse, kRotates>;
  using Bias = BiasRing<Element, kBiasCells, 1>;

  static_assert(kModifiers.stages_bias == (kBiasCells > 0) &&
                (kBiasCells == 0 || kSplitsDqColumns));
};

// Precedes masking. Otherwise the compiler would apply a softcap's derivative after that branch,
// and so keep every tanh both masked and unmasked.
template <class Config, int kCount>
TW_DEVICE void finish_softcap(float (&gradients)[kCount]) {
  if constexpr (Config::kModifiers.may_have(kSoftcapModifier)) ptx::pin(gradients);
}

// Under a block mask, the cells where a query tile meets each 64 of a job's keys.
template <int kCells>
struct RowCells {
  static constexpr int kCount = kCells;

  unsigned masked;  // A bit for each cell that is not full, or is cut by a length or a window.
  int entries[kCells];
};

// For padding.cuh. It is the caller's tensor, even where split-Q has the consumers write partials.
struct PaddedGradient {
  View view;
  Divisor heads;
  int rows;
  int tiles;
  int columns;
};

struct BackwardArguments {
  CUtensorMap q, k, v, d_out;
  cuda::Backward pass;
  KeyScheduler<unsigned> scheduler;
  PaddedGradient padded[3];  // dK, dV and dQ.
  bool has_maps;
  float* key_bias_parts;  // If not null, the kernel sums dS for each key: see bias_tiling.hpp.
};

template <class Config>
struct BackwardShared {
  // A stage comes in as Q and dO, and goes out as a contribution to dQ, which in fp32 is as large.
  struct Rows {
    typename Config::QueryTile q;
    typename Config::DOutTile d_out;
  };

  // Each job's V and then its K, which is the order in which they are released.
  typename Config::KeyTile keys[Config::kKeySlots];
  Rows rows[Config::kStages];
  // What the consumers exchange for two query tiles: dS, or under kSeparateDq, P in fp32.
  typename Config::ScoreTile scores[2];
  typename Config::Terms terms[Config::kStages];
  typename Config::Bias bias;
  HeadTile tiles[Config::kStages];  // Whose rows each stage holds.
  RowCells<Config::kKeyTile / kCellSide> cells[Config::kSparse ? Config::kStages : 1];
  JobRing<typename Config::Job> jobs;

  Pipeline<Config::kKeySlots> key_pipeline;
  // Where both consumers write dS, the ping-pong barrier says that a stage is full.
  Pipeline<2> score_pipeline;
  // If a stage goes out as dQ, the lane that sends it releases it.
  Pipeline<Config::kStages, Config::kReducesDq ? Release::kByOneLane : Release::kByEveryLane>
      row_pipeline;
  Pipeline<Config::kStages> d_out_pipeline;   // Under kSeparateDq, dO has its own pipeline.
  ptx::MBarrier d_q_staged[Config::kStages];  // Both consumers have overwritten Q and dO with dQ.
  // No ping-pong barrier follows a job's last tile. Both consumers have stored its dS, and then
  // both have read its Q and dO.
  ptx::MBarrier last_scores_stored;
  ptx::MBarrier last_rows_read;
  ptx::MBarrier ragged_keys_landed;  // This and the next two are CleanLoader's.
  ptx::MBarrier ragged_rows_landed;
  ptx::MBarrier ragged_d_out_landed;

  TW_DEVICE auto& values(int slot) { return cuda::as_tile<typename Config::ValueTile>(keys[slot]); }

  TW_DEVICE void init_barriers() {
    bias.init();
    if constexpr (Config::kReducesDq) {
      jobs.init(kConsumerWarps + kGroupWarps - 1);
      key_pipeline.init(kConsumerWarps, CleanLoader::kArrivals);
      score_pipeline.init(kConsumerWarps);
      row_pipeline.init(1, CleanLoader::kArrivals);
      for (ptx::MBarrier& staged : d_q_staged) staged.init(kConsumerThreads);
      last_scores_stored.init(kConsumerThreads);
      last_rows_read.init(kConsumerThreads);
    } else {
      jobs.init(kConsumerWarps + 2);
      key_pipeline.init(kGroupWarps, CleanLoader::kArrivals);
      score_pipeline.init(kGroupWarps, kGroupThreads);
      row_pipeline.init(kConsumerWarps, CleanLoader::kArrivals);
      d_out_pipeline.init(kConsumerWarps, CleanLoader::kArrivals);
      ragged_d_out_landed.init(1);
    }
    ragged_keys_landed.init(1);
    ragged_rows_landed.init(1);
    ptx::fence_async_proxy();
  }
};

}  // namespace tw::sm90
