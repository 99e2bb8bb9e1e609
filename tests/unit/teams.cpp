// The GPU form of the common algorithm, on a team of CPU threads with real barriers.

#include <barrier>
#include <cstring>
#include <thread>

#include "catch.hpp"
#include "kokkos/forward.hpp"
#include "kokkos/register_tiles.hpp"
#include "support/oracle.hpp"

namespace {

constexpr int kGroups = 4;
constexpr int kThreads = kGroups * 4;
constexpr int kWidth = 16;

struct Team {
  struct Shared {
    std::barrier<> barrier{kThreads};
    std::array<double, kThreads> mailbox{};
  };

  Shared* shared;
  int rank;

  [[nodiscard]] int team_rank() const { return rank; }
  void team_barrier() const { shared->barrier.arrive_and_wait(); }
};

thread_local Team team;

struct Lanes {
  static constexpr int kLanes = 4;

  template <class Real>
  static Real exchange(Real x, int bit) {
    team.shared->mailbox.at(team.rank) = x;
    team.team_barrier();
    x = static_cast<Real>(team.shared->mailbox.at(team.rank ^ bit));
    team.team_barrier();
    return x;
  }
};

tw::View view_of(const tw_tensor& t) {
  return {t.data, t.strides[0], t.strides[2], t.strides[1], t.strides[3]};
}

template <class Element>
void run_on_threads(support::Attention& attention) {
  const support::Case& spec = attention.spec;
  tw::Problem problem{spec.batch, spec.heads,     spec.kv_heads,  spec.queries,
                      spec.keys,  spec.head_size, spec.value_size};
  problem.type = problem.out_type = tw::kDTypeOf<Element>;
  problem.q = view_of(attention.q.upload(tilewise::cpu()));
  problem.k = view_of(attention.k.upload(tilewise::cpu()));
  problem.v = view_of(attention.v.upload(tilewise::cpu()));
  problem.out = view_of(attention.out.upload(tilewise::cpu()));
  const tw_tensor lse = attention.lse.upload(tilewise::cpu());
  problem.lse = {lse.data, lse.strides[0], lse.strides[1], lse.strides[2]};
  problem.window_left = spec.left.value_or(tw::kUnbounded);
  problem.window_right = spec.causal ? 0 : tw::kUnbounded;
  problem.scale = spec.scale.value();

  using Tiles = tw::kokkos::RegisterTiles<Element, Team, Lanes, kGroups, kWidth>;
  const tw::TypedProblem<typename Tiles::Real> typed(problem);
  const tw::Schedule<unsigned> schedule(problem, Tiles::kQueryTile, 1);
  typename Tiles::Scratch scratch;
  std::memset(&scratch, 0xFF, sizeof scratch);
  Team::Shared shared;
  std::array<std::jthread, kThreads> threads;
  for (int rank = 0; rank < kThreads; ++rank) {
    threads.at(rank) = std::jthread([&, rank] {
      team = {&shared, rank};
      for (unsigned index = 0; index < schedule.size(); ++index) {
        for (int column = 0; column < spec.value_size; column += kWidth) {
          Tiles tiles(team, typed, column, scratch);
          tw::kokkos::attend(tiles, typed, schedule[index]);
        }
      }
    });
  }
}

}  // namespace

TEMPLATE_TEST_CASE("A team of many threads computes attention", "", tw::BFloat16, float, double) {
  const bool masked = GENERATE(false, true);
  support::Attention attention({.type = static_cast<tw_dtype>(tw::kDTypeOf<TestType>),
                                .queries = 37,
                                .keys = 70,
                                .heads = 2,
                                .kv_heads = 1,
                                .head_size = masked ? 35 : 36,
                                .value_size = masked ? 19 : 20,
                                .causal = masked,
                                .left = masked ? 21 : 1000,
                                .scale = 0.3,
                                .layouts = {support::Layout::kReversed, support::Layout::kOddRows,
                                            support::Layout::kSlice}});
  run_on_threads<TestType>(attention);
  attention.out.download();
  attention.lse.download();
  CHECK(check_accuracy(attention).violation == "");  // NOLINT(readability-container-size-empty)
  CHECK(attention.out.only_elements_changed());
}
