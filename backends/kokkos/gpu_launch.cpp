#include "kokkos/gpu_launch.hpp"

#include <Kokkos_Core.hpp>
#include <limits>

#include "kokkos/decode.hpp"
#include "kokkos/gpu_space.hpp"
#include "kokkos/gradient_stages.hpp"
#include "kokkos/register_gradient_tiles.hpp"
#include "kokkos/register_tiles.hpp"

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

  void launch(const char* label, const GpuSpace& space, std::int64_t teams) const {
    if (teams == 0) return;
    using Bounds = Kokkos::LaunchBounds<Tiles::kThreads, Work::kTeamsPerProcessor>;
    // Without the hint, a functor of this size is staged with a wait on the host.
    const auto policy = Kokkos::Experimental::require(
        Kokkos::TeamPolicy<GpuSpace, Bounds>(space, static_cast<int>(teams), Tiles::kThreads)
            .set_scratch_size(0, Kokkos::PerTeam(kScratchBytes)),
        Kokkos::Experimental::WorkItemProperty::HintLightWeight);
    Kokkos::parallel_for(label, policy, *this);
  }

  TW_INLINE void operator()(const GpuTeam& team) const {
    void* scratch = team.team_scratch(0).get_shmem_aligned(sizeof(Scratch), alignof(Scratch));
#ifdef __CUDA_ARCH__
    __builtin_assume(__isShared(scratch));  // Otherwise every access is a slower generic one.
#endif
    work(team, *static_cast<Scratch*>(scratch));
  }
};

template <class Element, int kWidth>
class Forward {
 public:
  using Tiles = RegisterTiles<Element, GpuTeam, WarpLanes, 8, kWidth>;
  static constexpr int kTeamsPerProcessor = 2;

  static Plan plan(const Problem& problem) {
    return {.name = kWidth == 64 ? "kokkos_forward_gpu_d64" : "kokkos_forward_gpu_d128",
            .blocks = Schedule<unsigned>::count(problem, Tiles::kQueryTile) *
                      ceil_div(problem.value_size, kWidth)};
  }

  static void launch(const Problem& problem, const Launch& launch, const GpuSpace& space) {
    const League<Forward> league{Forward(problem, kTeamsPerProcessor * launch.device.processors)};
    league.launch("tilewise::forward", space, plan(problem).blocks);
  }

  TW_INLINE void operator()(const GpuTeam& team, typename Tiles::Scratch& scratch) const {
    const int slice = team.league_rank() % slices_;
    Tiles tiles(team, problem_, slice * kWidth, scratch);
    attend(tiles, problem_, schedule_[team.league_rank() / slices_]);
  }

 private:
  Forward(const Problem& problem, int workers)
      : problem_(problem),
        schedule_(problem, Tiles::kQueryTile, workers),
        slices_(ceil_div(problem.value_size, kWidth)) {}

  TypedProblem<typename Tiles::Real> problem_;
  Schedule<unsigned> schedule_;
  int slices_;
};

template <class Element>
struct DecodeSweep {
  static constexpr int kWidth = 128;
  using Tiles = RegisterTiles<Element, GpuTeam, WarpLanes, 16, kWidth, 1>;
  static constexpr int kTeamsPerProcessor = 2;

  Decoding<Element> decoding;
  int slices;

  TW_INLINE void operator()(const GpuTeam& team, typename Tiles::Scratch& scratch) const {
    Tiles tiles(team, decoding.problem(), team.league_rank() % slices * kWidth, scratch);
    decoding.sweep_piece(tiles, static_cast<unsigned>(team.league_rank() / slices));
  }
};

template <class Element>
struct DecodeGather {
  struct Tiles {
    struct Scratch {};
    static constexpr int kThreads = 128;
  };
  static constexpr int kTeamsPerProcessor = 1;

  Decoding<Element> decoding;

  TW_INLINE void operator()(const GpuTeam& team, typename Tiles::Scratch& /*scratch*/) const {
    decoding.template gather<GpuMath<RealOf<Element>>, 1>(static_cast<unsigned>(team.league_rank()),
                                                          team.team_rank(), Tiles::kThreads);
  }
};

template <class Element, Stage kStage>
struct GradientStage {
  using Tiles = RegisterGradientTiles<Element, GpuTeam, WarpLanes>;
  static constexpr int kTeamsPerProcessor = 1;

  GradientStages<Tiles> stages;

  TW_INLINE void operator()(const GpuTeam& team, typename Tiles::Scratch& scratch) const {
    stages.template run<kStage>(team, team.league_rank(), scratch);
  }
};

