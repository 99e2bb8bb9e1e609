// The backward pass on AMD's matrix cores, as separate kernels for dQ and for dK and dV. Each row
// of a gradient is summed by two lanes in one order, so there are no atomics, no workgroup waits
// for another, and every run gives the same bits. The price is that S and dP are computed twice.
//
// A workgroup owns 128 rows of one side, (A0, A1), and tiles of the other, (X0, X1), stream past:
//
//                A0  A1    X0  X1     S        dP       += X0^T dS   += X1^T P
//   QueryOwner   Q   dO    K   V      K Q^T    V dO^T   dQ^T
//   KeyOwner     K   V     Q   dO     Q K^T    dO V^T   dK^T         dV^T
//
// As in the forward pass, P and dS stay in registers. The next tile is fetched during the second
// pair of GEMMs, when S and dP have been rounded and have freed registers for it.
#pragma once

#include <algorithm>
#include <array>
#include <type_traits>

#include "core/forward.hpp"
#include "hip/owners.cuh"
#include "hip/platform.hpp"
#include "hip/stages.hpp"
#include "hip/stream.cuh"

namespace tw::hip {

// The gradients that one launch computes.
enum class Target : std::uint8_t { kDq, kDkDv, kDk, kDv };

template <class ElementType, const BackwardPolicy& kPolicy, Target kTarget>
struct BackwardConfig {
  using Element = ElementType;
  using Owner = std::conditional_t<kTarget == Target::kDq, QueryOwner<Element, kPolicy.modified>,
                                   KeyOwner<Element, kPolicy.modified>>;
  static constexpr int kHeadSize = kPolicy.head_size;
  static constexpr bool kSparse = kPolicy.modified;  // Whether it takes block masks.

  // Which of the two gradients it accumulates, and so how many of S and dP it needs.
  static constexpr int kFirstGradient = kTarget == Target::kDv ? 1 : 0;
  static constexpr int kGradients = kTarget == Target::kDkDv ? 2 : 1;
  static constexpr int kOperands = kTarget == Target::kDv ? 1 : 2;

  // As many owned operands stay in registers as the accumulators and the main loop allow.
  static constexpr int kFixedRegisters = kGradients * kHeadSize / 2 + 112;
  static constexpr int kOperandRegisters = kHeadSize / kStepDepth * sizeof(Matrix::Operand) / 4;
  static constexpr int kResident =
      smaller((Matrix::kRegisters - kFixedRegisters) / kOperandRegisters, kOperands);
  static constexpr int kWavesPerSimd =
      kFixedRegisters + kResident * kOperandRegisters <= 256 ? 2 : 1;

