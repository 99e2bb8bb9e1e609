#include "kokkos/gpu_launch.hpp"

#include <Kokkos_Core.hpp>
#include <limits>

#include "kokkos/forward.hpp"
#include "kokkos/gpu_space.hpp"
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

template <class Element, int kWidth>
class Forward {
 public:
  static constexpr int kGroups = 8;
  using Policy = Kokkos::TeamPolicy<GpuSpace, Kokkos::LaunchBounds<kGroups * WarpLanes::kLanes, 2>>;
  using Team = typename Policy::member_type;
  using Tiles = RegisterTiles<Element, Team, WarpLanes, kGroups, kWidth>;
  using Scratch = typename Tiles::Scratch;
  static constexpr int kScratchBytes = sizeof(Scratch) + alignof(Scratch);
  static_assert(kScratchBytes <= 40000, "more than Kokkos grants on CUDA");

  static std::int64_t teams(const Problem& problem) {
    return Schedule<unsigned>::count(problem, Tiles::kQueryTile) *
           ceil_div(problem.value_size, kWidth);
  }

  static void launch(const Problem& problem, const GpuSpace& space, int processors) {
    // Without the hint, a functor of this size is staged with a wait on the host.
    const auto policy = Kokkos::Experimental::require(
        Policy(space, static_cast<int>(teams(problem)), Tiles::kThreads)
            .set_scratch_size(0, Kokkos::PerTeam(kScratchBytes)),
        Kokkos::Experimental::WorkItemProperty::HintLightWeight);
    Kokkos::parallel_for("tilewise::forward", policy, Forward(problem, 2 * processors));
  }

  TW_INLINE void operator()(const Team& team) const {
    void* scratch = team.team_scratch(0).get_shmem_aligned(sizeof(Scratch), alignof(Scratch));
#ifdef __CUDA_ARCH__
    __builtin_assume(__isShared(scratch));  // Otherwise every access is a slower generic one.
#endif
    const int slice = team.league_rank() % slices_;
    Tiles tiles(team, problem_, slice * kWidth, *static_cast<Scratch*>(scratch));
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

namespace {

struct GpuKernel {
  const char* name;
  std::int64_t (*teams)(const Problem& problem);
  void (*launch)(const Problem& problem, const GpuSpace& space, int processors);
};

template <class Element>
GpuKernel kernel_for(int value_size) {
  if (value_size <= 64)
    return {"kokkos_forward_gpu_d64", Forward<Element, 64>::teams, Forward<Element, 64>::launch};
  return {"kokkos_forward_gpu_d128", Forward<Element, 128>::teams, Forward<Element, 128>::launch};
}

GpuKernel kernel_for(const Problem& problem) {
  switch (problem.type) {
    case DType::kFloat16: return kernel_for<Half>(problem.value_size);
    case DType::kBFloat16: return kernel_for<BFloat16>(problem.value_size);
    case DType::kFloat32: return kernel_for<float>(problem.value_size);
    default: return kernel_for<double>(problem.value_size);
  }
}

}  // namespace

Verdict plan_on_gpu(const Problem& problem, const Device& device) {
  if (device.type != kGpuType) return Refusal{text("this Kokkos was built for ", GpuSpace::name())};
  const GpuKernel kernel = kernel_for(problem);
  const std::int64_t teams = kernel.teams(problem);
  if (teams > std::numeric_limits<int>::max())
    return Refusal{text("q has ", teams, " tiles; the limit is 2^31")};
  return Plan{.name = kernel.name, .blocks = teams};
}

void launch_on_gpu(const Problem& problem, const Plan& /*plan*/, const Launch& launch) {
  GpuSpaces::run(launch.device.index, static_cast<Stream>(launch.stream),
                 [&](const GpuSpace& space) {
                   kernel_for(problem).launch(problem, space, launch.device.processors);
                 });
}

void prepare_gpu(const Device& device, void* stream) {
  if (device.type == kGpuType)
    GpuSpaces::run(device.index, static_cast<Stream>(stream), [](const GpuSpace&) {});
}

}  // namespace tw::kokkos
