// The common algorithm's kernels on a GPU, for one launcher and one type.
#pragma once

#include <array>
#include <vector>

#include "kokkos/algorithm/entry.hpp"
#include "kokkos/gpu/matrix_gradient_tiles.hpp"
#include "kokkos/gpu/matrix_tiles.hpp"
#include "kokkos/gpu/register_gradient_tiles.hpp"
#include "kokkos/gpu/register_tiles.hpp"
#include "kokkos/gpu/shapes.hpp"
#include "kokkos/gpu/work.hpp"

namespace tw::kokkos {

template <class Launcher, class Element>
class GpuTable {
 public:
  // The portable form, for fp64 and for cards whose matrix cores lack bf16.
  static KernelTable on_ordinary_cores() {
    return table_of(std::array{
        forward<RegisterTiles<Element, Team, Lanes, 8, 64>>("kokkos_forward_gpu_d64", 64),
        forward<RegisterTiles<Element, Team, Lanes, 8, 128>>("kokkos_forward_gpu_d128",
                                                             kLargestHead),
        decode<RegisterTiles<Element, Team, Lanes, 16, 128, 1>>(),
        backward<Ordinary, Ordinary>("kokkos_backward_gpu", kLargestHead)});
  }

  template <MatrixUnit Unit>
  static KernelTable on_matrix_cores() {
    using Shapes = MatrixShapes<sizeof(Element)>;
    constexpr bool kHasWideForm = Shapes::kForward128.resident;
    const std::array kernels{
        forward<Forward<Unit, Shapes::kForward64>>("kokkos_forward_gpu_d64", 64),
        forward<Forward<Unit, Shapes::kForward128>>("kokkos_forward_gpu_d128",
                                                    kHasWideForm ? 128 : kLargestHead),
        decode<Forward<Unit, Shapes::kDecode>>(),
        backward<DkDv<Unit, Shapes::kDkDv64>, Dq<Unit, Shapes::kDq64>>("kokkos_backward_gpu_d64",
                                                                       64),
        backward<DkDv<Unit, Shapes::kDkDv128>, Dq<Unit, Shapes::kDq128>>("kokkos_backward_gpu",
                                                                         kLargestHead)};
    if constexpr (kHasWideForm) {
      return table_of(kernels, forward<Forward<Unit, Shapes::kForward256>>(
                                   "kokkos_forward_gpu_d256", kLargestHead));
    } else {
      return table_of(kernels);
    }
  }

 private:
  using Team = typename Launcher::Team;
  using Lanes = typename Launcher::Lanes;
  using Ordinary = RegisterGradientTiles<Element, Team, Lanes>;
  template <class Unit, const MatrixShape& kShape>
  using Forward = MatrixTiles<Unit, Element, Team, kShape>;
  template <class Unit, const MatrixShape& kShape>
  using DkDv = MatrixGradientTiles<Unit, Element, Team, kShape, true>;
  template <class Unit, const MatrixShape& kShape>
  using Dq = MatrixGradientTiles<Unit, Element, Team, kShape, false>;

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
            .blocks_per_sm = Tiles::kTeamsPerSm,
            .stages = stages};
  }

  template <class Tiles>
  static Kernel forward(const char* name, int largest_head) {
    static const std::array kStages{stage<ForwardWork<Tiles>>()};
    return entry<Tiles>(name, kPrefill, largest_head, kStages);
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

  template <class DkDvTiles, class DqTiles>
  static Kernel backward(const char* name, int largest_head) {
    using enum BackwardStage;
    static const std::array kStages{
        backward_stage<Ordinary, kPreprocess>(), backward_stage<DkDvTiles, kDkDv>(),
        backward_stage<Ordinary, kSum>(),        backward_stage<DqTiles, kDq>(),
        backward_stage<Ordinary, kBias>(),       backward_stage<Ordinary, kSinks>()};
    Kernel kernel = entry<DkDvTiles>(name, kPrefill | kSplitQ, largest_head, kStages);
    kernel.pass = Pass::kBackward;
    kernel.workspace_bytes = BackwardWork<DkDvTiles, kDkDv>::workspace_bytes;
    return kernel;
  }

  // Keeps the kernels of its first call. Those of bf16 also take fp8 queries, and widen them.
  template <std::size_t kCount, class... More>
  static KernelTable table_of(const std::array<Kernel, kCount>& given, const More&... more) {
    static const std::vector<Kernel> kKernels = [&] {
      std::vector<Kernel> kernels(given.begin(), given.end());
      (kernels.push_back(more), ...);
      for (Kernel kernel : std::vector(kernels)) {
        kernel.type = DType::kFloat8E4M3;
        if (std::is_same_v<Element, BFloat16> && kernel.pass == Pass::kForward)
          kernels.push_back(kernel);
      }
      return kernels;
    }();
    static const std::vector<const Kernel*> kTable = [] {
      std::vector<const Kernel*> table;
      table.reserve(kKernels.size());
      for (const Kernel& kernel : kKernels) table.push_back(&kernel);
      return table;
    }();
    return kTable;
  }
};

}  // namespace tw::kokkos
