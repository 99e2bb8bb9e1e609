// The forward pass on AMD's matrix cores. A workgroup takes 128 queries, and a lane one of them.
//
// Both products are transposed: S^T = K Q^T, then O^T += V^T P^T. So the softmax state is a scalar
// in each lane, and the sums of one product are already an operand of the next: P never leaves the
// registers. K and V take turns, and each travels while the other is multiplied:
//
//   matrix cores   |  S = Q K(j), softmax               |  O += P V(j)                 |
//   memory         |  V(j) -> registers -> LDS, as V^T  |  K(j+1) -> registers -> LDS  |
//
// With one buffer for each, the barrier that publishes one tile also frees the other's buffer.
//
// The kernels that take modified scores also follow page tables and decode. The plain ones have no
// registers to spare for either.
#pragma once

#include "core/forward.hpp"
#include "hip/key_stream.cuh"
#include "hip/platform.hpp"
#include "hip/rows.cuh"

namespace tw::hip {

template <class ElementType, const Tiles& kTiles>
struct ForwardConfig {
  using Element = ElementType;
  static constexpr bool kModified = kTiles.modified;
  static constexpr int kHeadSize = kTiles.head_size;
  static constexpr int kKeyTile = kTiles.key_tile;
  static constexpr int kWavesPerSimd = kTiles.waves_per_simd;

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

// A row of a cut sequence goes to the workspace, not yet normalised, and gather.hip finishes it.
template <class Element, class Output, class State, class Job>
TW_DEVICE void store_results(Output& output, const State& state, const ForwardArguments& arguments,
                             const Job& job, Corner at) {
  const TypedProblem<float>& problem = arguments.problem;
  const Sequence& sequence = job.sequence;
  if (job.piece == Job::kWhole) {
    normalise(output, state.finish(problem, sequence, at, Matrix::half() == 0));
    return store_row<Element>(output, problem.out, problem.out_type,
                              {at.batch, at.head, sequence.query_rows.begin + at.row},
                              at.row < sequence.query_rows.size() ? problem.value_size : 0);
  }
  const Share<float> share = state.share(0);
  if (at.row >= sequence.queries) return;
  const Partials<float>& partials = arguments.decoding.partials;
  const FoldedRow row{at.row, at.head};
  if (Matrix::half() == 0) partials.share(at.batch, row, job.piece) = share;
  store_row(output, partials.output(at.batch, row, job.piece), problem.value_size);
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
  const Interval keys = sequence.keys_seen_by_any(job.queries(0, kQueryTile));

  const int wave_row = Matrix::index() * Matrix::kSize;
  const Interval wave_keys = sequence.keys_seen_by_any(job.queries(wave_row, Matrix::kSize));
  const Interval unmasked = sequence.keys_seen_by_all(job.queries(wave_row, Matrix::kSize));
  Corner at = job.corner(wave_row + Matrix::b_row());

  KeyStream<Config> stream(arguments, job, keys);
  stream.fetch_k();
  const RowOperands<Element, Config::kHeadSize, Config::kQueryResident> q(
      problem.q.at<const Element>(at.batch, at.head, sequence.query_rows.begin + at.row),
      at.row < sequence.queries ? problem.head_size : 0);

  RowState<Element, Scores, Config::kModified> state;
  Output output{};
  for (int first_key = keys.begin; first_key < keys.end; first_key += Config::kKeyTile) {
    const Interval tile{first_key, first_key + Config::kKeyTile};
    // Near a diagonal, a wave may have nothing to do with a tile but help to move it.
    const bool sees_tile = !tile.within(wave_keys).empty();
    Chunk weights[Scores::kSteps]{};

    stream.k.store(shared.k);
    isa::barrier();  // K is whole, and every wave has finished with the last V.
    stream.fetch_v(tile.end);
    if (sees_tile) {
      Scores scores{};
      shared.k.template multiply<Element>(q, scores);
      at.key = first_key + Scores::first_column();
      PerRow<Scores> rescale;
      if (TW_RARELY(state.weigh(scores, problem, sequence, tile, unmasked, at, rescale))) {
        output.template rescale<Config::kWavesPerSimd == 1>(rescale[0]);
      }
      // A NaN that quick rounding loses is already in the row's sum.
      TW_UNROLL
      for (int step = 0; step < Scores::kSteps; ++step) {
        weights[step] = scores.template rounded<Element, Rounding::kQuick>(step);
      }
    }

    stream.v.store_transposed(shared.v_transposed);
    isa::barrier();  // V is whole, and every wave has finished with K.
    stream.fetch_k();
    if (sees_tile) {
      shared.v_transposed.template multiply<Element>(
          [&](int step) TW_LAMBDA { return Matrix::to_operand(weights[step]); }, output);
    }
  }

  store_results<Element>(output, state, isa::reread(arguments), job, at);
}

// An entry of the backend's table. Were it a constant, clang would compile it for the device too.
template <class Element, const Tiles& kTiles>
Kernel forward(const char* name) {
  using Config = ForwardConfig<Element, kTiles>;
  constexpr auto kHandle = isa::handle_of<ForwardArguments, forward_kernel<Config>>;
  return {.name = name,
          .type = kDTypeOf<Element>,
          .modified = kTiles.modified,
          .paged = kTiles.modified,
          .head_size = kTiles.head_size,
          .value_size = kTiles.head_size,
          .query_tile = kQueryTile,
          .key_tile = kTiles.key_tile,
          .shared_bytes = sizeof(typename Config::Shared),
          .blocks_per_processor = 1,
          .teraflops = 1,  // Unknown. With all rates equal, the smallest head size that fits wins.
          .load = [] { load_function(kHandle()); },
          .launch =
              [](const Problem& problem, const Plan& plan, const Launch& launch) {
                ForwardArguments arguments(problem, plan, launch);
                launch_in_slices(kHandle(), &arguments, arguments.first_workgroup, plan.blocks,
                                 kThreads, launch);
              }};
}

}  // namespace tw::hip
