// The kernel that gathers the pieces of cut sequences, and the launch of both.
#pragma once

#include "cuda/common/decode_block.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/ptx/barrier.cuh"

namespace tw::cuda {

template <class Combine>
TW_DEVICE float across_warp(float x, Combine combine) {
  TW_UNROLL
  for (int bit = 1; bit < kWarpSize; bit *= 2) x = combine(x, __shfl_xor_sync(kWholeWarp, x, bit));
  return x;
}

// A warp for each row. Its time is all latency, so it asks for a whole run of pieces at once, and
// its lanes work out their weights side by side.
template <class Config>
__global__ void __launch_bounds__(kDecodeThreads, 3)
    gather_kernel(const __grid_constant__ DecodeArguments arguments) {
  const TypedProblem<float>& problem = arguments.problem;
  const DecodeGrid& grid = arguments.grid;
  const unsigned index =
      blockIdx.x * kDecodeWarps + uniform(static_cast<int>(threadIdx.x / kWarpSize));
  const unsigned heads = problem.heads;
  const unsigned tokens = grid.tokens;
  const auto batch = static_cast<int>(index / heads / tokens);
  const FoldedRow row{static_cast<int>(index / heads % tokens), static_cast<int>(index % heads)};
  const Sequence sequence = batch < problem.batch ? Sequence::of(problem, batch) : Sequence{};
  const int pieces = grid.pieces.count(sequence.keys);
  const bool is_cut = pieces > 1 && row.token < sequence.queries && sequence.queries <= grid.tokens;
  // One block has to wait in any case, since the stream takes this grid's end for the end of both.
  if (!is_cut && index != 0) return;
  const float* output = grid.partials.output(batch, row, 0);
  if constexpr (Config::Chip::kOverlapsGrids) ptx::wait_for_previous_grid();
  if (!is_cut) return;

  using Row = SpreadRow<Config::kHeadSize>;
  constexpr int kAtOnce = kWarpSize / Row::kRuns;
  constexpr Share<float> kNothing{-kInfinity<float>, 0};
  Share<float> whole = kNothing;
  Row sum{};
#pragma unroll 1
  for (int first = 0; first < pieces; first += kAtOnce) {
    const int count = smaller(pieces - first, kAtOnce);
    const Share<float> own =
        lane_index() < count ? grid.partials.share(batch, row, first + lane_index()) : kNothing;
    Row outputs[kAtOnce];
    TW_UNROLL
    for (int i = 0; i < kAtOnce; ++i, output += grid.partials.stride())
      outputs[i] = Row::load(output, i < count ? problem.value_size : 0);
    __syncwarp();  // Or ptxas would save registers by sinking each load to its use.

    const float top = across_warp(ptx::Math::max(own.reference, whole.reference), ptx::Math::max);
    const float earlier = weight_of<ptx::Math>(whole, top, problem.scales.softmax);
    const float weight = weight_of<ptx::Math>(own, top, problem.scales.softmax);
    whole = {top,
             earlier * whole.sum +
                 across_warp(weight * own.sum, [](float a, float b) TW_LAMBDA { return a + b; })};
    Row next{};
    next.add(earlier, sum);
    TW_UNROLL
    for (int i = 0; i < kAtOnce; ++i) next.add(__shfl_sync(kWholeWarp, weight, i), outputs[i]);
    sum = next;
  }
  sum.template finish<typename Config::Element>(whole, problem, sequence, batch, row);
}

template <class Config, void (*kFunction)(DecodeArguments)>
void launch_decode(const Problem& problem, const Plan& plan, const Launch& launch) {
  constexpr int kSharedBytes = sizeof(typename Config::Shared);
  DecodeArguments arguments{.problem = TypedProblem<float>(problem),
                            .page_size = Divisor(problem.paging.page_size)};
  if (plan.decoder == nullptr) {
    arguments.schedule = {problem, kDecodeRows,
                          launch.device.processors * Config::kBlocksPerProcessor};
    return launch_kernel(kFunction, arguments, {plan.blocks, kDecodeThreads, kSharedBytes},
                         launch.stream);
  }
  const DecodeGrid& grid =
      arguments.grid = {problem, *plan.decoder, launch.device, launch.workspace};
  launch_kernel(kFunction, arguments, {grid.blocks, kDecodeThreads, kSharedBytes}, launch.stream);
  if (grid.pieces.most() == 1) return;
  launch_kernel(gather_kernel<Config>, arguments,
                {ceil_div<std::int64_t>(grid.rows, kDecodeWarps), kDecodeThreads, 0,
                 Config::Chip::kOverlapsGrids},
                launch.stream);
}

template <class Config, void (*kFunction)(DecodeArguments)>
constexpr Kernel decode_entry(const char* name) {
  constexpr int kSharedBytes = sizeof(typename Config::Shared);
  return {.name = name,
          .type = kDTypeOf<typename Config::Element>,
          .modified = true,
          .paged = true,
          .fp8_cache = Config::kFloat8,
          .decodes = true,
          .clears_unowned = true,
          .head_size = Config::kHeadSize,
          .value_size = Config::kHeadSize,
          .query_tile = kDecodeRows,
          .key_tile = Config::kKeyTile,
          .shared_bytes = kSharedBytes,
          .blocks_per_processor = Config::kBlocksPerProcessor,
          .teraflops = 1,
          .load =
              [] {
                load_kernel(kFunction, kSharedBytes);
                load_kernel(gather_kernel<Config>);
              },
          .launch = launch_decode<Config, kFunction>};
}

}  // namespace tw::cuda
