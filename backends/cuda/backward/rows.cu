// The preprocess and postprocess of a backward pass, and d_sinks. They are memory-bound: a warp
// takes a strip of 16 rows, and neighbouring warps take neighbouring heads.

#include <array>

#include "cuda/backward/stages.hpp"
#include "cuda/ptx/atomic.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/tile/epilogue.cuh"
#include "cuda/tile/writer.cuh"

namespace tw::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kClearingBlocks = 256;
constexpr int kSummedColumns = 4;  // By one thread, of the partial dK and dV.

struct Strip {
  bool exists;
  int batch;
  int head;
  int first_row;
  std::int64_t index;  // Among the strips of all heads.

  TW_DEVICE static Strip of_this_warp(const Backward& pass) {
    const Problem& problem = pass.problem;
    const Workspace& workspace = pass.workspace;
    // In two steps, since a 64-bit division is a subroutine.
    const auto heads = static_cast<unsigned>(problem.heads);
    const unsigned warp = blockIdx.x % heads * kWarps + threadIdx.x / kWarpSize;
    const auto head = static_cast<int>(warp % heads);
    const std::int64_t strip = std::int64_t{blockIdx.x / heads} * kWarps + warp / heads;
    if (strip >= workspace.padded_strips()) return {};
    const int per_tile = workspace.tile_rows() / kStripRows;
    const auto tile = static_cast<int>(strip >> (__ffs(per_tile) - 1));  // A power of two.
    const SequenceRun run = workspace.tiling().find(tile);
    const int nth = tile - run.first_tile;
    return {true, run.batch + nth / run.tiles, head,
            workspace.tiling().first_row(nth % run.tiles) +
                static_cast<int>(strip & (per_tile - 1)) * kStripRows,
            head * workspace.padded_strips() + strip};
  }
};

TW_DEVICE float sum_across_lanes(float x, int lanes) {
  TW_UNROLL
  for (int bit = 1; bit < lanes; bit *= 2) x += __shfl_xor_sync(kWholeWarp, x, bit);
  return x;
}

// Eight elements, or zeros.
template <class T>
struct Eight {
  T elements[8];

  TW_DEVICE static Eight load(const T* first, bool exists) {
    struct {
      uint4 chunks[sizeof(T) / 2];
    } raw;
    TW_UNROLL
    for (unsigned i = 0; i < sizeof(T) / 2; ++i)
      raw.chunks[i] = ptx::load_global(reinterpret_cast<const uint4*>(first) + i, exists);
    return bit_cast<Eight>(raw);
  }
};

// dO.O. Eight lanes share four rows; lane i of them ends up with the sum for row i % 4.
template <class Element, class Out>
TW_DEVICE float dot_rows(const Problem& problem, const Strip& strip, const Sequence& sequence) {
  const int first_row = strip.first_row + lane_index() / 8 * 4;
  float dots[4] = {};
  for (int column = lane_index() % 8 * 8; column < problem.value_size; column += 64) {
    Eight<Out> out[4];
    Eight<Element> d_out[4];
    TW_UNROLL
    for (int r = 0; r < 4; ++r) {
      const int row = sequence.query_rows.begin + first_row + r;
      const bool in_use = first_row + r < sequence.queries;
      out[r] = Eight<Out>::load(problem.out.at<const Out>(strip.batch, strip.head, row) + column,
                                in_use);
      d_out[r] = Eight<Element>::load(
          problem.d.out.at<const Element>(strip.batch, strip.head, row) + column, in_use);
    }
    TW_UNROLL
    for (int i = 0; i < 4 * 8; ++i) {
      dots[i / 8] += ptx::Math::widen(out[i / 8].elements[i % 8]) *
                     ptx::Math::widen(d_out[i / 8].elements[i % 8]);
    }
  }
  float mine = 0;
  TW_UNROLL
  for (int r = 0; r < 4; ++r) {
    const float dot = sum_across_lanes(dots[r], 8);
    mine = lane_index() % 4 == r ? dot : mine;
  }
  return mine;
}

