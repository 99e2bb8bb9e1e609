// What the hip backend plans, and which devices it turns away.

#include "catch.hpp"
#include "plan/planner.hpp"
#include "runtime/dispatch.hpp"
#include "unit/calls.hpp"
#include "unit/plans.hpp"

namespace tw {

extern const Backend kHipBackend;

namespace {

constexpr View kRows{.column_stride = 1};

Problem problem_of(int head_size, double softcap = 0) {
  return {.batch = 1,
          .heads = 1,
          .kv_heads = 1,
          .queries = 1000,
          .keys = 1000,
          .head_size = head_size,
          .value_size = head_size,
          .type = DType::kFloat16,
          .kv_type = DType::kFloat16,
          .q = kRows,
          .k = kRows,
          .v = kRows,
          .out = kRows,
          .softcap = softcap};
}

Device card(DeviceType type = DeviceType::kHip, int architecture = 0x942) {
  return {type, 0, "Card", architecture, 304, 64 << 10};
}

// The kernel's name, or the reason for having none.
std::string verdict_on(DeviceType type, int architecture, int head_size = 64, double softcap = 0) {
  const OrRefusal<Plan> verdict =
      make_plan(kHipBackend, problem_of(head_size, softcap), card(type, architecture));
  const Plan* plan = std::get_if<Plan>(&verdict);
  return plan != nullptr ? plan->name : std::get<Refusal>(verdict).reason;
}

}  // namespace

TEST_CASE("The hip backend takes the smallest kernel that fits", "[model]") {
  CHECK(verdict_on(DeviceType::kHip, 0x942, 64) == "hip_forward_f16_d64_plain");
  CHECK(verdict_on(DeviceType::kHip, 0x90a, 72) == "hip_forward_f16_d128_plain");
  CHECK(verdict_on(DeviceType::kHip, 0x1201, 136, 30) == "hip_forward_f16_d256_modified");
}

TEST_CASE("The hip backend gives pages and short sequences to a modified kernel", "[model]") {
  const auto route = [](const Problem& problem) {
    const Plan plan = std::get<Plan>(make_plan(kHipBackend, problem, card()));
    const auto kind = [](const Kernel* kernel) -> std::string {
      if (kernel == nullptr) return "none";
      return kernel->modifiers.is_general() ? "modified" : "plain";
    };
    return kind(prefill_kernel(plan)) + ", " + kind(decode_kernel(plan));
  };
  int integers = 0;
  Problem problem = problem_of(128);
  problem.queries = 8;
  CHECK(route(problem) == "none, modified");
  problem.queries = 9;
  CHECK(route(problem) == "none, modified");
  problem.queries = problem.keys / 2;
  CHECK(route(problem) == "plain, none");
  problem.q_lengths = {&integers};
  CHECK(route(problem) == "plain, none");
  problem.batch_invariant = true;
  CHECK(route(problem) == "plain, modified");
  problem.batch_invariant = false;
  problem.paging.table = {&integers};
  CHECK(route(problem) == "modified, modified");
  problem.q_lengths = {};
  CHECK(route(problem) == "modified, none");
}

TEST_CASE("The hip backend needs a workspace to decode only if it may split keys", "[model]") {
  Problem problem = problem_of(128);
  problem.queries = 2;
  problem.heads = 3;
  problem.batch_invariant = true;
  const auto bytes_for = [&](int keys) {
    problem.keys = keys;
    return std::get<Plan>(make_plan(kHipBackend, problem, card())).workspace_bytes;
  };
  CHECK(bytes_for(512) == 0);
  CHECK(bytes_for(5 * 512) == 2 * 3 * 5 * (16 + 128 * 4));
}

TEST_CASE("The hip backend refuses fp8, and more decoding than it can count", "[model]") {
  Problem problem = problem_of(64);
  const auto reason = [&] {
    return std::get<Refusal>(make_plan(kHipBackend, problem, card())).reason;
  };
  problem.queries = 1;
  problem.heads = problem.kv_heads = 1 << 27;
  problem.keys = 1 << 14;
  problem.batch_invariant = true;
  CHECK(reason() == "hip_forward_f16_d64_modified has 4294967296 blocks; the limit is 2^30");
  problem.kv_type = DType::kFloat8E4M3;
  CHECK(reason() == "k and v are float8_e4m3; this backend has no fp8 kernels");
  problem.type = DType::kFloat8E4M3;
  CHECK(reason() == "q, k and v are float8_e4m3; this backend has no fp8 kernels");
}

TEST_CASE("The hip backend's workspace grows with the rows that there are", "[model]") {
  Problem problem = problem_of(128);
  problem.pass = Pass::kBackward;
  problem.d = {.out = kRows, .q = kRows, .k = kRows, .v = kRows};
  problem.batch = 50;
  problem.heads = 3;
  const auto plan = [&] { return std::get<Plan>(make_plan(kHipBackend, problem, card())); };
  CHECK(plan().name == std::string("hip_backward_f16_d128_plain"));
  CHECK(plan().workspace_bytes == 24 * 50 * 3 * 1000);
  int starts = 0;
  problem.packed_queries = {{&starts}, 1200};
  CHECK(plan().workspace_bytes == 24 * 3 * 1200);
}

TEST_CASE("The hip backend refuses a d_bias whose tiles it cannot count", "[model]") {
  Problem problem = problem_of(64);
  float bias = 0;
  problem.pass = Pass::kBackward;
  problem.d = {.out = kRows, .q = kRows, .k = kRows, .v = kRows, .bias = {&bias}};
  problem.d.bias_shape = {.queries = 1 << 20, .keys = 1 << 20};
  CHECK(std::holds_alternative<Plan>(make_plan(kHipBackend, problem, card())));
  problem.d.bias_shape.heads = 2;
  CHECK(std::get<Refusal>(make_plan(kHipBackend, problem, card())).reason ==
        "d_bias has 2147483648 blocks; the limit is 2^30");
}

TEST_CASE("The hip backend refuses a device that it has no code for", "[model]") {
  CHECK(verdict_on(DeviceType::kCuda, 90) == "needs an AMD GPU");
  CHECK(verdict_on(DeviceType::kHip, 0x1030) ==
        "Card is gfx1030; this build is for gfx90a gfx942 gfx950 gfx11-generic gfx12-generic");
  CHECK(verdict_on(DeviceType::kHip, 0x1250).starts_with("Card is gfx1250; this build"));
  for (const int chip : {0x950, 0x1101, 0x1103, 0x1151, 0x1200})
    CHECK(verdict_on(DeviceType::kHip, chip).starts_with("hip_forward"));
}

TEST_CASE("An AMD card refuses no valid call", "[model]") {
  for (const Problem& problem : every_kind_of_call(DType::kFloat16))
    CHECK_NOTHROW(choose_backend("auto", problem, card()));
}

}  // namespace tw
