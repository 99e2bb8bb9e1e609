#include "cuda/sm90/forward/tile_queue.hpp"

#include "core/scheduler.hpp"
#include "cuda/ptx/barrier.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/tile/longest_first.cuh"

namespace tw::sm90 {
namespace {

constexpr int kThreads = 256;

__global__ void zero_counter_kernel(unsigned* counter) {
  ptx::start_next_grid();
  *counter = 0;
}

struct ListArguments {
  Problem problem;
  QueryScheduler<unsigned> scheduler;
  TileQueue queue;
  int tile_rows;
};

__global__ void __launch_bounds__(kThreads)
    list_kernel(const __grid_constant__ ListArguments arguments) {
  ptx::start_next_grid();
  const Problem& problem = arguments.problem;
  const TileQueue& queue = arguments.queue;
  if (threadIdx.x == 0) *queue.counter = 0;
  const auto describe = [&](int batch) TW_LAMBDA -> cuda::ListedSequence {
    const Sequence sequence = arguments.scheduler.sequence(problem, batch);
    if (arguments.scheduler.is_idle(problem, {batch, 0, 0})) return {};
    const int rows = queue.omits_padding ? sequence.queries : sequence.query_rows.size();
    return {ceil_div(rows, arguments.tile_rows), sequence.keys.size()};
  };
  ptx::shared_memory<cuda::LongestFirst>().fill(queue.list, queue.capacity, problem.batch,
                                                describe);
}

void prepare_tile_queue(const Problem& problem, const Launch& launch,
                        const LaunchContext& context) {
  const TileQueue queue = TileQueue::of(problem, launch, context.workspace);
  if (queue.list == nullptr)
    return cuda::launch_kernel(zero_counter_kernel, queue.counter, {1, 1}, context.stream);
  const int tile_rows = launch.kernel->query_tile;
  cuda::launch_kernel(list_kernel,
                      {problem, query_scheduler(problem, launch, tile_rows), queue, tile_rows},
                      {1, kThreads, sizeof(cuda::LongestFirst)}, context.stream);
}

}  // namespace

const Stage kPrepareTileQueue{
    .name = "tile_scheduler",
    .blocks = [](const Problem& problem, const Launch& launch) -> std::int64_t {
      return TileQueue::is_needed(problem, launch) ? 1 : 0;
    },
    .enqueue = prepare_tile_queue,
    .load =
        [] {
          cuda::load_kernel(zero_counter_kernel);
          cuda::load_kernel(list_kernel, sizeof(cuda::LongestFirst));
        }};

}  // namespace tw::sm90
