// FlashAttention-2's forward pass on AMD's matrix cores, with register double buffering. A
// workgroup takes 128 queries, and a lane one of them.
//
// Both GEMMs are transposed: S^T = K Q^T, then O^T += V^T P^T. So the softmax state is a scalar in
// each lane, and the accumulator of one GEMM is already an operand of the next: P never leaves the
// registers. K and V alternate, and each is loaded while the other is multiplied:
//
//   matrix cores   |  S = Q K(j), softmax               |  O += P V(j)                 |
//   memory         |  V(j) -> registers -> LDS, as V^T  |  K(j+1) -> registers -> LDS  |
//
// With one buffer for each, the barrier that publishes one tile also frees the other's buffer.
//
// The kernels with score modifiers also follow page tables and block masks, and decode with GQA
// packing and split-KV. The plain ones have no registers to spare for those.
#pragma once

#include <array>

#include "core/forward.hpp"
#include "hip/key_stream.cuh"
#include "hip/platform.hpp"
#include "hip/rows.cuh"
#include "hip/stages.hpp"

namespace tw::hip {

template <class ElementType, const ForwardPolicy& kPolicy>
struct ForwardConfig {
  using Element = ElementType;
  static constexpr bool kModified = kPolicy.modified;
  static constexpr int kHeadSize = kPolicy.head_size;
  static constexpr int kKeyTile = kPolicy.key_tile;
  static constexpr int kWavesPerSimd = kPolicy.waves_per_simd;

  // Q stays in registers if, with the output, it leaves a third of them for everything else.
  static constexpr int kQueryRegisters = kHeadSize / kStepDepth * sizeof(Matrix::Operand) / 4;
  static constexpr bool kQueryResident =
      kQueryRegisters + kHeadSize / 2 <= Matrix::kRegisters * 2 / 3;

