// The common algorithm's kernels on a GPU, for one launcher and one type.
#pragma once

#include <array>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include "kokkos/algorithm/entry.hpp"
#include "kokkos/gpu/matrix_gradient_tiles.hpp"
#include "kokkos/gpu/matrix_tiles.hpp"
#include "kokkos/gpu/register_gradient_tiles.hpp"
#include "kokkos/gpu/register_tiles.hpp"
#include "kokkos/gpu/shapes.hpp"
#include "kokkos/gpu/work.hpp"

namespace tw::kokkos {

// Or the last, if none does.
template <class First, class... Others>
struct FirstFit {
  using Type = std::conditional_t<First::kFits, First, typename FirstFit<Others...>::Type>;
};
template <class Last>
struct FirstFit<Last> {
  using Type = Last;
};
template <class... Tiles>
using FirstThatFits = typename FirstFit<Tiles...>::Type;

template <class Launcher, class Element>
class GpuTable {
 public:
  // The portable form, for fp64 and for cards whose matrix cores lack bf16.
  static KernelTable on_ordinary_cores() {
    static const Table kTable({forward<RegisterTiles<Element, Team, Lanes, 8, 64>, 64>(),
                               forward<RegisterTiles<Element, Team, Lanes, 8, 128>, kLargestHead>(),
                               decode<RegisterTiles<Element, Team, Lanes, 16, 128, 1>>(),
                               backward<Ordinary, Ordinary, kLargestHead>()});
    return kTable.entries();
  }

  template <MatrixUnit Unit>
  static KernelTable on_matrix_cores() {
    static const Table kTable(matrix_kernels<Unit>(typename MatrixForms<sizeof(Element)>::All()));
    return kTable.entries();
  }

 private:
  using Team = typename Launcher::Team;
  using Lanes = typename Launcher::Lanes;
  using Ordinary = RegisterGradientTiles<Element, Team, Lanes>;

  template <int kHead>
  static constexpr bool kMustFit =
      kHead == kLargestHead || Launcher::kScratchBytes >= kScratchForEveryForm;

  // Keeps some kernels. Those of bf16 also take fp8 queries, and widen them.
  class Table {
   public:
    explicit Table(const std::vector<Kernel>& kernels) : kernels_(kernels) {
      for (Kernel kernel : kernels) {
        kernel.type = DType::kFloat8E4M3;
        if (std::is_same_v<Element, BFloat16> && kernel.pass == Pass::kForward)
          kernels_.push_back(kernel);
      }
      entries_.reserve(kernels_.size());
      for (const Kernel& kernel : kernels_) entries_.push_back(&kernel);
    }

    [[nodiscard]] KernelTable entries() const { return entries_; }

   private:
    std::vector<Kernel> kernels_;
    std::vector<const Kernel*> entries_;
  };

  template <class Unit, class... Forms>
  static std::vector<Kernel> matrix_kernels(std::tuple<Forms...> /*forms*/) {
    using Decode = MatrixTiles<Unit, Element, Launcher, MatrixForms<sizeof(Element)>::kDecode>;
    static_assert(Decode::kFits);
    std::vector<Kernel> kernels{decode<Decode>()};
    (add<Unit>(kernels, Forms()), ...);
    return kernels;
  }

  template <class Unit, int kHead, const MatrixShape&... kShapes>
  static void add(std::vector<Kernel>& kernels, ForwardForm<kHead, Choices<kShapes...>> /*form*/) {
    using Tiles = FirstThatFits<MatrixTiles<Unit, Element, Launcher, kShapes>...>;
    static_assert(Tiles::kFits || !kMustFit<kHead>);
    if constexpr (Tiles::kFits) kernels.push_back(forward<Tiles, kHead>());
  }

  template <class Unit, int kHead, const MatrixShape&... kDkDv, const MatrixShape&... kDq>
  static void add(std::vector<Kernel>& kernels,
                  BackwardForm<kHead, Choices<kDkDv...>, Choices<kDq...>> /*form*/) {
    using DkDv = FirstThatFits<MatrixGradientTiles<Unit, Element, Launcher, kDkDv, true>...>;
    using Dq = FirstThatFits<MatrixGradientTiles<Unit, Element, Launcher, kDq, false>...>;
    static_assert((DkDv::kFits && Dq::kFits) || !kMustFit<kHead>);
    if constexpr (DkDv::kFits && Dq::kFits) kernels.push_back(backward<DkDv, Dq, kHead, Unit>());
  }

