// Launches the common algorithm's teams through a GPU-enabled Kokkos: see work.hpp.
#pragma once

#include <Kokkos_Core.hpp>

#include "kokkos/gpu/space.hpp"

namespace tw::kokkos {

// To Kokkos a warp is one thread of a team, with a vector lane for each of its lanes. That puts the
// lane in threadIdx.x, where the instruction layers read it. The algorithm ranks every lane.
struct TeamOfLanes {
  const Kokkos::TeamPolicy<GpuSpace>::member_type& warps;

  [[nodiscard]] __device__ int league_rank() const { return warps.league_rank(); }
  [[nodiscard]] __device__ int team_rank() const {
    return warps.team_rank() * static_cast<int>(blockDim.x) + static_cast<int>(threadIdx.x);
  }
  __device__ void team_barrier() const { warps.team_barrier(); }
};

template <class Tag>
struct Launcher {
  using Team = TeamOfLanes;
  // What Kokkos grants a team at level 0, on any card.
  static constexpr int kScratchBytes = kGpuType == DeviceType::kCuda ? 40'000 : 60'000;

  struct Lanes {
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

  template <class Work>
  struct League {
    using Scratch = typename Work::Tiles::Scratch;
    Work work;

    __device__ __forceinline__ void operator()(
        const Kokkos::TeamPolicy<GpuSpace>::member_type& team) const {
      void* scratch = team.team_scratch(0).get_shmem_aligned(sizeof(Scratch), alignof(Scratch));
#ifdef __CUDA_ARCH__
      __builtin_assume(__isShared(scratch));  // Otherwise every access is a slower generic one.
#endif
      work(Team{team}, *static_cast<Scratch*>(scratch));
    }
  };

  template <class Work>
  static void launch(const Work& work, std::int64_t teams, const LaunchContext& context) {
    using Tiles = typename Work::Tiles;
    using Policy =
        Kokkos::TeamPolicy<GpuSpace, Kokkos::LaunchBounds<Tiles::kThreads, Tiles::kTeamsPerSm>>;
    static_assert(Tiles::kThreads % 64 == 0, "A team is whole warps, or whole wavefronts");
    const int lanes = Policy::vector_length_max();
    constexpr int kScratch = sizeof(typename Tiles::Scratch) + alignof(typename Tiles::Scratch);
    const auto on_space = [&](const GpuSpace& space) {
      // Without the hint, a functor of this size is staged with a wait on the host.
      const auto policy = Kokkos::Experimental::require(
          Policy(space, static_cast<int>(teams), Tiles::kThreads / lanes, lanes)
              .set_scratch_size(0, Kokkos::PerTeam(kScratch)),
          Kokkos::Experimental::WorkItemProperty::HintLightWeight);
      Kokkos::parallel_for(Work::kLabel, policy, League<Work>{work});
    };
    GpuSpaces::run(context.device.index, static_cast<Stream>(context.stream), on_space);
  }

  template <class Work>
  static void load() {}  // Kokkos keeps its kernels to itself.
};

}  // namespace tw::kokkos