namespace {

// Tiles for the sequences with many queries, then decoding for the others.
template <class Element, int kWidth>
struct BothWays {
  using Tiled = Forward<Element, kWidth>;
  using Sweep = DecodeSweep<Element>;

  static Sweep sweep_of(const Problem& problem, const Device& device, void* workspace) {
    return {{problem, Sweep::Tiles::kQueryTile, Sweep::Tiles::kKeyTile,
             Sweep::kTeamsPerProcessor * device.processors, workspace},
            ceil_div(problem.value_size, Sweep::kWidth)};
  }

  static Plan plan(const Problem& problem, const Device& device) {
    return plan_both_ways(problem, Tiled::plan, [&](const Problem&) {
      const auto [decoding, slices] = sweep_of(problem, device, nullptr);
      return Plan{.name = "kokkos_decode_gpu",
                  .blocks = larger(decoding.sweeps() * slices, decoding.gathers()),
                  .workspace_bytes = decoding.workspace_bytes()};
    });
  }

  static void launch(const Problem& problem, const Launch& launch, const GpuSpace& space) {
    if (has_tiled_sequences(problem))
      Tiled::launch(without_decoded_sequences(problem), launch, space);
    if (!has_decoded_sequences(problem)) return;
    const Sweep sweep = sweep_of(problem, launch.device, launch.workspace);
    League<Sweep>{sweep}.launch("tilewise::decode", space, sweep.decoding.sweeps() * sweep.slices);
    League<DecodeGather<Element>>{{sweep.decoding}}.launch("tilewise::gather", space,
                                                           sweep.decoding.gathers());
  }
};

template <class Element>
struct AllStages {
  using Stages = GradientStages<RegisterGradientTiles<Element, GpuTeam, WarpLanes>>;

  static Plan plan(const Problem& problem, const Device& /*device*/) {
    Plan plan{.name = "kokkos_backward_gpu", .workspace_bytes = Stages::workspace_bytes(problem)};
    const Stages stages(problem, nullptr, 1);
    for_each_stage([&](Stage stage) { plan.blocks = larger(plan.blocks, stages.teams(stage)); });
    return plan;
  }

  static void launch(const Problem& problem, const Launch& launch, const GpuSpace& space) {
    const Stages stages(problem, launch.workspace, launch.device.processors);
    for_each_stage([&](auto stage) {
      const League<GradientStage<Element, decltype(stage)::value>> league{{stages}};
      league.launch("tilewise::backward", space, stages.teams(stage));
    });
  }
};

struct GpuKernel {
  Plan (*plan)(const Problem& problem, const Device& device);
  void (*launch)(const Problem& problem, const Launch& launch, const GpuSpace& space);
};

template <class Element>
GpuKernel typed_kernel_for(const Problem& problem) {
  if (problem.pass == Pass::kBackward)
    return {AllStages<Element>::plan, AllStages<Element>::launch};
  if (problem.value_size <= 64) return {BothWays<Element, 64>::plan, BothWays<Element, 64>::launch};
  return {BothWays<Element, 128>::plan, BothWays<Element, 128>::launch};
}

GpuKernel kernel_for(const Problem& problem) {
  switch (problem.type) {
    case DType::kFloat16: return typed_kernel_for<Half>(problem);
    case DType::kBFloat16: return typed_kernel_for<BFloat16>(problem);
    case DType::kFloat32: return typed_kernel_for<float>(problem);
    default: return typed_kernel_for<double>(problem);
  }
}

}  // namespace

Verdict plan_on_gpu(const Problem& problem, const Device& device) {
  if (device.type != kGpuType) return Refusal{text("this Kokkos was built for ", GpuSpace::name())};
  const Plan plan = kernel_for(problem).plan(problem, device);
  if (plan.blocks > std::numeric_limits<int>::max())
    return Refusal{text("the problem has ", plan.blocks, " tiles; the limit is 2^31")};
  return plan;
}

void launch_on_gpu(const Problem& problem, const Plan& /*plan*/, const Launch& launch) {
  GpuSpaces::run(
      launch.device.index, static_cast<Stream>(launch.stream),
      [&](const GpuSpace& space) { kernel_for(problem).launch(problem, launch, space); });
}

void prepare_gpu(const Device& device, void* stream) {
  if (device.type == kGpuType)
    GpuSpaces::run(device.index, static_cast<Stream>(stream), [](const GpuSpace&) {});
}

}  // namespace tw::kokkos