// Starts the loads that would otherwise wait for dot_rows's first. A small call is all latency.
template <class Element, class Out>
TW_DEVICE void prefetch_row(const Problem& problem, const Strip& strip, int row) {
  ptx::prefetch_to_l1(problem.lse.at<const float>(strip.batch, strip.head, row));
  TW_NO_UNROLL
  for (int column = 64; column < problem.value_size; column += 64) {
    const bool first = lane_index() % 8 < 4;  // Of the two lanes that have this row.
    const void* out = problem.out.at<const Out>(strip.batch, strip.head, row) + column;
    const void* d_out = problem.d.out.at<const Element>(strip.batch, strip.head, row) + column;
    ptx::prefetch_to_l2(first ? out : d_out);
  }
}

// The main kernel takes its first jobs, and starts their loads, while this one still runs. So the
// first block lets it start only once the job counters are zero.
TW_DEVICE void clear_counters_and_start_next_grid(const Workspace& workspace) {
  if (blockIdx.x == 0) {
    if (threadIdx.x != 0) return;
    *workspace.next_key_block() = *workspace.next_query_block() = *workspace.next_value_block() = 0;
    __threadfence();
  }
  ptx::start_next_grid();
}

// A semaphore is not zeroed by the warp that takes its tile, because bad offsets can leave a tile
// with no such warp, and the main kernel would then wait on it for ever.
TW_DEVICE void clear_semaphores_and_unowned_rows(const Backward& pass) {
  const Writer writer = warps_of_first_blocks(kClearingBlocks);
  TW_NO_UNROLL
  for (std::int64_t i = writer.thread(); i < pass.workspace.semaphores(); i += writer.threads())
    pass.workspace.semaphore({})[i] = 0;
  UnownedRows<true>::clear_gradients(pass.problem, writer);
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
  const Sequence sequence = Sequence::of(problem, strip.batch);
  const Workspace::Place place{strip.batch, strip.head, sequence.query_rows.begin, strip.first_row};
  const int row = strip.first_row + lane_index() / 8 * 4 + lane_index() % 4;
  if (row < sequence.queries)
    prefetch_row<Element, Out>(problem, strip, sequence.query_rows.begin + row);
  const float dot = dot_rows<Element, Out>(problem, strip, sequence);
  const int row_in_tile = row & (workspace.tile_rows() - 1);
  RowTerms<float> terms;
  if (lane_index() % 8 < 4 && row - row_in_tile < sequence.query_rows.size()) {
    terms = RowTerms<float>::of<ptx::Math>(problem, sequence, strip.batch, strip.head, row, dot,
                                           pass.may_have_bias);
    const TermsAt stored = workspace.terms(place).from(row_in_tile);
    *stored.shifts = terms.shift;
    *stored.deltas = terms.delta;
    if (problem.dropout.threshold != 0) *stored.dropout_states = terms.dropout_state;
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

// Fetching this code takes as long as fetching its data, so the loads come first in it.
template <class Element, class Out>
__global__ void __launch_bounds__(kThreads)
    preprocess_kernel(const __grid_constant__ Backward pass) {
  clear_counters_and_start_next_grid(pass.workspace);
  if (const Strip strip = Strip::of_this_warp(pass); strip.exists)
    preprocess_strip<Element, Out>(pass, strip);
  if (blockIdx.x < kClearingBlocks) clear_semaphores_and_unowned_rows(pass);
}

struct PostprocessArguments {
  Backward pass;
  unsigned strip_blocks;  // The blocks after these sum the partial dK and dV.
};

template <class Element>
__global__ void __launch_bounds__(kThreads)
    postprocess_kernel(const __grid_constant__ PostprocessArguments arguments) {
  constexpr int kWidth = 64;
  const Backward& pass = arguments.pass;
  const TypedProblem<float>& problem = pass.problem;
  if (blockIdx.x >= arguments.strip_blocks) {
    ptx::wait_for_previous_grid();
    const int task =
        static_cast<int>((blockIdx.x - arguments.strip_blocks) * kThreads + threadIdx.x);
    if (task < pass.partials.tasks<kSummedColumns>(problem))
      pass.partials.sum<Element, kSummedColumns>(problem, task);
    return;
  }
  // Finding the strip reads only the call's inputs, so it comes before the wait.
  const Strip strip = Strip::of_this_warp(pass);
  const Interval rows = rows_owned(problem.packed_queries, strip.batch, problem.queries);
  const bool has_work =
      strip.exists && strip.first_row < rows.size() &&
      !pass.writes_dq_directly(rows_owned(problem.packed_keys, strip.batch, problem.keys));
  // One block always waits, so that the end of this kernel is the end of the main one too.
  const bool waits = (has_work && pass.contributions == 0) || blockIdx.x + 1 == gridDim.x;
  if (waits) ptx::wait_for_previous_grid();
  if (!has_work) return;

  const Workspace::Place place{strip.batch, strip.head, rows.begin, strip.first_row};
  const bool bulk = pass.reduction == DqReduction::kBulk;
  const unsigned* arrived = pass.workspace.semaphore(place);
  if (!waits && ptx::read_count(arrived) < pass.contributions) ptx::wait_for_previous_grid();
  const bool untouched = bulk && pass.contributions == 0 && *arrived == 0;
  const float* fragment = pass.workspace.dq_accumulator(place);
  for (int column = 0; column < problem.head_size; column += kWidth) {
    Accumulator<1, kWidth> d_queries{};
    TW_UNROLL
    for (int i = 0; i < kWidth / 2 && !untouched; i += 4, fragment += kFragmentFloats) {
      if (column + 2 * i >= problem.head_size) continue;
      const float* lane = fragment + lane_index();
      const float4 four = bulk ? reinterpret_cast<const float4*>(fragment)[lane_index()]
                               : float4{lane[0], lane[32], lane[64], lane[96]};
      d_queries.blocks[0][i] = four.x;
      d_queries.blocks[0][i + 1] = four.y;
      d_queries.blocks[0][i + 2] = four.z;
      d_queries.blocks[0][i + 3] = four.w;
    }
    d_queries.scale(problem.typed_scale);
    store_rows<Element>(d_queries, problem.d.type,
                        {problem.d.q, strip.batch, strip.head, rows, {column, problem.head_size}},
                        strip.first_row + lane_row());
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

using Function = void (*)(Backward);

// By whether q is bfloat16, and then by whether out is float32.
constexpr Function kPreprocessKernels[2][2]{
    {preprocess_kernel<Half, Half>, preprocess_kernel<Half, float>},
    {preprocess_kernel<BFloat16, BFloat16>, preprocess_kernel<BFloat16, float>}};
constexpr std::array kPostprocessKernels{postprocess_kernel<Half>, postprocess_kernel<BFloat16>};

}  // namespace

std::int64_t blocks_for_strips(const Problem& problem, const Launch& launch) {
  const Workspace workspace(problem, launch, DqReduction::kNone, nullptr);
  return ceil_div<std::int64_t>(problem.heads * workspace.padded_strips(), kWarps);
}

std::int64_t blocks_for_partials(const Problem& problem, const Launch& launch) {
  const SplitQWorkspace<float> partials(problem, launch.query_splits, nullptr);
  return ceil_div(partials.tasks<kSummedColumns>(problem), kThreads);
}

void launch_preprocess(const Backward& pass, std::int64_t blocks, void* stream) {
  const Problem& problem = pass.problem;
  launch_kernel(
      kPreprocessKernels[problem.type == DType::kBFloat16][problem.out_type == DType::kFloat32],
      pass, {blocks, kThreads}, stream);
}

void launch_postprocess(const Backward& pass, std::int64_t blocks, std::int64_t partial_blocks,
                        void* stream) {
  launch_kernel(
      kPostprocessKernels[pass.problem.type == DType::kBFloat16],
      {pass, static_cast<unsigned>(blocks - partial_blocks)},
      {.blocks = blocks, .threads = kThreads, .overlaps = pass.reduction == DqReduction::kBulk},
      stream);
}

void load_preprocess() {
  for (const auto& of_type : kPreprocessKernels) {
    for (const Function kernel : of_type) load_kernel(kernel);
  }
}

void load_postprocess() {
  for (const auto kernel : kPostprocessKernels) load_kernel(kernel);
}

void launch_sink_gradient(const Backward& pass, std::int64_t blocks, void* stream) {
  launch_kernel(sinks_kernel, pass, {blocks, kWarpSize}, stream);
}

void load_sink_gradient() { load_kernel(sinks_kernel); }

}  // namespace tw::cuda
