// The kernel that gathers the pieces of cut sequences, and the launch of both.
#pragma once

#include "cuda/common/decode_block.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/ptx/barrier.cuh"

namespace tw::cuda {

// A warp for each row. Its time is all latency, so each lane asks for a whole run of pieces at
// once.
template <class Config>
__global__ void __launch_bounds__(kDecodeThreads)
    gather_kernel(const __grid_constant__ DecodeArguments arguments) {
  const TypedProblem<float>& problem = arguments.problem;
  const DecodeGrid& grid = arguments.grid;
  const unsigned index = blockIdx.x * kDecodeWarps + threadIdx.x / kWarpSize;
  const unsigned heads = problem.heads;
  const unsigned tokens = grid.tokens;
  const auto batch = static_cast<int>(index / heads / tokens);
  const FoldedRow row{static_cast<int>(index / heads % tokens), static_cast<int>(index % heads)};
  const Sequence sequence = batch < problem.batch ? Sequence::of(problem, batch) : Sequence{};
  const int pieces = grid.pieces.count(sequence.keys);
  // Even if it has nothing to gather, since the stream takes this grid's end for the end of both.
  if constexpr (Config::Chip::kOverlapsGrids) ptx::wait_for_previous_grid();
  if (pieces == 1 || row.token >= sequence.queries || sequence.queries > grid.tokens) return;

  constexpr int kRun = 16;
  const Share<float> nothing{-kInfinity<float>, 0};
  for (int first_column = 0; first_column < problem.value_size; first_column += 4 * kWarpSize) {
    const int column = smaller(first_column + 4 * lane_index(), problem.value_size - 4);
    Share<float> whole = nothing;
    float4 sum{};
    for (int first = 0; first < pieces; first += kRun) {
      Share<float> shares[kRun + 1];
      float4 outputs[kRun + 1];
      TW_UNROLL
      for (int i = 0; i < kRun; ++i) {
        const bool used = first + i < pieces;
        shares[i] = used ? grid.partials.share(batch, row, first + i) : nothing;
        outputs[i] = used ? *reinterpret_cast<const float4*>(
                                grid.partials.output(batch, row, first + i) + column)
                          : float4{};
      }
      shares[kRun] = whole;
      outputs[kRun] = sum;
      sum = {};
      whole = gather_shares<ptx::Math>(
          kRun + 1, problem.scales.softmax, [&](int i) TW_LAMBDA { return shares[i]; },
          [&](int i, float weight) TW_LAMBDA {
            sum = {sum.x + weight * outputs[i].x, sum.y + weight * outputs[i].y,
                   sum.z + weight * outputs[i].z, sum.w + weight * outputs[i].w};
          });
    }
    const int own_column = first_column + 4 * lane_index();
    const float factor =
        finish_gathered<ptx::Math>(whole, problem, sequence, batch, row, own_column == 0);
    if (own_column == column)
      store_scaled<typename Config::Element>(problem, sequence, batch, row, column, sum, factor);
  }
}

template <class Config, void (*kFunction)(DecodeArguments)>
void launch_decode(const Problem& problem, const Plan& plan, const Launch& launch) {
  constexpr int kSharedBytes = sizeof(typename Config::Shared);
  DecodeArguments arguments{.problem = TypedProblem<float>(problem)};
  if (plan.decoder == nullptr) {
    arguments.schedule = {problem, kDecodeRows,
                          launch.device.processors * Config::kBlocksPerProcessor};
    return launch_kernel(kFunction, arguments, {plan.blocks, kDecodeThreads, kSharedBytes},
                         launch.stream);
  }
  const DecodeGrid& grid =
      arguments.grid = {problem, *plan.decoder, launch.device, launch.workspace};
  launch_kernel(kFunction, arguments, {grid.blocks(), kDecodeThreads, kSharedBytes}, launch.stream);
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
