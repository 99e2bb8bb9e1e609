// What the warps of the sm_90 forward kernel share: its configuration, arguments and memory.
#pragma once

#include <cuda.h>

#include "core/cache.hpp"
#include "core/forward.hpp"
#include "core/schedule.hpp"
#include "cuda/common/swizzle.hpp"
#include "cuda/sm90/agenda.hpp"
#include "cuda/sm90/fp8_values.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tiles.hpp"
#include "cuda/sm90/warpgroup.cuh"

namespace tw::sm90 {

template <class ElementType, const Tiles& kTiles>
struct ForwardConfig {
  using Element = ElementType;
  static constexpr bool kFp8 = std::is_same_v<Element, Float8>;
  static constexpr bool kModified = kTiles.modified;
  static constexpr bool kOnlySoftcap = kTiles.only_softcap;
  static constexpr bool kSpeculates = kTiles.speculates;
  static constexpr int kHeadSize = kTiles.head_size;
  static constexpr int kValueSize = kTiles.value_size;
  static constexpr int kConsumers = kTiles.consumers;
  static constexpr int kQueryTile = kConsumers * kGroupRows;
  static constexpr int kKeyTile = kTiles.key_tile;
  static constexpr int kStages = kTiles.stages;
  static constexpr int kQueryStages = kTiles.query_stages;
  static constexpr bool kQueryInRegisters = kTiles.query_in_registers;
  static constexpr int kOutputBuffers = kTiles.shared_output ? 1 : kConsumers;
  static constexpr bool kAscends = kTiles.ascends;
  static constexpr int kTeraflops = kTiles.teraflops;

  static constexpr int kGroups = 1 + kConsumers + (kFp8 ? 1 : 0);
  static constexpr int kThreads = kGroups * kGroupThreads;
  static constexpr int kProducerRegisters = kGroups == 3 || kFp8 ? 24 : 32;
  static constexpr int kTransposerRegisters = smaller(kKeyTile, kValueSize) > 64 ? 40 : 24;
  // The launch gave each thread a multiple of 8. The consumers share what the others give up.
  static constexpr int kEvenRegisters = 65536 / kThreads / 8 * 8;
  static constexpr int kConsumerRegisters =
      (kEvenRegisters * kGroups - kProducerRegisters - (kFp8 ? kTransposerRegisters : 0)) /
      kConsumers;

  // Tiles and tensor maps count 16-bit columns, so to them an fp8 row is half as long.
  static constexpr int kPerColumn = kFp8 ? 2 : 1;
  using QueryTile = cuda::SharedTile<kGroupRows, kHeadSize / kPerColumn>;
  using KeyTile = cuda::SharedTile<kKeyTile, kHeadSize / kPerColumn>;
  using ValueTile = cuda::SharedTile<kKeyTile, kValueSize / kPerColumn>;
  using OutputTile = cuda::SharedTile<kGroupRows, kValueSize>;
  using Fp8Values = sm90::Fp8Values<ValueTile, kValueSize>;
  static_assert(!(kFp8 && kTiles.shared_output), "CarriedSums keeps its sums in the output buffer");
  static_assert(!kSpeculates || !kModified || kOnlySoftcap, "RowState::speculate has no dropout");
  static_assert(!(kModified && kAscends), "prefetch_entries looks at the tile before");
};

struct ForwardArguments {
  CUtensorMap q, k, v, out;
  TypedProblem<float> problem;
  Schedule<unsigned> schedule;
  int box_keys;  // The height of the boxes of k and v. None crosses the end of a page.
  int boxes_per_tile;
  int lift;  // Rows by which all tiles are moved up, to make the ragged one the first.
  Agenda agenda;
};

// One query tile and the key tiles it visits. It always has at least one, so that
// no warp needs a second path: a tile that sees nothing visits one past the end of K.
struct Job {
  int key_tiles;  // 0 says that there are no more jobs.
  int first_key;  // Of the tile that is visited first.
  int batch;
  int head;
  int kv_head;
  int tile_row;  // Negative if the tile is lifted above row 0.
  Sequence sequence;

  // A warpgroup above row 0 works past the last row instead, where TMA and every store clip it.
  [[nodiscard]] TW_DEVICE int first_row(int group, const Problem& problem) const {
    const int row = tile_row + group * kGroupRows;
    return row < 0 ? problem.queries : row;
  }
};

// What a job in fp8 makes of q_scale, k_scale and v_scale.
struct JobScales {
  ScoreScales<float> scores;
  float value;

  TW_DEVICE static JobScales of(const TypedProblem<float>& problem, const Job& job) {
    const auto read = [&](const View& scales)
                          TW_LAMBDA { return scale_of(scales, job.batch, job.kv_head); };
    return {problem.scales.times<ptx::Math>(read(problem.q_scale) * read(problem.k_scale)),
            read(problem.v_scale)};
  }
};

inline constexpr int kJobStages = 8;

template <class Config>
struct ForwardShared {
  typename Config::QueryTile q[Config::kConsumers][Config::kQueryStages];
  typename Config::KeyTile k[Config::kStages];
  typename Config::ValueTile v[Config::kStages];
  typename Config::OutputTile out[Config::kOutputBuffers];
  Job jobs[kJobStages];
  JobScales scales[Config::kFp8 ? kJobStages : 1];

  Pipeline<kJobStages> job_pipeline;
  ptx::MBarrier job_wanted;  // The keys of the latest job are nearly all loaded.
  Pipeline<Config::kQueryStages> q_pipeline[Config::kConsumers];
  Pipeline<Config::kStages> k_pipeline;
  Pipeline<Config::kStages> v_pipeline;
  ptx::MBarrier output_free[Config::kConsumers];    // That warpgroup may write its output buffer.
  ptx::MBarrier output_staged[Config::kConsumers];  // It has.
  ptx::MBarrier ragged_v_landed;  // A V tile is in, but still has rows that must be zeroed.
  ptx::MBarrier v_transposed[Config::kStages];  // In fp8, the consumers wait for this instead.

  // For a warp that moves data: calls body(job) for each job that is posted.
  template <class Body>
  TW_DEVICE void for_each_job(Body body) {
    for (Cursor<kJobStages> slot;; slot.advance()) {
      job_pipeline.wait(slot);
      const Job& job = jobs[slot.stage];
      if (job.key_tiles == 0) return;
      body(job);
      __syncwarp();
      job_pipeline.release(slot);
    }
  }

  TW_DEVICE void init_barriers() {
    constexpr int kConsumerWarps = Config::kConsumers * kGroupWarps;
    job_pipeline.init(Config::kGroups * kGroupWarps - 1);
    job_wanted.init(1);
    k_pipeline.init(kConsumerWarps);
    v_pipeline.init(kConsumerWarps);
    ragged_v_landed.init(1);
    if constexpr (Config::kFp8) {
      for (ptx::MBarrier& barrier : v_transposed) barrier.init(kGroupWarps);
    }
    for (int group = 0; group < Config::kConsumers; ++group) {
      q_pipeline[group].init(kGroupWarps);
      output_free[group].init(1);
      output_staged[group].init(kGroupWarps);
      if (group < Config::kOutputBuffers) output_free[group].arrive();
    }
    ptx::fence_async_proxy();
  }
};

}  // namespace tw::sm90