  // A kernel for every head size has no size in its name.
  template <Pass kPass, int kHead>
  static const char* kernel_name() {
    static const std::string kName =
        std::string(kPass == Pass::kForward ? "kokkos_forward_gpu" : "kokkos_backward_gpu") +
        (kHead == kLargestHead ? "" : "_d" + std::to_string(kHead));
    return kName.c_str();
  }

  template <class Work>
  static const Stage* stage(const char* name = nullptr) {
    static const Stage kStage{
        .name = name,
        .blocks = Work::teams,
        .enqueue =
            [](const Problem& problem, const Launch& launch, const LaunchContext& context) {
              Launcher::launch(Work(problem, launch, context.workspace), launch.blocks, context);
            },
        .load = Launcher::template load<Work>};
    return &kStage;
  }

  // With all rates equal, the planner takes the narrowest that fits.
  template <class Tiles>
  static Kernel entry(const char* name, Features route, int largest_head,
                      std::span<const Stage* const> stages) {
    return {.name = name,
            .type = kDTypeOf<Element>,
            .features = route | kEveryInput,
            .modifiers = kGeneral,
            .head_size = largest_head,
            .value_size = largest_head,
            .query_tile = Tiles::kQueryTile,
            .key_tile = Tiles::kKeyTile,
            .shared_bytes = sizeof(typename Tiles::Scratch),
            .blocks_per_sm = Tiles::kTeamsPerSm,
            .stages = stages};
  }

  template <class Tiles, int kHead>
  static Kernel forward() {
    static const std::array kStages{stage<ForwardWork<Tiles>>()};
    return entry<Tiles>(kernel_name<Pass::kForward, kHead>(), kPrefill, kHead, kStages);
  }

  template <class Tiles>
  static Kernel decode() {
    static const std::array kStages{stage<DecodeWork<Tiles>>(),
                                    stage<CombineWork<Element>>("split_kv_combine")};
    return entry<Tiles>("kokkos_decode_gpu", kDecoding, kLargestHead, kStages);
  }

  template <class Tiles, BackwardStage kStage>
  static const Stage* backward_stage() {
    return stage<BackwardWork<Tiles, kStage>>(name_of(kStage));
  }

  template <class Unit, class DkDvWork, bool kOfKeys>
  static const Stage* split_stage() {
    static const Stage kStage{
        .name = kOfKeys ? "split_k_and_v" : "split_q_and_d_out",
        .blocks =
            [](const Problem& problem, const Launch& /*launch*/) {
              return SplitWork<Unit>(problem, kOfKeys, nullptr).teams();
            },
        .enqueue =
            [](const Problem& problem, const Launch& launch, const LaunchContext& context) {
              auto* planes = static_cast<std::byte*>(context.workspace) +
                             DkDvWork::planes_offset(problem, launch);
              Launcher::launch(SplitWork<Unit>(problem, kOfKeys, planes), launch.blocks, context);
            },
        .load = Launcher::template load<SplitWork<Unit>>};
    return &kStage;
  }

  template <class DkDvTiles, class DqTiles, int kHead, class Unit = void>
  static Kernel backward() {
    using enum BackwardStage;
    using DkDvWork = BackwardWork<DkDvTiles, kDkDv>;
    static const std::vector<const Stage*> kStages = [] {
      std::vector<const Stage*> stages{backward_stage<Ordinary, kPreprocess>()};
      if constexpr (DkDvWork::kStreamsPlanes)
        stages.push_back(split_stage<Unit, DkDvWork, false>());
      stages.insert(stages.end(),
                    {backward_stage<DkDvTiles, kDkDv>(), backward_stage<Ordinary, kSum>()});
      if constexpr (DkDvWork::kStreamsPlanes) stages.push_back(split_stage<Unit, DkDvWork, true>());
      stages.insert(stages.end(),
                    {backward_stage<DqTiles, kDq>(), backward_stage<Ordinary, kBias>(),
                     backward_stage<Ordinary, kSinks>()});
      return stages;
    }();
    Kernel kernel =
        entry<DkDvTiles>(kernel_name<Pass::kBackward, kHead>(), kPrefill | kSplitQ, kHead, kStages);
    kernel.pass = Pass::kBackward;
    kernel.shared_bytes = larger<int>(kernel.shared_bytes, sizeof(typename DqTiles::Scratch));
    kernel.workspace_bytes = DkDvWork::workspace_bytes;
    return kernel;
  }
};

}  // namespace tw::kokkos