  struct Shared {
    SharedTile<kStreamedTile, kHeadSize> tiles[kOperands];
    SharedTile<kHeadSize, kStreamedTile> transposed[kGradients];
    SharedTerms terms;
  };
  static_assert(sizeof(Shared) <= 64 << 10);
};

template <class Element, class Gradient, class Owner>
TW_DEVICE void store_gradient(Gradient& gradient, const TypedProblem<float>& problem,
                              const Owner& owner, int tensor) {
  const OwnedBlock& block = owner.block;
  const float gain = tensor == 0 ? problem.typed_scale : problem.dropout_gain;
  // A row with no gradient may still have summed 0 times another row's NaN.
  normalise(gradient,
            OutputScales<Gradient>{{owner.has_gradient() ? gain : 0}, {!owner.has_gradient()}});
  const int columns = tensor == 0 ? problem.head_size : problem.value_size;
  store_row<Element>(gradient, Owner::result(problem, tensor), problem.d.type,
                     {block.batch, block.result_head, block.index().row},
                     block.row() < block.owned_rows.size() ? columns : 0);
}

template <class Config>
TW_KERNEL(kThreads, Config::kWavesPerSimd)
void backward_kernel(const BackwardArguments arguments) {
  using Element = typename Config::Element;
  using Owner = typename Config::Owner;
  constexpr int kHeadSize = Config::kHeadSize;

  auto& shared = isa::shared<typename Config::Shared>();
  const TypedProblem<float>& problem = arguments.problem;
  Owner owner(arguments);
  const OwnedBlock& block = owner.block;
  if (block.first >= block.owned_rows.size()) return;
  owner.begin();

  const auto owned_row = [&](int tensor) TW_LAMBDA {
    return Owner::owned(problem, tensor)
        .template at<const Element>(block.batch, block.head, block.index().row);
  };
  const RowOperands<Element, kHeadSize, (Config::kResident > 0)> a0(
      owned_row(0), block.row_in_use() ? problem.head_size : 0);
  const RowOperands<Element, kHeadSize, (Config::kResident > 1)> a1(
      owned_row(1), block.row_in_use() ? problem.value_size : 0);
  const Interval wave_visits = owner.visited_by_wave();

  Accumulator<kHeadSize> accumulators[Config::kGradients]{};
  for (int head = block.heads.begin; head < block.heads.end && !block.visited.empty(); ++head) {
    const auto cells = [&]() TW_LAMBDA {
      return Config::kSparse ? owner.cells_seen(head) : SeenCells{};
    };
    // Its tiles start where they would without a block mask, as do the splits.
    auto walk = TileWalk<kStreamedTile>::over(cells().trim_end(block.visited));
    if (Config::kSparse && !walk.done() && cells().trim_begin(walk.span()).empty())
      walk.advance(cells());
    if (walk.done()) continue;
    Stream<Config> stream(isa::reread(arguments).problem, block, head);
    stream.fetch(StreamedTile::of(walk, block.visited, cells()));
    owner.fetch_terms(head, walk.first());
    while (!walk.done()) {
      const Interval tile = walk.span();
      // Near a diagonal, a wave may have nothing to do with a tile but help to load it.
      const bool meets_tile = !tile.within(wave_visits).empty();
      Chunk factors[2][StreamedScores::kSteps]{};  // dS and P.

      stream.store(shared);
      owner.store_terms(shared.terms);
      isa::barrier();  // The tiles have landed.
      if (meets_tile) {
        StreamedScores scores{};
        StreamedScores gradients{};
        shared.tiles[0].template multiply<Element>(a0, scores);
        scores.settle();
        if constexpr (Config::kOperands == 2) {
          shared.tiles[1].template multiply<Element>(a1, gradients);
          gradients.settle();
        }
        owner.differentiate(scores, gradients, shared.terms, head, tile);
        TW_UNROLL
        for (int step = 0; step < StreamedScores::kSteps; ++step) {
          factors[0][step] = gradients.rounded<Element, Rounding::kNearestAway>(step);
          factors[1][step] = scores.rounded<Element, Rounding::kNearestAway>(step);
        }
      }

      walk.advance(cells());
      stream.fetch(StreamedTile::of(walk, block.visited, cells()));
      owner.fetch_terms(head, walk.first());
      if (meets_tile) {
        TW_UNROLL
        for (int s = 0; s < Config::kGradients; ++s) {
          const auto& factor = factors[Config::kFirstGradient + s];
          shared.transposed[s].template multiply<Element>(
              [&](int step) TW_LAMBDA { return Matrix::to_operand(factor[step]); },
              accumulators[s]);
        }
      }
      isa::barrier();  // Every wave has finished with the tiles.
    }
  }

  TW_UNROLL
  for (int s = 0; s < Config::kGradients; ++s) {
    store_gradient<Element>(accumulators[s], isa::reread(arguments).problem, owner,
                            Config::kFirstGradient + s);
  }
}

template <class Element, const BackwardPolicy& kPolicy, Target kTarget>
const Stage* backward_stage(const char* name) {
  using Config = BackwardConfig<Element, kPolicy, kTarget>;
  constexpr auto kHandle = isa::handle_of<BackwardArguments, backward_kernel<Config>>;
  static const Stage kStage{
      .name = name,
      .blocks =
          [](const Problem& problem, const Launch& launch) {
            return kTarget == Target::kDq ? QueryScheduler<unsigned>::count(problem, kOwnedTile)
                                          : launch.blocks;
          },
      .enqueue =
          [](const Problem& problem, const Launch& launch, const LaunchContext& context) {
            const auto partials = partials_after_terms(problem, launch, context.workspace);
            BackwardArguments arguments{
                TypedProblem<float>(kTarget == Target::kDq ? problem
                                                           : partials.writing_partials(problem)),
                {problem, context.workspace},
                query_scheduler(problem, launch, kOwnedTile),
                key_scheduler(problem, launch, kOwnedTile),
                launch.query_splits,
                0};
            launch_in_slices(kHandle(), &arguments, arguments.first_tile, launch.blocks, kThreads,
                             context.device, context.stream);
          },
      .load = [] { load_function(kHandle()); }};
  return &kStage;
}

// An entry of the backend's table, with a launch for each target. That of dK is the main one.
template <class Element, const BackwardPolicy& kPolicy, Target... kTargets>
Kernel backward_entry(const char* name) {
  constexpr auto kNameOf = [](Target target) -> const char* {
    if (target == Target::kDq) return "backward_dq";
    return target == Target::kDv ? "backward_dv" : nullptr;
  };
  static const std::array kStages{backward_stage<Element, kPolicy, kTargets>(kNameOf(kTargets))...,
                                  split_q_sum_stage(), bias_gradient_stage(),
                                  sink_gradient_stage()};
  return {.name = name,
          .pass = Pass::kBackward,
          .type = kDTypeOf<Element>,
          .features = kPrefill | kSplitQ | kSameTypeCache | (kPolicy.modified ? kBlockMasks : 0),
          .modifiers = general_if(kPolicy.modified),
          .head_size = kPolicy.head_size,
          .value_size = kPolicy.head_size,
          .query_tile = kOwnedTile,
          .key_tile = kOwnedTile,
          .shared_bytes = static_cast<int>(
              std::max({sizeof(typename BackwardConfig<Element, kPolicy, kTargets>::Shared)...})),
          .stages = kStages,
          .workspace_bytes = [](const Problem& problem, const Launch& launch) {
            return TermsTable::bytes(problem) +
                   static_cast<std::size_t>(
                       SplitQWorkspace<float>::bytes(problem, launch.query_splits.count()));
          }};
}

// Past head size 128, the accumulators of dK and dV together would fill a lane's registers.
template <class Element, const BackwardPolicy& kPolicy>
Kernel backward(const char* name) {
  using enum Target;
  if constexpr (kPolicy.head_size <= 128) {
    return backward_entry<Element, kPolicy, kDq, kDkDv>(name);
  } else {
    return backward_entry<Element, kPolicy, kDq, kDk, kDv>(name);
  }
}

}  // namespace tw::hip
