// What the warps of the sm_90 serving kernel share: its configuration, jobs and memory.
#pragma once

#include "cuda/sm90/policies.hpp"
#include "cuda/sm90/serving/schedule.hpp"
#include "cuda/sm90/warpgroup.cuh"
#include "cuda/tile/shared_tile.hpp"
#include "cuda/tma/pipeline.cuh"

namespace tw::sm90 {

template <class ElementType, const ServingPolicy& kPolicy>
struct ServingConfig {
  using Element = ElementType;
  static constexpr bool kFp8 = kPolicy.fp8_buffers != 0;
  // One instruction widens two e4m3 values to fp16, where bf16 would take four. So over an fp8
  // cache the GEMMs are in fp16, whatever the type of q.
  using Operand = std::conditional_t<kFp8, Half, Element>;
  static constexpr bool kModified = kPolicy.modified;
  static constexpr int kHeadSize = kPolicy.head_size;
  static constexpr int kValueSize = kPolicy.value_size;
  static constexpr int kKeyTile = kPolicy.key_tile;
  static constexpr int kStages = kPolicy.stages;
  static constexpr int kFp8Buffers = kPolicy.fp8_buffers;
  static constexpr bool kQueriesInRegisters = kPolicy.q_in_registers;
  static_assert(kFp8 || !kQueriesInRegisters);

  static constexpr int kConsumers = kPolicy.consumers;
  static constexpr int kTileRows = kConsumers * kGroupRows;
  static constexpr int kThreads = (1 + kConsumers) * kGroupThreads;
  static constexpr int kProducerRegisters = 56;
  static constexpr int kConsumerRegisters = kConsumers == 2 ? 224 : 152;

  using QueryTile = cuda::SharedTile<Operand, kGroupRows, kHeadSize>;
  using KeyTile = cuda::SharedTile<Operand, kKeyTile, kHeadSize>;
  using ValueTile = cuda::SharedTile<Operand, kKeyTile, kValueSize>;
  using Scores = cuda::Accumulator<1, kKeyTile>;
  using Output = cuda::Accumulator<1, kValueSize>;
};

// One tile of GQA-packed rows, and one split of the keys that they see.
struct ServingJob {
  static constexpr int kNone = -1;

  int batch = kNone;  // kNone says that there are no more jobs.
  int kv_head;
  int first_row;
  int consumers;  // How many have rows. A decoding step seldom reaches the second.
  Interval keys;
  int split;
  int splits;
  int first_partial;
  Sequence sequence;

  // `index` counts from the tile's first row.
  [[nodiscard]] TW_DEVICE GqaRow row(const Divisor& group, int index) const {
    const auto [token, head] = group.divide(first_row + index);
    return {token, kv_head * group.value() + head};
  }

  [[nodiscard]] TW_DEVICE Interval tokens_of(const Divisor& group, Interval rows) const {
    return {row(group, rows.begin).token, row(group, rows.end - 1).token + 1};
  }
};

// A consumer holds two jobs, and the producer may be a job ahead for each pair of fp8 buffers.
inline constexpr int kServingJobStages = 8;

template <class Config>
struct ServingShared {
  // A tile of K or of V in e4m3. Each thread widens the chunks that it copied, so their order is
  // its own affair, and needs neither a swizzle nor a barrier.
  struct Fp8Buffer {
    uint4 chunks[Config::kFp8 ? Config::KeyTile::kBytes / 2 / cuda::kChunkBytes : 1];
  };

  typename Config::QueryTile q[Config::kConsumers];
  typename Config::KeyTile k[Config::kStages];
  typename Config::ValueTile v[Config::kStages];
  Fp8Buffer fp8[larger(Config::kFp8Buffers, 1)];
  ServingJob jobs[kServingJobStages];

  Pipeline<kServingJobStages> job_pipeline;
  OperandPipeline<Config::kStages> k_pipeline;
  OperandPipeline<Config::kStages> v_pipeline;

  TW_DEVICE void init_barriers() {
    constexpr int kConsumerWarps = Config::kConsumers * kGroupWarps;
    constexpr int kWriters = Config::kFp8 ? kGroupWarps : kGroupThreads;
    job_pipeline.init(kConsumerWarps + kGroupWarps);
    k_pipeline.init(kConsumerWarps, kWriters);
    v_pipeline.init(kConsumerWarps, kWriters);
  }
};

}  // namespace tw::sm90
