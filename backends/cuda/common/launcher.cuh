// Launches the common algorithm's teams in a build whose Kokkos has no CUDA: see
// kokkos/gpu/work.hpp.
#pragma once

#include "cuda/runtime/launch.cuh"
#include "cuda/tile/accumulator.cuh"

namespace tw::cuda {

// What the algorithm uses of a Kokkos team's member.
struct Team {
  [[nodiscard]] TW_DEVICE static int league_rank() { return static_cast<int>(blockIdx.x); }
  [[nodiscard]] TW_DEVICE static int team_rank() { return static_cast<int>(threadIdx.x); }
  TW_DEVICE static void team_barrier() { __syncthreads(); }
};

// The Tag tells translation units apart, since each is compiled for other cards.
template <class Tag, class Work>
__global__ void __launch_bounds__(Work::Tiles::kThreads, Work::Tiles::kTeamsPerSm)
    team_kernel(const __grid_constant__ Work work) {
  work(Team{}, ptx::shared_memory<typename Work::Tiles::Scratch>());
}

template <class Tag>
struct Launcher {
  using Team = cuda::Team;
  static constexpr int kScratchBytes = 99 << 10;  // What every card since Turing has.

  struct Lanes {
    static constexpr int kLanes = 16;

    template <class Real>
    TW_DEVICE static Real exchange(Real x, int bit) {
      return __shfl_xor_sync(kWholeWarp, x, bit);
    }
  };

  template <class Work>
  static void launch(const Work& work, std::int64_t teams, const LaunchContext& context) {
    using Tiles = typename Work::Tiles;
    launch_kernel(team_kernel<Tag, Work>, work,
                  {teams, Tiles::kThreads, sizeof(typename Tiles::Scratch)}, context.stream);
  }

  template <class Work>
  static void load() {
    load_kernel(team_kernel<Tag, Work>, sizeof(typename Work::Tiles::Scratch));
  }
};

}  // namespace tw::cuda
