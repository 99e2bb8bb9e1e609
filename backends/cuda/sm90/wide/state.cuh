// What the warpgroups of the wide kernel share: its configuration, jobs and memory.
#pragma once

#include "core/top_k.hpp"
#include "cuda/sm90/serving/state.cuh"

namespace tw::sm90 {

template <class ElementType, const WidePolicy& kPolicy>
struct WideConfig {
  using Element = ElementType;
  static constexpr bool kLatent = kPolicy.latent;
  static constexpr bool kFp8 = kPolicy.fp8;
  static constexpr bool kModified = kPolicy.modified;
  static constexpr int kHeadSize = kPolicy.head_size;
  static constexpr int kValueSize = 512;
  static constexpr int kKeyTile = 32;
  static constexpr int kStages = kPolicy.stages;

  static constexpr int kConsumers = 1;  // As a ServingJob counts them: one for every 64 rows.
  static constexpr int kTileRows = kGroupRows;
  static constexpr int kGatherThreads = 2 * kGroupThreads;
  static constexpr int kThreads = kGroupThreads + kGatherThreads;
  static constexpr int kScoreRegisters = 184;
  static constexpr int kOutputRegisters = 160;

  // The registers hold 512 columns of Q. Any others, the rotary part in MLA, go to shared memory.
  static constexpr int kHeldColumns = 512;
  using Queries = ptx::Matrices[kHeldColumns / 16];
  using QueryTail = cuda::SharedTile<Element, kHeadSize == kHeldColumns ? 8 : kGroupRows, 64>;
  using KeyTile = cuda::SharedTile<Element, kKeyTile, kHeadSize>;
  using ValueTile = cuda::SharedTile<Element, kKeyTile, kValueSize>;
  using WeightTile = cuda::SharedTile<Element, kGroupRows, 2 * kKeyTile>;  // Two P, side by side.
  using Scores = cuda::Accumulator<1, kKeyTile>;
  using Output = cuda::Accumulator<1, kValueSize / 2>;

  // With only the modifiers that this kernel has code for.
  TW_DEVICE static ScoreScales<float> scales_of(const TypedProblem<float>& problem) {
    const ScoreScales<float>& all = problem.scales;
    return kModified ? all : all.with_modifiers(all.modifiers & kSoftcapModifier);
  }
};

struct WideJob : ServingJob {
  KeyList list;
  int tiles;
  Interval unmasked;     // The keys that every row sees.
  Interval plain_tiles;  // Those whose scores need neither a mask nor a modifier.
  // From the score group, once it has seen every key: what turns each row of O into its result.
  float factors[kGroupRows];
  bool empty[kGroupRows];
};

// A row of a job's tile. Under top-k a token's heads are padded to whole tiles, and a padding row
// gets a token that no sequence has.
TW_DEVICE GqaRow row_of(const ServingArguments& arguments, const ServingJob& job, int index) {
  const int group = arguments.kv_heads.divide(arguments.problem.heads).quotient;
  const auto [token, head] = arguments.group.divide(job.first_row + index);
  return {head < group ? token : kMaxLength, job.kv_head * group + smaller(head, group - 1)};
}

// The row of the tile that holds a lane's row r of an accumulator.
TW_DEVICE int held_row(int r) {
  const unsigned thread = ptx::fresh_thread_index() & (kGroupThreads - 1);
  return static_cast<int>(thread / cuda::kWarpSize * 16 + thread % cuda::kWarpSize / 4) + 8 * r;
}

template <class Config>
struct WideShared {
  struct LatentStage {
    typename Config::KeyTile k;
    [[nodiscard]] TW_DEVICE const auto& values() const { return k; }
  };
  struct TwoTileStage {
    typename Config::KeyTile k;
    typename Config::ValueTile v;
    [[nodiscard]] TW_DEVICE const auto& values() const { return v; }
  };

  std::conditional_t<Config::kLatent, LatentStage, TwoTileStage> stages[Config::kStages];
  typename Config::QueryTail q_tail;
  typename Config::WeightTile weights[ceil_div(Config::kStages, 2)];  // A P for each stage.
  float2 rescales[Config::kStages][kGroupThreads];  // Of a thread's two rows of O, before that P.
  WideJob jobs[2];  // The output groups still write one job's rows while the next is posted.

  // No barrier says that a stage is empty, since its last readers are those who fill it.
  ptx::MBarrier keys_full[Config::kStages];
  ptx::MBarrier values_full[Config::kStages];
  ptx::MBarrier weights_full[Config::kStages];
  ptx::MBarrier factors_posted;  // It has a phase for each job.

  TW_DEVICE void init_barriers() {
    TW_UNROLL
    for (int stage = 0; stage < Config::kStages; ++stage) {
      keys_full[stage].init(Config::kGatherThreads);
      values_full[stage].init(Config::kGatherThreads);
      weights_full[stage].init(kGroupThreads);
    }
    factors_posted.init(kGroupThreads);
  }
};

// The named barriers, by whom they join.
enum WideBarrier : std::uint8_t { kJobPosted = 1, kScoreGroup, kOutputGroups };

}  // namespace tw::sm90
