// Sums the partial dK and dV of split-Q, four columns to a thread.

#include "hip/isa.cuh"
#include "hip/platform.hpp"
#include "hip/policies.hpp"
#include "hip/stages.hpp"
#include "hip/terms_table.hpp"

namespace tw::hip {

constexpr int kSummedColumns = 4;

struct SumArguments {
  Problem problem;
  SplitQWorkspace<float> partials;
  unsigned first_workgroup;
};

TW_KERNEL(kThreads, 1)
void split_q_sum_kernel(const SumArguments arguments) {
  const auto& [problem, partials, first_workgroup] = arguments;
  const unsigned task = (first_workgroup + isa::workgroup_index()) * kThreads + isa::thread_index();
  if (static_cast<int>(task) >= partials.tasks<kSummedColumns>(problem)) return;
  if (problem.type == DType::kBFloat16) {
    partials.sum<BFloat16, kSummedColumns>(problem, task);
  } else {
    partials.sum<Half, kSummedColumns>(problem, task);
  }
}

const Stage* split_q_sum_stage() {
  static constexpr auto kHandle = isa::handle_of<SumArguments, split_q_sum_kernel>;
  static const Stage kStage{
      .name = "split_q_sum",
      .blocks = [](const Problem& problem, const Launch& launch) -> std::int64_t {
        const SplitQWorkspace<float> partials(problem, launch.query_splits, nullptr);
        return ceil_div(partials.tasks<kSummedColumns>(problem), kThreads);
      },
      .enqueue =
          [](const Problem& problem, const Launch& launch, const LaunchContext& context) {
            SumArguments arguments{problem,
                                   partials_after_terms(problem, launch, context.workspace), 0};
            launch_in_slices(kHandle(), &arguments, arguments.first_workgroup, launch.blocks,
                             kThreads, context.device, context.stream);
          },
      .load = [] { load_function(kHandle()); }};
  return &kStage;
}

}  // namespace tw::hip
