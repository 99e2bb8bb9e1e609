// The combine kernel that follows the serving kernel. Only the device knows which sequences were
// split, so one wave of warps strides over the tasks that the scheduler has listed.
//
// Its time is mostly latency. So wide rows are cut into slices, each for a warp of its own, which
// then has the registers to load many splits at once.

#include "cuda/decode/combiner.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/sm90/serving/schedule.hpp"

namespace tw::sm90 {
namespace {

using cuda::kWarpSize;

constexpr int kWarps = 4;
constexpr int kBlocksPerSm = 2;
constexpr int kSliceColumns = 128;

TW_INLINE int slices_of(const Problem& problem) {
  return ceil_div(problem.value_size, kSliceColumns);
}

// The sequence that has a task, or one with no splits if the task is past the last. The lanes look
// at 32 sequences at a time. Loading them before they are known to exist saves a trip to L2.
TW_DEVICE SplitSequence find_owner(const ServingArguments& arguments, int task) {
  const ScheduleCounts counts = *arguments.schedule.counts;
  for (int index = cuda::lane_index();; index += kWarpSize) {
    const SplitSequence own =
        arguments.schedule.split_sequences[smaller(index, arguments.problem.batch - 1)];
    const unsigned owners = __ballot_sync(
        cuda::kWholeWarp, (index < counts.split_sequences) & own.tasks.contains({task, task + 1}));
    if (task >= counts.combine_tasks) return {};
    if (owners == 0) continue;
    const auto of_owner = [&](int value) TW_LAMBDA {
      return __shfl_sync(cuda::kWholeWarp, value, __ffs(static_cast<int>(owners)) - 1);
    };
    return {of_owner(own.batch),
            of_owner(own.splits),
            of_owner(own.first_partial),
            of_owner(own.rows),
            {of_owner(own.tasks.begin)}};
  }
}

// Lanes past the sequence's last row repeat it, and write nothing.
template <class Element, int kRows>
TW_DEVICE void combine_rows(const ServingArguments& arguments, const SplitSequence& owner, int task,
                            int slice) {
  constexpr int kLanes = kWarpSize / kRows;
  const TypedProblem<float>& problem = arguments.problem;
  const int own = (task - owner.tasks.begin) * kRows + cuda::lane_index() / kLanes;
  const auto [token, head] = arguments.heads.divide(smaller(own, owner.rows - 1));
  cuda::Combiner<Element, kSliceColumns, /*kLoads=*/32, kLanes>::combine(
      problem, arguments.schedule.partials(owner.first_partial, owner.splits, {token, head}),
      Sequence::of(problem, owner.batch), owner.batch, {token, head}, owner.splits,
      own < owner.rows && owner.splits != 0, slice * kSliceColumns);
}

template <class Element>
__global__ void __launch_bounds__(kWarps* kWarpSize, kBlocksPerSm)
    combine_kernel(const __grid_constant__ ServingArguments arguments) {
  const int warp = cuda::uniform(static_cast<int>(threadIdx.x / kWarpSize));
  const auto blocks = static_cast<int>(gridDim.x);
  const unsigned slices = slices_of(arguments.problem);
  unsigned index = warp * blocks + blockIdx.x;
  // The first block starts on whichever SM is first free. While it waits, it goes through both
  // forms with every load and store predicated off, so that the others find the code in L2.
  bool is_dry = blockIdx.x == 0;
  TW_NO_UNROLL
  for (;; is_dry = false) {
    const auto task = static_cast<int>(index / slices);
    const auto slice = static_cast<int>(index % slices);
    SplitSequence owner{.rows = 1};
    if (!is_dry) {
      ptx::wait_for_previous_grid();
      owner = find_owner(arguments, task);
      if (owner.splits == 0) return;
      index += blocks * kWarps;
    }
    if (is_dry ? warp % 2 == 0 : SplitSequence::is_bundled(cuda::uniform(owner.splits))) {
      combine_rows<Element, SplitSequence::kBundledRows>(arguments, owner, task, slice);
    } else {
      combine_rows<Element, 1>(arguments, owner, task, slice);
    }
  }
}

// By whether q is bfloat16.
constexpr void (*kCombineKernels[])(ServingArguments) = {combine_kernel<Half>,
                                                         combine_kernel<BFloat16>};

}  // namespace

const Stage kCombineServing{
    .name = "split_kv_combine",
    .blocks = [](const Problem& problem, const Launch& launch) -> std::int64_t {
      // A row that is split has at least two partial results.
      const int most_rows = Schedule(problem, launch, nullptr).partial_capacity / 2;
      return smaller(most_rows * slices_of(problem), kBlocksPerSm * launch.workers);
    },
    .enqueue =
        [](const Problem& problem, const Launch& launch, const LaunchContext& context) {
          cuda::launch_kernel(
              kCombineKernels[problem.type == DType::kBFloat16],
              {problem, launch, context.workspace},
              {.blocks = launch.blocks, .threads = kWarps * kWarpSize, .overlaps = true},
              context.stream);
        },
    .load =
        [] {
          for (const auto kernel : kCombineKernels) cuda::load_kernel(kernel);
        }};

}  // namespace tw::sm90
