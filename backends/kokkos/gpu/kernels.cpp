// The stages of the common algorithm as leagues of Kokkos teams on a GPU, and their table.

#include "kokkos/gpu/kernels.hpp"

#include <Kokkos_Core.hpp>
#include <array>

#include "kokkos/algorithm/decode.hpp"
#include "kokkos/algorithm/entry.hpp"
#include "kokkos/gpu/backward_stages.hpp"
#include "kokkos/gpu/register_gradient_tiles.hpp"
#include "kokkos/gpu/register_tiles.hpp"
#include "kokkos/gpu/space.hpp"

namespace tw::kokkos {

struct WarpLanes {
  static constexpr int kLanes = 16;

  // Neighbouring ranks of a team are neighbouring lanes of a warp.
  template <class Real>
  TW_INLINE static Real exchange(Real x, [[maybe_unused]] int bit) {
#if defined(__CUDA_ARCH__)
    x = __shfl_xor_sync(0xFFFFFFFFU, x, bit);
#elif defined(__HIP_DEVICE_COMPILE__)
    x = __shfl_xor(x, bit);
#endif
    return x;
  }
};

using GpuTeam = Kokkos::TeamPolicy<GpuSpace>::member_type;

// Launches work(team, scratch) with the threads and the scratch that its Tiles need.
template <class Work>
struct League {
  using Tiles = typename Work::Tiles;
  using Scratch = typename Tiles::Scratch;
  static constexpr int kScratchBytes = sizeof(Scratch) + alignof(Scratch);
  static_assert(kScratchBytes <= 40000, "more than Kokkos grants on CUDA");

  Work work;

  static void enqueue(const Problem& problem, const Launch& launch, const LaunchContext& context) {
    const League league{Work(problem, launch, context.workspace)};
    const auto teams = static_cast<int>(launch.blocks);
    const auto on_space = [&](const GpuSpace& space) {
      using Bounds = Kokkos::LaunchBounds<Tiles::kThreads, Work::kTeamsPerSm>;
      // Without the hint, a functor of this size is staged with a wait on the host.
      const auto policy = Kokkos::Experimental::require(
          Kokkos::TeamPolicy<GpuSpace, Bounds>(space, teams, Tiles::kThreads)
              .set_scratch_size(0, Kokkos::PerTeam(kScratchBytes)),
          Kokkos::Experimental::WorkItemProperty::HintLightWeight);
      Kokkos::parallel_for(Work::kLabel, policy, league);
    };
    GpuSpaces::run(context.device.index, static_cast<Stream>(context.stream), on_space);
  }

  static const Stage* stage(const char* name = nullptr) {
    static const Stage kStage{.name = name, .blocks = Work::teams, .enqueue = enqueue};
    return &kStage;
  }

  TW_INLINE void operator()(const GpuTeam& team) const {
    void* scratch = team.team_scratch(0).get_shmem_aligned(sizeof(Scratch), alignof(Scratch));
#ifdef __CUDA_ARCH__
    __builtin_assume(__isShared(scratch));  // Otherwise every access is a slower generic one.
#endif
    work(team, *static_cast<Scratch*>(scratch));
  }
};

// A team computes kWidth columns of the output, so wider values take several teams for each tile.
template <class Element, int kWidth>
class ForwardWork {
 public:
  using Tiles = RegisterTiles<Element, GpuTeam, WarpLanes, 8, kWidth>;
  static constexpr const char* kLabel = "tilewise::forward";
  static constexpr int kTeamsPerSm = 2;

  static std::int64_t teams(const Problem& problem, const Launch& launch) {
    return launch.blocks * ceil_div(problem.value_size, kWidth);
  }

  ForwardWork(const Problem& problem, const Launch& launch, void* /*workspace*/)
      : problem_(problem),
        scheduler_(query_scheduler(problem, launch, Tiles::kQueryTile)),
        slices_(ceil_div(problem.value_size, kWidth)) {}

  TW_INLINE void operator()(const GpuTeam& team, typename Tiles::Scratch& scratch) const {
    Tiles tiles(team, problem_, team.league_rank() % slices_ * kWidth, scratch);
    attend(tiles, problem_, scheduler_, static_cast<unsigned>(team.league_rank() / slices_),
           Tiles::kQueryTile);
  }

 private:
  TypedProblem<typename Tiles::Real> problem_;
  QueryScheduler<unsigned> scheduler_;
  int slices_;
};

template <class Element>
class DecodeWork {
  static constexpr int kWidth = 128;

 public:
  using Tiles = RegisterTiles<Element, GpuTeam, WarpLanes, 16, kWidth, 1>;
  static constexpr const char* kLabel = "tilewise::decode";
  static constexpr int kTeamsPerSm = 2;

  static std::int64_t teams(const Problem& problem, const Launch& launch) {
    return launch.blocks * ceil_div(problem.value_size, kWidth);
  }

  DecodeWork(const Problem& problem, const Launch& launch, void* workspace)
      : decoding_(problem, launch.decode, workspace),
        slices_(ceil_div(problem.value_size, kWidth)) {}

  TW_INLINE void operator()(const GpuTeam& team, typename Tiles::Scratch& scratch) const {
    Tiles tiles(team, decoding_.problem(), team.league_rank() % slices_ * kWidth, scratch);
    decoding_.attend_split(tiles, static_cast<unsigned>(team.league_rank() / slices_));
  }

