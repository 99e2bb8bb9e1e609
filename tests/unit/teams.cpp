// The GPU form of the common algorithm, on a team of CPU threads with real barriers.

#include <barrier>
#include <cstring>
#include <thread>
#include <vector>

#include "catch.hpp"
#include "kokkos/algorithm/decode.hpp"
#include "kokkos/gpu/register_gradient_tiles.hpp"
#include "kokkos/gpu/register_tiles.hpp"
#include "kokkos/gpu/work.hpp"
#include "plan/routing.hpp"
#include "unit/passes.hpp"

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
  int in_league = 0;

  [[nodiscard]] int league_rank() const { return in_league; }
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

// Runs body(scratch) in each thread of one team. The scratch starts as NaN.
template <class Tiles, class Body>
void run_team(Body body) {
  static_assert(Tiles::kThreads == kThreads);
  typename Tiles::Scratch scratch;
  std::memset(&scratch, 0xFF, sizeof scratch);
  Team::Shared shared;
  std::array<std::jthread, kThreads> threads;
  for (int rank = 0; rank < kThreads; ++rank) {
    threads.at(rank) = std::jthread([&, rank] {
      team = {&shared, rank};
      body(scratch);
    });
  }
}

template <class Element>
void run_prefill(const tw::Problem& problem, int min_queries) {
  using Tiles = tw::kokkos::RegisterTiles<Element, Team, Lanes, kGroups, kWidth>;
  const tw::TypedProblem<typename Tiles::Real> typed(problem);
  const tw::QueryScheduler<unsigned> scheduler(problem, Tiles::kQueryTile, 1, min_queries);
  run_team<Tiles>([&](auto& scratch) {
    for (unsigned index = 0; index < scheduler.size(); ++index) {
      for (int column = 0; column < problem.value_size; column += kWidth) {
        Tiles tiles(team, typed, column, scratch);
        tw::kokkos::attend(tiles, typed, scheduler, index, Tiles::kQueryTile);
      }
    }
  });
}

template <class Element>
void run_decoding(const tw::Problem& problem, int tokens) {
  using Tiles = tw::kokkos::RegisterTiles<Element, Team, Lanes, kGroups, kWidth, 1>;
  const tw::DecodeTiling tiling =
      tw::choose_decode_tiling(problem, tokens, Tiles::kQueryTile, Tiles::kKeyTile, 64);
  std::vector<unsigned char> workspace(
      tw::SplitKvWorkspace<typename Tiles::Real>::bytes(problem, tiling), 0xFF);
  const tw::kokkos::Decoding<Element> decoding(problem, tiling, workspace.data());
  const std::int64_t combine_jobs = tw::kokkos::count_combine_jobs(problem, tiling);
  CHECK((combine_jobs != 0) == (problem.keys > 256));  // The long cases use split-KV.
  run_team<Tiles>([&](auto& scratch) {
    for (unsigned job = 0; job < tiling.tiles(problem) * tiling.splits.most(); ++job) {
      for (int column = 0; column < problem.value_size; column += kWidth) {
        Tiles tiles(team, problem, column, scratch);
        decoding.attend_split(tiles, job);
      }
    }
    team.team_barrier();
    for (unsigned job = 0; job < combine_jobs; ++job)
      decoding.template combine<typename Tiles::Scores::Math, 1>(job, team.rank, kThreads);
  });
}

template <class Element>
void run_forward(const tw::Problem& problem) {
  const tw::Routes routes = tw::choose_routes(problem, {});
  if (routes.prefill)
    run_prefill<Element>(problem, routes.decodes() ? routes.decoded_queries + 1 : 0);
  if (routes.decodes()) run_decoding<Element>(problem, routes.decoded_queries);
}

