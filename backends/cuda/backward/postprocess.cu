// The postprocess of a backward pass: see stages.hpp.

#include "cuda/backward/stages.hpp"
#include "cuda/backward/strips.cuh"
#include "cuda/ptx/atomic.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/runtime/launch.cuh"

namespace tw::cuda {
namespace {

constexpr int kBlocksPerSm = 3;
constexpr int kSummedColumns = 4;  // By one thread, of the partial dK and dV.

// What a quad of lanes held of one fragment of dQ: eight columns of two rows that are 8 apart. One
// lane reads all of that back, and so can store whole chunks with no shuffle.
class RowPair {
 public:
  // `row` is under 8.
  TW_DEVICE void load(const float* fragment, int row, bool is_bulk, bool exists) {
    TW_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float* four = fragment + (is_bulk ? 16 * row + 4 * i : 4 * row + kWarpSize * i);
      words_[i] = bit_cast<Four>(ptx::load_global(four, exists));
    }
  }

  // The upper row is half 0.
  template <class Element>
  TW_DEVICE void store(int half, bool is_bulk, float scale, DType type, void* destination) const {
    const auto at = [&](int column) TW_LAMBDA {
      const int lane = column / 2;
      const int nth = 2 * half + column % 2;
      return scale * (is_bulk ? words_[lane].at[nth] : words_[nth].at[lane]);
    };
    if (type == DType::kFloat32) {
      static_cast<float4*>(destination)[0] = {at(0), at(1), at(2), at(3)};
      static_cast<float4*>(destination)[1] = {at(4), at(5), at(6), at(7)};
    } else {
      const auto pair = [&](int column)
                            TW_LAMBDA { return ptx::pack<Element>(at(column), at(column + 1)); };
      *static_cast<uint4*>(destination) = {pair(0), pair(2), pair(4), pair(6)};
    }
  }

 private:
  struct Four {
    float at[4];
  };

  Four words_[4];
};

// A lane has one fragment in every eight, and two of its RowPairs.
template <class Element, bool kIsBulk>
TW_DEVICE void convert_strip(const Backward& pass, Workspace::Place place, int rows, bool touched) {
  const TypedProblem<float>& problem = pass.problem;
  const int first_row = lane_index() / 8;
  const int element_bytes = problem.d.type == DType::kFloat32 ? 4 : 2;
  const View& d_q = problem.d.q;
  auto* const origin = static_cast<std::byte*>(d_q.data);
  const std::int64_t first = place.batch * d_q.batch_stride + place.head * d_q.head_stride +
                             (place.origin + place.row + first_row) * d_q.row_stride;
  TW_NO_UNROLL
  for (int column = lane_index() % 8 * 8; column < problem.head_size; column += 64) {
    const float* fragment = pass.workspace.dq_accumulator(place) + column * kStripRows;
    RowPair pairs[2];
    TW_UNROLL
    for (int i = 0; i < 2; ++i) pairs[i].load(fragment, first_row + 4 * i, kIsBulk, touched);
    TW_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (place.row + first_row + 4 * i >= rows) break;
      pairs[i % 2].template store<Element>(
          i / 2, kIsBulk, problem.typed_scale, problem.d.type,
          origin + (first + 4 * i * d_q.row_stride + column) * element_bytes);
    }
  }
}

// Finding the strip reads only the call's inputs, so it comes before the wait.
template <class Element, bool kIsBulk>
TW_DEVICE void await_and_convert(const Backward& pass, const Strip& strip) {
  const Problem& problem = pass.problem;
  const Interval rows = rows_owned(problem.packed_queries, strip.batch, problem.queries);
  if (!strip.exists || strip.first_row >= rows.size() ||
      pass.writes_dq_directly(rows_owned(problem.packed_keys, strip.batch, problem.keys))) {
    return;
  }
  const Workspace::Place place{strip.batch, strip.head, rows.begin, strip.first_row};
  const unsigned* arrived = pass.workspace.semaphore(place);
  // This kernel starts only once all the main kernel's blocks run, so it may wait for any of them.
  if (pass.contributions != 0) {
    ptx::sleep_until_count(arrived, pass.contributions);
  } else {
    ptx::wait_for_previous_grid();
  }
  const bool touched = !kIsBulk || pass.contributions != 0 || *arrived != 0;
  convert_strip<Element, kIsBulk>(pass, place, rows.size(), touched);
}