  struct Shared {
    SharedTile<kKeyTile, kHeadSize> k;
    SharedTile<kHeadSize, kKeyTile> v_transposed;
  };
  static_assert(sizeof(Shared) == 32 << 10);
  static_assert(kThreads / Matrix::kLanes * Matrix::kSize == kQueryTile);
};

// A KV split's row goes to the workspace unnormalised, and combine.hip finishes it.
template <class Element, class Output, class State, class Job>
TW_DEVICE void store_results(Output& output, const State& state, const ForwardArguments& arguments,
                             const Job& job, TileCoord at) {
  const TypedProblem<float>& problem = arguments.problem;
  const Sequence& sequence = job.sequence;
  if (job.split == Job::kUnsplit) {
    normalise(output, state.finish(problem, sequence, at, Matrix::half() == 0));
    return store_row<Element>(output, problem.out, problem.out_type,
                              {at.batch, at.head, sequence.query_rows.begin + at.row},
                              at.row < sequence.query_rows.size() ? problem.value_size : 0);
  }
  const PartialState<float> partial = state.partial_state(0);
  if (at.row >= sequence.queries) return;
  const SplitKvWorkspace<float>& partials = arguments.partials;
  const GqaRow row{at.row, at.head};
  if (Matrix::half() == 0) partials.of(at.batch, row).state(job.split) = partial;
  store_row(output, partials.of(at.batch, row).output(job.split), problem.value_size);
}

template <class Config>
TW_KERNEL(kThreads, Config::kWavesPerSimd)
void forward_kernel(const ForwardArguments arguments) {
  using Element = typename Config::Element;
  using Scores = Accumulator<Config::kKeyTile>;
  using Output = Accumulator<Config::kHeadSize>;

  auto& shared = isa::shared<typename Config::Shared>();
  const TypedProblem<float>& problem = arguments.problem;
  const Job<Config::kModified> job(arguments);
  if (job.idle) return;
  const Sequence& sequence = job.sequence;
  const auto cells = [&]() TW_LAMBDA {
    if constexpr (!Config::kModified) return SeenCells{};
    const CellMap& map = problem.cells;
    return map.seen_by(kCellRows, map.mask_of(job.batch, job.coord(0).head),
                       job.queries(0, kQueryTile));
  };
  const Interval keys = cells().trim(sequence.keys_seen_by_any(job.queries(0, kQueryTile)));
  auto walk =
      TileWalk<Config::kKeyTile>::over(keys, cells() ? smaller(Config::kKeyTile, kCellSide) : 1);

  const int wave_row = Matrix::index() * Matrix::kSize;
  const Interval wave_keys = sequence.keys_seen_by_any(job.queries(wave_row, Matrix::kSize));
  const Interval unmasked = sequence.keys_seen_by_all(job.queries(wave_row, Matrix::kSize));
  TileCoord at = job.coord(wave_row + Matrix::b_row());

  KeyStream<Config> stream(arguments, job, keys, StreamedTile::of(walk, keys, cells()));
  stream.fetch_k();
  const RowOperands<Element, Config::kHeadSize, Config::kQueryResident> q(
      problem.q.at<const Element>(at.batch, at.head, sequence.query_rows.begin + at.row),
      at.row < sequence.queries ? problem.head_size : 0);

  RowState<Element, Scores, Config::kModified> state;
  Output output{};
  for (auto next = walk; !walk.done(); walk = next) {
    // Near a diagonal, a wave may have nothing to do with a tile but help to load it.
    const bool sees_tile = !walk.span().within(wave_keys).empty();
    Chunk weights[Scores::kSteps]{};

    stream.k.store(shared.k);
    isa::barrier();  // K has landed, and every wave has finished with the last V.
    next.advance(cells());
    stream.fetch_v(StreamedTile::of(next, keys, cells()));
    if (sees_tile) {
      Scores scores{};
      shared.k.template multiply<Element>(q, scores);
      at.key = walk.first() + Scores::first_column();
      typename decltype(state)::Update update;
      state.template softmax_step<Config::kModified>(scores, problem, sequence, walk.tile(unmasked),
                                                     at, update);
      if (TW_RARELY(update.rescales))
        output.template rescale<Config::kWavesPerSimd == 1>(update.rescale[0]);
      // A NaN that quick rounding loses is already in the row's sum.
      TW_UNROLL
      for (int step = 0; step < Scores::kSteps; ++step) {
        weights[step] = scores.template rounded<Element, Rounding::kQuick>(step);
      }
    }

    stream.v.store_transposed(shared.v_transposed);
    isa::barrier();  // V has landed, and every wave has finished with K.
    stream.fetch_k();
    if (sees_tile) {
      shared.v_transposed.template multiply<Element>(
          [&](int step) TW_LAMBDA { return Matrix::to_operand(weights[step]); }, output);
    }
  }

  store_results<Element>(output, state, isa::reread(arguments), job, at);
}

// An entry of the backend's table. Were it a constant, clang would compile it for the device too.
template <class Element, const ForwardPolicy& kPolicy>
Kernel forward(const char* name) {
  using Config = ForwardConfig<Element, kPolicy>;
  constexpr auto kHandle = isa::handle_of<ForwardArguments, forward_kernel<Config>>;
  static const Stage kMainLoop{
      .enqueue =
          [](const Problem& problem, const Launch& launch, const LaunchContext& context) {
            ForwardArguments arguments(problem, launch, context);
            launch_in_slices(kHandle(), &arguments, arguments.first_workgroup, launch.blocks,
                             kThreads, context.device, context.stream);
          },
      .load = [] { load_function(kHandle()); }};
  static const std::array kStages{&kMainLoop, combine_stage()};
  return {.name = name,
          .type = kDTypeOf<Element>,
          .features = kPrefill | kSameTypeCache |
                      (kPolicy.modified ? kDecode | kPagedCache | kBlockMasks : 0),
          .modifiers = general_if(kPolicy.modified),
          .head_size = kPolicy.head_size,
          .value_size = kPolicy.head_size,
          .query_tile = kQueryTile,
          .key_tile = kPolicy.key_tile,
          .shared_bytes = sizeof(typename Config::Shared),
          .blocks_per_sm = 2,
          .teraflops = 1,  // Unknown. With all rates equal, the smallest head size that fits wins.
          .stages = kStages};
}

}  // namespace tw::hip
