// The sm_90 backward pass for head sizes over 256. A gradient of 64 x 512 fills half the register
// file, so dK, dV and dQ each have a launch, and S is computed three times: eight GEMMs for five.
//
// One kernel serves all three. A block holds 64 keys or query rows, and the other side streams past
// in steps of 32. Each step has an early tile, which is released after the first GEMM, and a late
// one, which the second GEMM reads. Each consumer sums 256 columns of the gradient.
//
//          held    early   late   first GEMM of consumer 0, 1   second GEMM
//   dK     K, V    dO      Q      S = K Q,  dP = V dO           dK += dS Q
//   dQ     Q, dO   V       K      S = Q K,  dP = dO V           dQ += dS K
//   dV     K       Q       dO     S, over 256 columns each      dV += P dO
//
// No block adds to another's result, so the pass is always deterministic.
#pragma once

#include <array>

#include "cuda/backward/stages.hpp"
#include "cuda/runtime/launch.cuh"
#include "cuda/sm90/backward/roles.cuh"
#include "cuda/sm90/backward/wide/consumer.cuh"
#include "cuda/sm90/backward/wide/producer.cuh"

namespace tw::sm90 {

// The three launches need nothing of each other, so each starts on the SMs that the last one
// leaves.
template <class Config>
__global__ void __launch_bounds__(kBackwardThreads, 1)
    wide_backward_kernel(const __grid_constant__ typename Config::Arguments arguments) {
  ptx::start_next_grid();
  take_roles<WideBackwardShared<Config>, WideProducer<Config>, WideConsumer<Config>,
             /*kProducerRegisters=*/56>(arguments);
  // The next kernel in the stream takes this one's end for the end of the earlier ones too.
  if (blockIdx.x + 1 == gridDim.x && threadIdx.x == 0) ptx::wait_for_previous_grid();
}

inline std::int64_t wide_dq_blocks(const Problem& problem, const Launch& launch) {
  return smaller<std::int64_t>(QueryScheduler<unsigned>::count(problem, kHeldRows), launch.workers);
}

template <class Config>
void launch_wide_backward(const Problem& problem, const Launch& launch,
                          const LaunchContext& context) {
  static_assert(sizeof(WideBackwardShared<Config>) <= kSharedLimit);
  typename Config::Arguments arguments{
      .pass = {problem, launch, context, cuda::DqReduction::kNone}};
  if constexpr (Config::kHoldsKeys) {
    arguments.pass = arguments.pass.writing_partials();
    arguments.scheduler = key_scheduler(problem, launch, kHeldRows);
  } else {
    arguments.scheduler = query_scheduler(problem, launch, kHeldRows);
  }
  set_maps(arguments, Config::kQueryTile, Config::kKeyTile);
  // The first launch must wait for the preprocess. With no keys, that is dQ's.
  const bool is_first =
      Config::kGradient == GradientOf::kK || KeyScheduler<unsigned>::count(problem, kHeldRows) == 0;
  cuda::launch_kernel(wide_backward_kernel<Config>, arguments,
                      {.blocks = launch.blocks,
                       .threads = kBackwardThreads,
                       .shared_bytes = sizeof(WideBackwardShared<Config>),
                       .overlaps = !is_first},
                      context.stream);
}

// By GradientOf. The launch for dK goes by its Kernel's name.
inline constexpr std::array<const char*, 3> kWideStageNames{"backward_dq", nullptr, "backward_dv"};

template <class Config>
inline constexpr Stage kWideBackward{.name = kWideStageNames[static_cast<int>(Config::kGradient)],
                                     .blocks = Config::kHoldsKeys ? nullptr : wide_dq_blocks,
                                     .enqueue = launch_wide_backward<Config>,
                                     .load = [] {
                                       cuda::load_kernel(wide_backward_kernel<Config>,
                                                         sizeof(WideBackwardShared<Config>));
                                     }};

template <class Element, const WideBackwardPolicy& kPolicy>
constexpr Kernel backward(const char* name) {
  using Dk = WideBackwardConfig<Element, kPolicy, GradientOf::kK>;
  using Dv = WideBackwardConfig<Element, kPolicy, GradientOf::kV>;
  using Dq = WideBackwardConfig<Element, kPolicy, GradientOf::kQ>;
  constexpr auto kReduction = cuda::DqReduction::kNone;
  return {.name = name,
          .pass = Pass::kBackward,
          .type = kDTypeOf<Element>,
          .features = kPrefill | kSplitQ | kKeyMasks | kSameTypeCache | kBlockMasks,
          .modifiers = kGeneral,
          .head_size = kWideColumns,
          .value_size = kWideColumns,
          .query_tile = Dk::kQueryTile,
          .key_tile = Dk::kKeyTile,
          .shared_bytes = larger(sizeof(WideBackwardShared<Dv>), sizeof(WideBackwardShared<Dq>)),
          .teraflops = kPolicy.teraflops,
          .overheads = {.call = 30, .dq_tile = 3},
          .persistent = true,
          .clears_unowned_rows = true,
          // dQ goes last, since a job of the others has all the heads of a group, and is longer.
          .stages = cuda::kBackwardStages<kReduction, kWideBackward<Dk>, kWideBackward<Dv>,
                                          kWideBackward<Dq>>,
          .workspace_bytes = cuda::backward_workspace_bytes<kReduction>};
}

}  // namespace tw::sm90
