// The backward pass on AMD's matrix cores. Each row of a gradient is summed by two lanes in one
// order, so there are no atomics, no workgroup waits for another, and every run gives the same
// bits. The price is that S and dP are computed twice: this kernel runs for dQ, and then for dK and
// dV.
//
// A workgroup owns 128 rows of one side, (A0, A1), and tiles of the other, (X0, X1), stream past:
//
//                A0  A1    X0  X1     S        dP       sums 0 += X0^T dS   sums 1 += X1^T P
//   QueryOwner   Q   dO    K   V      K Q^T    V dO^T   dQ^T
//   KeyOwner     K   V     Q   dO     Q K^T    dO V^T   dK^T                dV^T
//
// As in the forward pass, P and dS stay in registers. The next tile is fetched during the second
// pair of products, when S and dP have been rounded and have left room for it.
#pragma once

#include <algorithm>
#include <type_traits>

#include "core/forward.hpp"
#include "hip/owners.cuh"
#include "hip/platform.hpp"
#include "hip/stream.cuh"

namespace tw::hip {

// The gradients that one launch computes.
enum class Target : std::uint8_t { kDq, kDkDv, kDk, kDv };

template <class ElementType, const BackwardTiles& kTiles, Target kTarget>
struct BackwardConfig {
  using Element = ElementType;
  using Owner = std::conditional_t<kTarget == Target::kDq, QueryOwner<Element, kTiles.modified>,
                                   KeyOwner<Element, kTiles.modified>>;
  static constexpr int kHeadSize = kTiles.head_size;

  // Which of the two sums it keeps, and so how many of S and dP it needs.
  static constexpr int kFirstSum = kTarget == Target::kDv ? 1 : 0;
  static constexpr int kSums = kTarget == Target::kDkDv ? 2 : 1;
  static constexpr int kOperands = kTarget == Target::kDv ? 1 : 2;

  // As many owned operands stay in registers as the sums and the main loop leave room for.
  static constexpr int kFixedRegisters = kSums * kHeadSize / 2 + 112;
  static constexpr int kOperandRegisters = kHeadSize / kStepDepth * sizeof(Matrix::Operand) / 4;
  static constexpr int kResident =
      smaller((Matrix::kRegisters - kFixedRegisters) / kOperandRegisters, kOperands);
  static constexpr int kWavesPerSimd =
      kFixedRegisters + kResident * kOperandRegisters <= 256 ? 2 : 1;

  struct Shared {
    SharedTile<kStreamedTile, kHeadSize> tiles[kOperands];
    SharedTile<kHeadSize, kStreamedTile> transposed[kSums];
    SharedTerms terms;
  };
  static_assert(sizeof(Shared) <= 64 << 10);
};

template <class Element, class Sums, class Owner>
TW_DEVICE void store_gradient(Sums& sums, const TypedProblem<float>& problem, const Owner& owner,
                              int tensor) {
  const OwnedShare& share = owner.share;
  const float gain = tensor == 0 ? problem.typed_scale : problem.dropout_gain;
  // A row with no gradient may still have summed 0 times another row's NaN.
  normalise(sums, PerRow<Sums>{owner.has_gradient() ? gain : 0});
  const int columns = tensor == 0 ? problem.head_size : problem.value_size;
  store_row<Element>(sums, Owner::result(problem, tensor), problem.d.type, share.index(),
                     share.row() < share.owned_rows.size() ? columns : 0);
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
  const OwnedShare& share = owner.share;
  if (share.first >= share.owned_rows.size()) return;
  owner.begin();

  const auto owned_row = [&](int tensor) TW_LAMBDA {
    return Owner::owned(problem, tensor)
        .template at<const Element>(share.batch, share.head, share.index().row);
  };
  const RowOperands<Element, kHeadSize, (Config::kResident > 0)> a0(
      owned_row(0), share.row_in_use() ? problem.head_size : 0);
  const RowOperands<Element, kHeadSize, (Config::kResident > 1)> a1(
      owned_row(1), share.row_in_use() ? problem.value_size : 0);
  const Interval wave_visits = owner.visited_by_wave();

  Accumulator<kHeadSize> sums[Config::kSums]{};
  for (int head = share.heads.begin; head < share.heads.end && !share.visited.empty(); ++head) {
    Stream<Config> stream(isa::reread(arguments).problem, share, head);
    stream.fetch();
    owner.fetch_terms(head, share.visited.begin);
    for (int first = share.visited.begin; first < share.visited.end; first += kStreamedTile) {
      const Interval tile{first, first + kStreamedTile};
      // Near a diagonal, a wave may have nothing to do with a tile but help to move it.
      const bool meets_tile = !tile.within(wave_visits).empty();
      Chunk factors[2][StreamedScores::kSteps]{};  // dS and P.

      stream.store(shared);
      owner.store_terms(shared.terms);
      isa::barrier();  // The tiles are whole.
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

      stream.fetch();
      owner.fetch_terms(head, tile.end);
      if (meets_tile) {
        TW_UNROLL
        for (int s = 0; s < Config::kSums; ++s) {
          const auto& factor = factors[Config::kFirstSum + s];
          shared.transposed[s].template multiply<Element>(
              [&](int step) TW_LAMBDA { return Matrix::to_operand(factor[step]); }, sums[s]);
        }
      }
      isa::barrier();  // Every wave has finished with them.
    }
  }

  TW_UNROLL
  for (int s = 0; s < Config::kSums; ++s) {
    store_gradient<Element>(sums[s], isa::reread(arguments).problem, owner, Config::kFirstSum + s);
  }
}

template <class Element, const BackwardTiles& kTiles, Target kTarget>
const void* backward_handle() {
  using Config = BackwardConfig<Element, kTiles, kTarget>;
  return isa::handle_of<BackwardArguments, backward_kernel<Config>>();
}

// An entry of the backend's table, which launches the kernel for each target in turn.
template <class Element, const BackwardTiles& kTiles, Target... kTargets>
Kernel backward_in_turn(const char* name) {
  return {.name = name,
          .pass = Pass::kBackward,
          .type = kDTypeOf<Element>,
          .modified = kTiles.modified,
          .head_size = kTiles.head_size,
          .value_size = kTiles.head_size,
          .query_tile = kOwnedTile,
          .key_tile = kOwnedTile,
          .shared_bytes = static_cast<int>(
              std::max({sizeof(typename BackwardConfig<Element, kTiles, kTargets>::Shared)...})),
          .blocks_per_processor = 1,
          .teraflops = 1,
          .load = [] { (load_function(backward_handle<Element, kTiles, kTargets>()), ...); },
          .launch =
              [](const Problem& problem, const Plan& plan, const Launch& launch) {
                const int workers = launch.device.processors;
                BackwardArguments arguments{TypedProblem<float>(problem),
                                            {problem, launch.workspace},
                                            {problem, kOwnedTile, workers},
                                            {problem, kOwnedTile, workers},
                                            0};
                (launch_in_slices(
                     backward_handle<Element, kTiles, kTargets>(), &arguments, arguments.first_tile,
                     kTargets == Target::kDq ? arguments.query_schedule.size() : plan.blocks,
                     kThreads, launch),
                 ...);
              }};
}

// Past head size 128, the sums for dK and dV together would fill a lane's registers.
template <class Element, const BackwardTiles& kTiles>
Kernel backward(const char* name) {
  using enum Target;
  if constexpr (kTiles.head_size <= 128) {
    return backward_in_turn<Element, kTiles, kDq, kDkDv>(name);
  } else {
    return backward_in_turn<Element, kTiles, kDq, kDk, kDv>(name);
  }
}

}  // namespace tw::hip
