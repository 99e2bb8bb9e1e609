// What the hip backend plans, and which devices it turns away.

#include "catch.hpp"
#include "core/backend.hpp"

namespace tw {

extern const Backend kHipBackend;

namespace {

// The kernel's name, or the reason for having none.
std::string verdict_on(DeviceType type, int architecture, int head_size = 64, double softcap = 0) {
  const View rows{.column_stride = 1};
  const Problem problem{.batch = 1,
                        .heads = 1,
                        .kv_heads = 1,
                        .queries = 1000,
                        .keys = 1000,
                        .head_size = head_size,
                        .value_size = head_size,
                        .type = DType::kBFloat16,
                        .q = rows,
                        .k = rows,
                        .v = rows,
                        .out = rows,
                        .softcap = softcap};
  const Verdict verdict = kHipBackend.plan(problem, {type, 0, "Card", architecture, 304, 64 << 10});
  const Plan* plan = std::get_if<Plan>(&verdict);
  return plan != nullptr ? plan->name : std::get<Refusal>(verdict).reason;
}

}  // namespace

TEST_CASE("The hip backend takes the smallest kernel that fits", "[model]") {
  CHECK(verdict_on(DeviceType::kHip, 0x942, 64) == "hip_forward_bf16_d64_plain");
  CHECK(verdict_on(DeviceType::kHip, 0x90a, 72) == "hip_forward_bf16_d128_plain");
  CHECK(verdict_on(DeviceType::kHip, 0x1201, 136, 30) == "hip_forward_bf16_d256_modified");
}

TEST_CASE("The hip backend refuses a device that it has no code for", "[model]") {
  CHECK(verdict_on(DeviceType::kCuda, 90) == "needs an AMD GPU");
  CHECK(verdict_on(DeviceType::kHip, 0x1030) ==
        "Card is gfx1030; this build is for gfx90a gfx942 gfx1100 gfx1201");
}

}  // namespace tw
