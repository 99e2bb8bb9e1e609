// The combine kernel that follows the serving kernel. Only the device knows which sequences were
// split, so one wave of warps strides over the tasks that the scheduler has listed.

#include "cuda/decode/combiner.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/sm90/serving/schedule.hpp"

namespace tw::sm90 {
namespace {

using cuda::kWarpSize;

constexpr int kWarps = 4;
constexpr int kBlocksPerSm = 3;

// The lanes look at 32 sequences at a time.
TW_DEVICE SplitSequence find_owner(const Schedule& schedule, int sequences, int task) {
  for (int first = 0;; first += kWarpSize) {
    const Interval tasks =
        schedule.split_sequences[smaller(first + cuda::lane_index(), sequences - 1)].tasks;
    const unsigned owners = __ballot_sync(cuda::kWholeWarp, tasks.contains({task, task + 1}));
    if (owners != 0) return schedule.split_sequences[first + __ffs(static_cast<int>(owners)) - 1];
  }
}

// Lanes past the sequence's last row repeat it, and write nothing.
template <class Element, int kValueSize, int kRows>
TW_DEVICE void combine_rows(const ServingArguments& arguments, const SplitSequence& owner,
                            int task) {
  constexpr int kLanes = kWarpSize / kRows;
  constexpr int kLoads = kRows > 1 && kValueSize > 128 ? 16 : 32;  // What the registers allow.
  const TypedProblem<float>& problem = arguments.problem;
  const int own = (task - owner.tasks.begin) * kRows + cuda::lane_index() / kLanes;
  const auto [token, head] = arguments.heads.divide(smaller(own, owner.rows - 1));
  cuda::Combiner<Element, kValueSize, kLoads, kLanes>::combine(
      problem, arguments.schedule.partials(owner.first_partial, owner.splits, {token, head}),
      Sequence::of(problem, owner.batch), owner.batch, {token, head}, owner.splits,
      own < owner.rows);
}

template <class Element, int kValueSize>
__global__ void __launch_bounds__(kWarps* kWarpSize, kBlocksPerSm)
    combine_kernel(const __grid_constant__ ServingArguments arguments) {
  const Schedule& schedule = arguments.schedule;
  ptx::wait_for_previous_grid();
  const ScheduleCounts counts = *schedule.counts;
  const int warp = cuda::uniform(static_cast<int>(threadIdx.x / kWarpSize));
  const auto blocks = static_cast<int>(gridDim.x);
  for (int task = warp * blocks + static_cast<int>(blockIdx.x); task < counts.combine_tasks;
       task += blocks * kWarps) {
    const SplitSequence owner = find_owner(schedule, counts.split_sequences, task);
    if (SplitSequence::is_bundled(cuda::uniform(owner.splits))) {
      combine_rows<Element, kValueSize, SplitSequence::kBundledRows>(arguments, owner, task);
    } else {
      combine_rows<Element, kValueSize, 1>(arguments, owner, task);
    }
  }
}

// By whether q is bfloat16, and then by the width of the values.
constexpr void (*kCombineKernels[2][3])(ServingArguments) = {
    {combine_kernel<Half, 128>, combine_kernel<Half, 256>, combine_kernel<Half, 512>},
    {combine_kernel<BFloat16, 128>, combine_kernel<BFloat16, 256>, combine_kernel<BFloat16, 512>}};

}  // namespace

const Stage kCombineServing{
    .name = "split_kv_combine",
    .blocks = [](const Problem& problem, const Launch& launch) -> std::int64_t {
      // A row that is split has at least two partial results.
      const int most_rows = Schedule(problem, launch, nullptr).partial_capacity / 2;
      return smaller(most_rows, kBlocksPerSm * launch.workers);
    },
    .enqueue =
        [](const Problem& problem, const Launch& launch, const LaunchContext& context) {
          cuda::launch_kernel(
              kCombineKernels[problem.type == DType::kBFloat16]
                             [smaller((problem.value_size - 1) / 128, 2)],
              {problem, launch, context.workspace},
              {.blocks = launch.blocks, .threads = kWarps * kWarpSize, .overlaps = true},
              context.stream);
        },
    .load =
        [] {
          for (const auto& of_type : kCombineKernels)
            for (const auto kernel : of_type) cuda::load_kernel(kernel);
        }};

}  // namespace tw::sm90
