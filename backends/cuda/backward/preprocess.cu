// The preprocess of a backward pass, and d_sinks, whose partial sums it leaves: see stages.hpp.

#include "cuda/backward/stages.hpp"
#include "cuda/backward/strip_terms.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/tile/longest_first.cuh"
#include "cuda/tile/writer.cuh"

namespace tw::cuda {
namespace {

constexpr int kClearingBlocks = 256;

constexpr int blocks_per_sm(bool has_float_out) { return has_float_out ? 3 : 4; }

TW_DEVICE void list_key_tiles(const Backward& pass) {
  const KeyTileList& list = pass.workspace.key_tiles();
  const auto describe = [&](int batch) TW_LAMBDA -> ListedSequence {
    Sequence sequence = pass.sequence(batch);
    static_cast<void>(pass.workspace.kept_keys().trim(sequence, batch));
    int keys = sequence.key_rows.size();
    if (list.omits_padding()) keys = sequence.keys.empty() ? 0 : sequence.keys.end;
    const int tiles = ceil_div(keys, list.key_tile());
    if (list.omits_padding())
      list.live_tiles(batch) = {ceil_div(sequence.queries, pass.workspace.tile_rows()), tiles};
    return {tiles, sequence.queries};
  };
  ptx::shared_memory<LongestFirst>().fill(list.runs(), list.capacity(), pass.problem.batch,
                                          describe);
  __threadfence();
  __syncthreads();  // The list is complete.
}

// The main kernel takes its first jobs, and starts their loads, while this one still runs. So this
// block lets it start only once the jobs are listed and their counters are zero.
//
// A semaphore is not zeroed by the warp that takes its tile, because bad offsets can leave a tile
// with no such warp, and the main kernel would then wait on it for ever.
TW_DEVICE void prepare_jobs_and_semaphores(const Backward& pass) {
  const Workspace& workspace = pass.workspace;
  if (workspace.key_tiles().capacity() != 0) list_key_tiles(pass);
  if (threadIdx.x == 0) {
    *workspace.next_key_block() = *workspace.next_query_block() = *workspace.next_value_block() = 0;
    __threadfence();
    ptx::start_next_grid();
  }
  TW_KEEP_LOOP
  for (std::int64_t i = threadIdx.x; i < workspace.semaphores(); i += kStripThreads)
    workspace.semaphore({})[i] = 0;
}

// Where the main kernel writes dQ itself, it never visits a tile that sees no key.
TW_DEVICE void clear_unvisited_dq(const Backward& pass, const Strip& strip,
                                  const Sequence& sequence) {
  const Problem& problem = pass.problem;
  const int tile_rows = pass.workspace.tile_rows();
  const Interval tile = Interval{0, tile_rows} + (strip.first_row & -tile_rows);
  if (!sequence.rows_seeing_any(sequence.keys).within(tile).empty()) return;
  const int row = strip.first_row + lane_index() / 2;
  if (row >= sequence.query_rows.size()) return;
  const int stored = sequence.query_rows.begin + row;
  const bool wide = pass.dq_type == DType::kFloat32;
  void* first = problem.d.q.at<std::uint16_t>(strip.batch, strip.head, stored);
  if (wide) first = problem.d.q.at<float>(strip.batch, strip.head, stored);
  TW_NO_UNROLL
  for (int chunk = lane_index() % 2; chunk < problem.head_size / (wide ? 4 : 8); chunk += 2)
    static_cast<uint4*>(first)[chunk] = {};
}

template <class Element, class Out>
TW_DEVICE void preprocess_strip(const Backward& pass, const Strip& strip) {
  const Problem& problem = pass.problem;
  const Workspace& workspace = pass.workspace;
  const Sequence sequence = pass.sequence(strip.batch);
  const Workspace::Place place{strip.batch, strip.head, sequence.query_rows.begin, strip.first_row};
  const int first_in_tile = strip.first_row & (workspace.tile_rows() - 1);
  const RowTerms<float> terms = strip_terms<Element, Out>(pass, strip, sequence);
  if (gets_terms() && strip.first_row - first_in_tile < sequence.query_rows.size()) {
    workspace.terms(place)
        .from(first_in_tile + row_in_strip())
        .store(terms, problem.dropout.threshold != 0);
  }
  if (problem.d.sinks) {
    const float partial = sum_across_lanes(terms.d_sink, kWarpSize);
    if (lane_index() == 0) workspace.sink_partials()[strip.index] = partial;
  }

  if (pass.reduction == DqReduction::kAtomic && strip.first_row < sequence.query_rows.size()) {
    auto* accumulator = reinterpret_cast<uint4*>(workspace.dq_accumulator(place));
    for (int i = lane_index(); i < workspace.strip_floats() / 4; i += kWarpSize)
      accumulator[i] = {};
  }
  if (pass.writes_dq_directly(sequence.key_rows)) clear_unvisited_dq(pass, strip, sequence);
}

// d_sinks needs the rows of padding too, since each gives its d_lse to the sink.
TW_INLINE bool skips_padding(const Problem& problem, const Workspace& workspace) {
  return workspace.key_tiles().omits_padding() && !problem.d.sinks;
}

struct PreprocessArguments {
  Backward pass;
  Strips strips;
};

// The main kernel waits for the slowest block, so the first one has no strips.
template <class Element, class Out>
__global__ void __launch_bounds__(kStripThreads, blocks_per_sm(sizeof(Out) == 4))
    preprocess_kernel(const __grid_constant__ PreprocessArguments arguments) {
  const Backward& pass = arguments.pass;
  if (blockIdx.x == 0) {
    prepare_jobs_and_semaphores(pass);
  } else {
    ptx::start_next_grid();
    const auto preprocess = [&](const Strip& strip) TW_LAMBDA {
      if (strip.exists) preprocess_strip<Element, Out>(pass, strip);
    };
    if (TW_RARELY(skips_padding(pass.problem, pass.workspace))) {
      arguments.strips.for_each_live(pass, blockIdx.x - 1, gridDim.x - 1, preprocess);
    } else {
      preprocess(arguments.strips.of_this_warp(pass.workspace, blockIdx.x - 1));
    }
  }
  if (pass.problem.is_packed() && blockIdx.x < kClearingBlocks) {
    UnownedRows<true>::clear_gradients(pass.problem, pass.problem.d,
                                       warps_of_first_blocks(kClearingBlocks));
  }
}

// One warp adds up one head's partial sums, always in the same order.
__global__ void __launch_bounds__(kWarpSize) sinks_kernel(const __grid_constant__ Backward pass) {
  const auto head = static_cast<int>(blockIdx.x);
  const std::int64_t count = pass.workspace.padded_strips();
  const float* partials = pass.workspace.sink_partials() + head * count;
  float sum = 0;
  for (std::int64_t i = lane_index(); i < count; i += kWarpSize) sum += partials[i];
  sum = sum_across_lanes(sum, kWarpSize);
  if (lane_index() == 0) *pass.problem.d.sinks.at<float>(0, head) = sum;
}

using Function = void (*)(PreprocessArguments);

// By whether q is bfloat16, and then by whether out is float32.
constexpr Function kPreprocessKernels[2][2]{
    {preprocess_kernel<Half, Half>, preprocess_kernel<Half, float>},
    {preprocess_kernel<BFloat16, BFloat16>, preprocess_kernel<BFloat16, float>}};

}  // namespace

// The first block has no strips: it prepares the jobs and semaphores.
std::int64_t preprocess_blocks(const Problem& problem, const Launch& launch) {
  const Workspace workspace(problem, launch, DqReduction::kNone, nullptr);
  const std::int64_t blocks = 1 + Strips::blocks(problem, workspace);
  const int wave = launch.workers * blocks_per_sm(problem.out_type == DType::kFloat32);
  return skips_padding(problem, workspace) ? smaller<std::int64_t>(blocks, wave) : blocks;
}

void launch_preprocess(const Backward& pass, std::int64_t blocks, void* stream) {
  const Problem& problem = pass.problem;
  launch_kernel(
      kPreprocessKernels[problem.type == DType::kBFloat16][problem.out_type == DType::kFloat32],
      {pass, Strips(pass)}, {blocks, kStripThreads, sizeof(LongestFirst)}, stream);
}

void load_preprocess() {
  for (const auto& of_type : kPreprocessKernels) {
    for (const Function kernel : of_type) load_kernel(kernel, sizeof(LongestFirst));
  }
}

void launch_sink_gradient(const Backward& pass, std::int64_t blocks, void* stream) {
  launch_kernel(sinks_kernel, pass, {blocks, kWarpSize}, stream);
}

void load_sink_gradient() { load_kernel(sinks_kernel); }

}  // namespace tw::cuda
