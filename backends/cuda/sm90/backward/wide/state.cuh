// What the warps of the wide backward kernel share: its configuration, steps and memory.
#pragma once

#include "cuda/sm90/backward/dq_kernel.cuh"
#include "cuda/sm90/backward/state.cuh"

namespace tw::sm90 {

inline constexpr int kWideColumns = 512;
inline constexpr int kConsumerColumns = kWideColumns / kBackwardConsumers;  // Of the gradient.
inline constexpr int kHeldRows = kGroupRows;
inline constexpr int kStepRows = 32;
inline constexpr int kPostedSteps = 4;

// A step's two tiles. For dK and dQ these are also the consumers whose first GEMMs read them.
inline constexpr int kLate = 0;
inline constexpr int kEarly = 1;

enum class GradientOf : std::uint8_t { kQ, kK, kV };

template <class ElementType, const WideBackwardPolicy& kPolicy, GradientOf kOperand>
struct WideBackwardConfig {
  using Element = ElementType;
  static constexpr GradientOf kGradient = kOperand;
  static constexpr bool kHoldsKeys = kGradient != GradientOf::kQ;
  static constexpr bool kNeedsDp = kGradient != GradientOf::kV;
  static constexpr int kQueryTile = kHoldsKeys ? kStepRows : kHeldRows;
  static constexpr int kKeyTile = kHoldsKeys ? kHeldRows : kStepRows;
  static constexpr int kStages = kNeedsDp ? 2 : 3;

  using Arguments = std::conditional_t<kHoldsKeys, BackwardArguments, DqArguments>;
  using Job = std::conditional_t<kHoldsKeys, cuda::KeyJob<kCellSide, kHeldRows, /*kSparse=*/true>,
                                 DqJob<kStepRows>>;

  // A consumer keeps the front of its held operand in registers, which it reaches by way of a
  // stage. The back stays in shared memory.
  static constexpr int kDepth = kNeedsDp ? kWideColumns : kConsumerColumns;
  using Front = cuda::SharedTile<Element, kHeldRows, kPolicy.register_columns>;
  using Back = cuda::SharedTile<Element, kHeldRows, kDepth - Front::kColumns>;
  using StepTile = cuda::SharedTile<Element, kStepRows, kWideColumns>;
  using Terms = cuda::TermTile<kStepRows, /*kMayDrop=*/true>;

  // Where a consumer's first GEMM starts.
  TW_DEVICE static int first_column(int consumer) { return kNeedsDp ? 0 : consumer * kDepth; }

  // For a whole warp.
  TW_DEVICE static bool has_steps(const Job& job) {
    if constexpr (kHoldsKeys) {
      return cuda::uniform(job.walk.count()) > 0;
    } else {
      return cuda::uniform(job.walk.remaining()) > 0;
    }
  }
};

struct alignas(16) StepPlace {
  int head;
  int first_row;
  int first_key;
  int cell;  // Its entry in a block mask. kFullCell if there is none.

  // Where a boolean mask has a summary, that shows which cells it leaves whole.
  [[nodiscard]] TW_DEVICE unsigned skipped_modifiers(const Problem& problem) const {
    return problem.cells.is_summary() && cell == kFullCell ? kMaskModifier : 0;
  }
};

template <class Config>
struct WideBackwardShared {
  struct Step {
    StepPlace place;
    int is_cut;    // By a length, a window or a key mask.
    int is_plain;  // It is not cut, its cell is full, and no modifier applies.
    int is_last;
    typename Config::Terms terms[Config::kQueryTile / kStepRows];
  };
  // Four words for each thread of a consumer, which the same thread of the other consumer reads.
  using Words = uint4[kGroupThreads];

  typename Config::StepTile tiles[Config::kStages][2];  // By kLate and kEarly.
  typename Config::Back backs[kBackwardConsumers];
  Words products[kBackwardConsumers][2];
  Words rounded[kBackwardConsumers];
  Step steps[kPostedSteps];
  JobRing<typename Config::Job> jobs;

  Pipeline<kPostedSteps> step_pipeline;
  Pipeline<Config::kStages> pipelines[2];  // By kLate and kEarly.
  Pipeline<1> back_pipelines[kBackwardConsumers];
  ptx::MBarrier ragged_landed[2];  // For each loading warp.

  TW_DEVICE auto& front(int stage, int consumer) {
    return cuda::as_tile<typename Config::Front>(tiles[stage][consumer]);
  }

  TW_DEVICE void init_barriers() {
    jobs.init(kConsumerWarps + kGroupWarps - 1);
    step_pipeline.init(kConsumerWarps + kGroupWarps - 1);
    for (auto& pipeline : pipelines) pipeline.init(kConsumerWarps, CleanLoader::kArrivals);
    for (auto& pipeline : back_pipelines) pipeline.init(kGroupWarps, CleanLoader::kArrivals);
    for (ptx::MBarrier& landed : ragged_landed) landed.init(1);
    ptx::fence_async_proxy();
  }
};

}  // namespace tw::sm90
