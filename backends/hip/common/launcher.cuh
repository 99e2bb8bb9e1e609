// Launches the common algorithm's teams in a build whose Kokkos has no HIP: see
// kokkos/gpu/work.hpp.
#pragma once

#include "hip/matrix.cuh"
#include "hip/platform.hpp"

namespace tw::hip {

// What the algorithm uses of a Kokkos team's member.
struct Team {
  unsigned first_workgroup;

  [[nodiscard]] TW_DEVICE int league_rank() const {
    return static_cast<int>(first_workgroup + isa::workgroup_index());
  }
  [[nodiscard]] TW_DEVICE static int team_rank() { return static_cast<int>(isa::thread_index()); }
  TW_DEVICE static void team_barrier() { isa::barrier(); }
};

template <class Work>
struct League {
  Work work;
  Team team;
};

// The Tag tells translation units apart.
template <class Tag, class Work>
TW_KERNEL(Work::Tiles::kThreads, 1)
void team_kernel(const League<Work> arguments) {
  const League<Work>& league = isa::reread(arguments);
  league.work(league.team, isa::shared<typename Work::Tiles::Scratch>());
}

template <class Tag>
struct Launcher {
  using Team = hip::Team;
  static constexpr int kScratchBytes = 64 << 10;

  struct Lanes {
    static constexpr int kLanes = 16;

    template <class Real>
    TW_DEVICE static Real exchange(Real x, int bit) {
      auto words = bit_cast<Words<sizeof(Real) / sizeof(Word)>>(x);
      TW_UNROLL
      for (unsigned w = 0; w < sizeof(Real) / sizeof(Word); ++w)
        words[w] = isa::read_lane(words[w], Matrix::lane() ^ bit);
      return bit_cast<Real>(words);
    }
  };

  template <class Work>
  static void launch(const Work& work, std::int64_t teams, const LaunchContext& context) {
    League<Work> league{work, {}};
    launch_in_slices(handle<Work>(), &league, league.team.first_workgroup, teams,
                     Work::Tiles::kThreads, context.device, context.stream);
  }

  template <class Work>
  static void load() {
    load_function(handle<Work>());
  }

 private:
  template <class Work>
  static const void* handle() {
    return isa::handle_of<League<Work>, team_kernel<Tag, Work>>();
  }
};

}  // namespace tw::hip