template <class Element>
void run_backward(const tw::Problem& problem) {
  using Tiles = tw::kokkos::RegisterGradientTiles<Element, Team, Lanes>;
  using enum tw::kokkos::BackwardStage;
  // Only grouped heads are split, so that the cases take both ways of writing dK and dV.
  const tw::QuerySplits splits =
      problem.group_size() == 1
          ? tw::QuerySplits{}
          : tw::QuerySplits{problem.group_size(), tw::ceil_div(problem.queries, Tiles::kQueryTile),
                            1, Tiles::kQueryTile};
  const tw::Launch launch{.workers = 1, .query_splits = splits};
  std::vector<unsigned char> workspace(
      tw::kokkos::BackwardWork<Tiles, kDkDv>::workspace_bytes(problem, launch), 0xFF);
  const auto run_stage = [&]<tw::kokkos::BackwardStage kStage> {
    const tw::kokkos::BackwardWork<Tiles, kStage> work(problem, launch, workspace.data());
    run_team<Tiles>([&](auto& scratch) {
      for (; team.in_league < work.teams(problem, launch); ++team.in_league) work(team, scratch);
    });
  };
  run_stage.template operator()<kPreprocess>();
  run_stage.template operator()<kDkDv>();
  run_stage.template operator()<kSum>();
  run_stage.template operator()<kDq>();
  run_stage.template operator()<kBias>();
  run_stage.template operator()<kSinks>();
}

// Between them these cross every tile's edge, and take both ways of loading and of reducing d_bias.
std::vector<support::Case> cases() {
  using enum support::Layout;
  return {{.queries = 37,
           .keys = 35,
           .head_size = 36,
           .value_size = 20,
           .bias = {37, 35},
           .float_out = true,
           .layouts = {kSlice, kDense, kHeadMajor},
           .d_bias = true,
           .float_gradients = true},
          {.batch = 2,
           .queries = 19,
           .keys = 40,
           .heads = 2,
           .kv_heads = 1,
           .head_size = 7,
           .value_size = 35,
           .causal = true,
           .left = 11,
           .q_lengths = {19, 3},
           .softcap = 5,
           .sinks = true,
           .bias = {2, 1, 1},
           .dropout = 0.25,
           .layouts = {kReversed, kOddRows, kEverySecond},
           .d_lse = true,
           .d_bias = true,
           .d_sinks = true,
           .gradient_layouts = {kEverySecond, kReversed, kOddRows, kMisaligned}},
          support::Case{.heads = 2, .head_size = 8, .causal = true, .sinks = true, .d_sinks = true}
              .packed({0, 2, 35, 5}, {3, 0, 18, 21})};
}

// Split and unsplit sequences; tiles that end within a token's heads; decode steps beside prefill
// chunks.
std::vector<support::Case> cache_cases() {
  using enum support::Layout;
  return {{.batch = 2,
           .queries = 2,
           .keys = 280,
           .heads = 3,
           .kv_heads = 1,
           .head_size = 5,
           .causal = true,
           .kv_lengths = {280, 9},
           .alibi = {3},
           .sinks = true,
           .bias = {3, 2, 280},
           .dropout = 0.25},
          {.batch = 2,
           .queries = 11,
           .keys = 35,
           .heads = 2,
           .kv_heads = 1,
           .head_size = 8,
           .value_size = 20,
           .causal = true,
           .q_lengths = {11, 3},
           .layouts = {kDense, kDense, kEverySecond},
           .page_size = 3},
          support::Case{.keys = 270,
                        .heads = 2,
                        .head_size = 6,
                        .kv_lengths = {270, 20},
                        .page_size = 5,
                        .fp8_cache = true,
                        .k_scale = {2, 2},
                        .v_scale = {2}}
              .packed({1, 10}, {})};
}

}  // namespace

TEMPLATE_TEST_CASE("A team of many threads computes attention and its gradients", "", tw::BFloat16,
                   float, double) {
  support::Case spec = GENERATE(from_range(cases()));
  spec.type = static_cast<tw_dtype>(tw::kDTypeOf<TestType>);
  spec.backward = true;
  check_passes(spec, run_forward<TestType>, run_backward<TestType>);
}

TEMPLATE_TEST_CASE("A team of many threads decodes, and follows pages", "", tw::BFloat16, double) {
  support::Case spec = GENERATE(from_range(cache_cases()));
  spec.type = static_cast<tw_dtype>(tw::kDTypeOf<TestType>);
  if (spec.type == TW_FLOAT64) {
    spec.fp8_cache = false;
    spec.k_scale = spec.v_scale = {};
  }
  check_passes(spec, run_forward<TestType>, run_backward<TestType>);
}
