// The planner, on a backend whose kernels exist only here. So it can know nothing of a kernel but
// what the kernel declares.

#include "plan/planner.hpp"

#include <array>

#include "catch.hpp"
#include "unit/plans.hpp"

namespace tw {
namespace {

constexpr Stage kMain{};
constexpr Stage kCombine{.name = "combine",
                         .blocks = [](const Problem&, const Launch& launch) -> std::int64_t {
                           return launch.decode.splits.most() - 1;
                         }};

constexpr Kernel kernel_of(const char* name, Features features, ModifierSet modifiers,
                           int head_size, int key_tile = 64) {
  return {.name = name,
          .type = DType::kFloat16,
          .features = features | kSameTypeCache,
          .modifiers = modifiers,
          .head_size = head_size,
          .value_size = head_size,
          .query_tile = 64,
          .key_tile = key_tile,
          .stages = kStagesOf<kMain, kCombine>};
}

constexpr Kernel kNarrow = kernel_of("narrow", kPrefill, kPlain, 64);
constexpr Kernel kWide = kernel_of("wide", kPrefill, kPlain, 256);
constexpr Kernel kDecoder = kernel_of("decoder", kDecode | kPagedCache, kGeneral, 256);
constexpr Kernel kPersistent = [] {
  Kernel kernel = kernel_of("persistent", kPrefill | kPagedCache, kGeneral, 256);
  kernel.persistent = true;
  kernel.workspace_bytes = [](const Problem&, const Launch&) { return std::size_t{20}; };
  return kernel;
}();
constexpr Kernel kServer = [] {
  Kernel kernel = kernel_of("server", kServing, kPlain, 512);
  kernel.most_sequences = 100;
  return kernel;
}();
constexpr std::array kTable{&kWide, &kPersistent, &kNarrow, &kDecoder};
constexpr std::array kServerAlone{&kServer};

constexpr Backend kBackend{
    .refuse = [](const Problem&, const Device&) { return std::optional<Refusal>(); },
    .layout = kTunedLayout,
    .kernels = [](DType, const Device&) -> KernelTable { return kTable; }};

Problem problem_of(int queries, int head_size = 64) {
  constexpr View kRows{.column_stride = 1};
  return {.batch = 2,
          .heads = 8,
          .kv_heads = 2,
          .queries = queries,
          .keys = 8192,
          .head_size = head_size,
          .value_size = head_size,
          .type = DType::kFloat16,
          .kv_type = DType::kFloat16,
          .q = kRows,
          .k = kRows,
          .v = kRows,
          .out = kRows};
}

OrRefusal<Plan> verdict_on(const Problem& problem, DeviceType type = DeviceType::kCuda) {
  return make_plan(kBackend, problem, {.type = type, .sm_count = 100});
}

Plan plan_of(const Problem& problem) { return std::get<Plan>(verdict_on(problem)); }

}  // namespace

TEST_CASE("The planner takes the cheapest kernel that has the features") {
  CHECK(launch_names(plan_of(problem_of(1000, 64))) == "narrow");
  CHECK(launch_names(plan_of(problem_of(1000, 72))) == "wide");
  Problem capped = problem_of(1000);
  capped.softcap = 30;
  CHECK(launch_names(plan_of(capped)) == "persistent");
  CHECK(plan_of(capped).launches.at(0).blocks == 100);
  CHECK(plan_of(problem_of(1000)).launches.at(0).blocks == 2 * 8 * 16);
}

TEST_CASE("The planner packs a GQA group into one tile, and splits keys to fill the device") {
  const Plan plan = plan_of(problem_of(3));
  REQUIRE(launch_names(plan) == "decoder combine");
  const Launch& launch = plan.launches[0];
  CHECK(launch.decode.tile_rows == 3 * 4);
  CHECK(launch.decode.row_tiles == 1);
  CHECK(launch.blocks == 100);
  CHECK(plan.workspace_bytes == SplitKvWorkspace<float>::bytes(problem_of(3), launch.decode));
}

TEST_CASE("The launches of a mixed batch take disjoint sequences and disjoint workspace") {
  int integers = 0;
  Problem problem = problem_of(1000);
  problem.packed_queries = {{&integers}, 1001};
  problem.paging.table = {&integers};
  const Plan plan = plan_of(problem);
  REQUIRE(launch_names(plan) == "persistent decoder combine clear_unowned_rows");
  const Launch& prefill = plan.launches[0];
  const Launch& decode = plan.launches[1];
  CHECK(prefill.sequences.least == decode.sequences.most + 1);
  CHECK(prefill.workspace.bytes == 20);
  CHECK(decode.workspace.offset == 32);
  CHECK(plan.workspace_bytes == 32 + decode.workspace.bytes);
}

TEST_CASE("Where only a serving kernel could take a problem, a refusal names the limit") {
  Backend backend = kBackend;
  backend.kernels = [](DType, const Device&) -> KernelTable { return kServerAlone; };
  Problem problem = problem_of(1000);
  const auto verdict = [&] { return make_plan(backend, problem, {.type = DeviceType::kCuda}); };
  const auto reason = [&] { return std::get<Refusal>(verdict()).reason; };
  SECTION("none") {
    problem.batch_invariant = true;
    const Plan plan = std::get<Plan>(verdict());
    CHECK(launch_names(plan) == "server combine");
    CHECK(plan.launches.at(0).decode.splits.most() == 8);
  }
  SECTION("sequences") {
    problem.batch = 101;
    CHECK(reason() == "q has 101 sequences; server takes up to 100");
  }
  SECTION("rows") {
    problem.queries = kMaxLength / 4;
    CHECK(reason().ends_with("server takes up to 2^29 rows in a sequence, and 2^35 in all"));
  }
  SECTION("a workspace") {
    problem.lacks_workspace = true;
    CHECK(reason() == "workspace is absent; server needs one");
  }
}

TEST_CASE("A call with no rows has no launch") { CHECK(plan_of(problem_of(0)).launches.empty()); }

TEST_CASE("The planner refuses extents whose workspace would overflow, even of an empty tensor") {
  Problem problem = problem_of(GENERATE(0, 1, 1000));
  problem.batch = problem.heads = problem.kv_heads = kMaxLength - 1;
  problem.keys = 576;
  problem.batch_invariant = true;
  const auto verdict = verdict_on(problem, GENERATE(DeviceType::kCpu, DeviceType::kCuda));
  CHECK(std::get<Refusal>(verdict).reason.ends_with("the limit is 2^40 rows, and as many heads"));
}

}  // namespace tw
