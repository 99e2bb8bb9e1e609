// What the hip backend plans, and which devices it turns away.

#include "catch.hpp"
#include "core/backend.hpp"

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
          .type = DType::kBFloat16,
          .kv_type = DType::kBFloat16,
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
  const Verdict verdict =
      kHipBackend.plan(problem_of(head_size, softcap), card(type, architecture));
  const Plan* plan = std::get_if<Plan>(&verdict);
  return plan != nullptr ? plan->name : std::get<Refusal>(verdict).reason;
}

}  // namespace

TEST_CASE("The hip backend takes the smallest kernel that fits", "[model]") {
  CHECK(verdict_on(DeviceType::kHip, 0x942, 64) == "hip_forward_bf16_d64_plain");
  CHECK(verdict_on(DeviceType::kHip, 0x90a, 72) == "hip_forward_bf16_d128_plain");
  CHECK(verdict_on(DeviceType::kHip, 0x1201, 136, 30) == "hip_forward_bf16_d256_modified");
}

TEST_CASE("The hip backend's workspace grows with the rows that there are", "[model]") {
  Problem problem = problem_of(128);
  problem.pass = Pass::kBackward;
  problem.d = {.out = kRows, .q = kRows, .k = kRows, .v = kRows};
  problem.batch = 50;
  problem.heads = 3;
  const auto plan = [&] { return std::get<Plan>(kHipBackend.plan(problem, card())); };
  CHECK(plan().name == std::string("hip_backward_bf16_d128_plain"));
  CHECK(plan().workspace_bytes == 24 * 50 * 3 * 1000);
  int starts = 0;
  problem.packed_queries = {{&starts}, 1200};
  CHECK(plan().workspace_bytes == 24 * 3 * 1200);
}

TEST_CASE("The hip backend refuses a d_bias whose tiles it cannot count", "[model]") {
  Problem problem = problem_of(64);
  problem.d.bias_shape = {.queries = 1 << 21, .keys = 1 << 21};
  CHECK(std::holds_alternative<Plan>(kHipBackend.plan(problem, card())));
  problem.d.bias_shape.heads = 2;
  CHECK(std::get<Refusal>(kHipBackend.plan(problem, card())).reason ==
        "d_bias has more than 2^32 tiles");
}

TEST_CASE("The hip backend refuses a device that it has no code for", "[model]") {
  CHECK(verdict_on(DeviceType::kCuda, 90) == "needs an AMD GPU");
  CHECK(verdict_on(DeviceType::kHip, 0x1030) ==
        "Card is gfx1030; this build is for gfx90a gfx942 gfx1100 gfx1201");
}

}  // namespace tw