// For the nth of the blocks that sum the partial dK and dV.
template <class Element>
TW_DEVICE void sum_partials(const Backward& pass, unsigned block, unsigned blocks) {
  const Problem& problem = pass.problem;
  const KeyTileList& list = pass.workspace.key_tiles();
  const int tasks = pass.partials.tasks<kSummedColumns>(problem);
  ptx::wait_for_previous_grid();
  if (!list.omits_padding()) {
    const auto task = static_cast<int>(block * kStripThreads + threadIdx.x);
    if (task < tasks) pass.partials.sum<Element, kSummedColumns>(problem, task);
    return;
  }
  // An item is a task for each lane.
  const int of_sequence = tasks / problem.batch;
  const int of_row = of_sequence / problem.keys;
  const auto live_tasks = [&](int batch) TW_LAMBDA {
    return smaller(list.live_tiles(batch).of_keys * list.key_tile(), problem.keys) * of_row;
  };
  const auto count = [&](int batch) TW_LAMBDA { return ceil_div(live_tasks(batch), kWarpSize); };
  UnevenDeal deal(warp_among_blocks(block));
  for (UnevenDeal::Item item{};
       deal.next(problem.batch, static_cast<int>(blocks * kStripWarps), count, item);) {
    // Only a sequence with no padding can end within an item.
    if (const int task = item.nth * kWarpSize + lane_index(); task < of_sequence)
      pass.partials.sum<Element, kSummedColumns>(problem, item.batch * of_sequence + task);
  }
}

struct PostprocessArguments {
  Backward pass;
  Strips strips;
  unsigned strip_blocks;
};

template <class Element, bool kIsBulk>
__global__ void __launch_bounds__(kStripThreads, kBlocksPerSm)
    postprocess_kernel(const __grid_constant__ PostprocessArguments arguments) {
  const auto& [pass, strips, strip_blocks] = arguments;
  if (blockIdx.x >= strip_blocks)
    return sum_partials<Element>(pass, blockIdx.x - strip_blocks, gridDim.x - strip_blocks);
  const auto convert = [&](const Strip& strip) TW_LAMBDA {
    await_and_convert<Element, kIsBulk>(arguments.pass, strip);
  };
  if (kIsBulk && TW_RARELY(pass.workspace.key_tiles().omits_padding())) {
    strips.for_each_live(pass, blockIdx.x, strip_blocks, convert);
  } else {
    convert(strips.of_this_warp(pass.workspace, blockIdx.x));
  }
  // One block always waits, so that the end of this kernel is the end of the main one too.
  if (blockIdx.x + 1 == gridDim.x) ptx::wait_for_previous_grid();
}

using Function = void (*)(PostprocessArguments);

// By whether the reduction is in bulk, and then by whether q is bfloat16.
constexpr Function kPostprocessKernels[2][2]{
    {postprocess_kernel<Half, false>, postprocess_kernel<BFloat16, false>},
    {postprocess_kernel<Half, true>, postprocess_kernel<BFloat16, true>}};

// A kernel that starts under the main one would crowd its blocks onto the few SMs that are free at
// first, and then be limited by their bandwidth. Shared memory, which it never uses, spreads them.
constexpr int shared_bytes_to_spread(std::int64_t blocks, int sms) {
  constexpr int kSmBytes = 228 << 10;
  const auto on_each = ceil_div<std::int64_t>(blocks, sms);
  return on_each > kBlocksPerSm ? 0 : kSmBytes / static_cast<int>(on_each + 1);
}
constexpr int kMostSharedBytes = shared_bytes_to_spread(1, 1);

}  // namespace

PostprocessBlocks postprocess_blocks(const Problem& problem, const Launch& launch,
                                     DqReduction reduction) {
  const Workspace workspace(problem, launch, reduction, nullptr);
  const SplitQWorkspace<float> partials(problem, launch.query_splits, nullptr);
  const PostprocessBlocks blocks{
      Workspace::sums_dq(problem, launch, reduction) ? Strips::blocks(problem, workspace) : 0,
      ceil_div(partials.tasks<kSummedColumns>(problem), kStripThreads)};
  if (!workspace.key_tiles().omits_padding()) return blocks;
  const std::int64_t wave = std::int64_t{launch.workers} * kBlocksPerSm;
  return {smaller(blocks.of_strips, wave), smaller(blocks.of_partials, wave)};
}

void launch_postprocess(const Backward& pass, PostprocessBlocks blocks,
                        const LaunchContext& context) {
  const bool is_bulk = pass.reduction == DqReduction::kBulk;
  launch_kernel(
      kPostprocessKernels[is_bulk][pass.problem.type == DType::kBFloat16],
      {pass, Strips(pass), static_cast<unsigned>(blocks.of_strips)},
      {.blocks = blocks.all(),
       .threads = kStripThreads,
       .shared_bytes = is_bulk ? shared_bytes_to_spread(blocks.all(), context.device.sm_count) : 0,
       .overlaps = pass.reduction != DqReduction::kAtomic,  // Only sm90 has the other two.
       .most_shared_bytes = kMostSharedBytes},
      context.stream);
}

void load_postprocess(DqReduction reduction) {
  const bool is_bulk = reduction == DqReduction::kBulk;
  for (const Function kernel : kPostprocessKernels[is_bulk])
    load_kernel(kernel, is_bulk ? kMostSharedBytes : 0);
}

}  // namespace tw::cuda