 private:
  Decoding<Element> decoding_;
  int slices_;
};

template <class Element>
class CombineWork {
 public:
  struct Tiles {
    struct Scratch {};
    static constexpr int kThreads = 128;
  };
  static constexpr const char* kLabel = "tilewise::combine";
  static constexpr int kTeamsPerSm = 1;

  static std::int64_t teams(const Problem& problem, const Launch& launch) {
    return count_combine_jobs(problem, launch.decode);
  }

  CombineWork(const Problem& problem, const Launch& launch, void* workspace)
      : decoding_(problem, launch.decode, workspace) {}

  TW_INLINE void operator()(const GpuTeam& team, typename Tiles::Scratch& /*scratch*/) const {
    decoding_.template combine<GpuMath<RealOf<Element>>, 1>(
        static_cast<unsigned>(team.league_rank()), team.team_rank(), Tiles::kThreads);
  }

 private:
  Decoding<Element> decoding_;
};

template <class Element, BackwardStage kStage>
class BackwardWork {
 public:
  using Tiles = RegisterGradientTiles<Element, GpuTeam, WarpLanes>;
  static constexpr const char* kLabel = "tilewise::backward";
  static constexpr int kTeamsPerSm = 1;

  static std::int64_t teams(const Problem& problem, const Launch& launch) {
    return BackwardStages<Tiles>::teams(kStage, problem, launch.query_splits);
  }

  BackwardWork(const Problem& problem, const Launch& launch, void* workspace)
      : stages_(kStage, problem, launch.query_splits, workspace, launch.workers) {}

  TW_INLINE void operator()(const GpuTeam& team, typename Tiles::Scratch& scratch) const {
    stages_.template run<kStage>(team, team.league_rank(), scratch);
  }

 private:
  BackwardStages<Tiles> stages_;
};

namespace {

template <class Work>
Kernel entry(const char* name, Features route, std::span<const Stage* const> stages) {
  using Tiles = typename Work::Tiles;
  return {.name = name,
          .type = kDTypeOf<typename Tiles::Element>,
          .features = route | kEveryInput,
          .modifiers = kGeneral,
          .head_size = kLargestHead,
          .value_size = kLargestHead,
          .query_tile = Tiles::kQueryTile,
          .key_tile = Tiles::kKeyTile,
          .blocks_per_sm = Work::kTeamsPerSm,
          .stages = stages};
}

// The narrow kernel takes only values that fit one team, and is then the cheaper of the two.
template <class Element, int kWidth>
const Kernel* forward_kernel(const char* name, int largest_value_size) {
  static const std::array kStages{League<ForwardWork<Element, kWidth>>::stage()};
  static const Kernel kKernel = [&] {
    Kernel kernel = entry<ForwardWork<Element, kWidth>>(name, kPrefill, kStages);
    kernel.value_size = largest_value_size;
    return kernel;
  }();
  return &kKernel;
}

template <class Element>
const Kernel* decode_kernel() {
  static const std::array kStages{League<DecodeWork<Element>>::stage(),
                                  League<CombineWork<Element>>::stage("split_kv_combine")};
  static const Kernel kKernel = entry<DecodeWork<Element>>("kokkos_decode_gpu", kDecode, kStages);
  return &kKernel;
}

template <class Element, BackwardStage... kStage>
const Kernel* backward_kernel() {
  using Work = BackwardWork<Element, BackwardStage::kDkDv>;
  static const std::array kStages{League<BackwardWork<Element, kStage>>::stage(name_of(kStage))...};
  static const Kernel kKernel = [] {
    Kernel kernel = entry<Work>("kokkos_backward_gpu", kPrefill | kSplitQ, kStages);
    kernel.pass = Pass::kBackward;
    kernel.workspace_bytes = [](const Problem& problem, const Launch& launch) {
      return BackwardStages<typename Work::Tiles>::workspace_bytes(problem, launch.query_splits);
    };
    return kernel;
  }();
  return &kKernel;
}

template <class Element>
KernelTable kernels_of() {
  static const std::array kTable{
      forward_kernel<Element, 64>("kokkos_forward_gpu_d64", 64),
      forward_kernel<Element, 128>("kokkos_forward_gpu_d128", kLargestHead),
      decode_kernel<Element>(),
      backward_kernel<Element, BackwardStage::kPreprocess, BackwardStage::kDkDv,
                      BackwardStage::kSum, BackwardStage::kDq, BackwardStage::kBias,
                      BackwardStage::kSinks>()};
  return kTable;
}

}  // namespace

std::optional<Refusal> refuse_gpu(const Device& device) {
  if (device.type == kGpuType) return std::nullopt;
  return Refusal{text("this Kokkos was built for ", GpuSpace::name())};
}

KernelTable gpu_kernels(DType type) {
  return with_element(type, [](auto element) { return kernels_of<decltype(element)>(); });
}

void prepare_gpu(const Device& device, void* stream) {
  if (device.type == kGpuType)
    GpuSpaces::run(device.index, static_cast<Stream>(stream), [](const GpuSpace&) {});
}

}  // namespace tw::kokkos
