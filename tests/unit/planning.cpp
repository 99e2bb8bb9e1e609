// What each card would run, with no card.

#include <algorithm>
#include <string>

#include "catch.hpp"
#include "plan/error.hpp"
#include "plan/kernel.hpp"
#include "runtime/dispatch.hpp"
#include "unit/calls.hpp"
#include "unit/cards.hpp"
#include "unit/plans.hpp"

using tw::DType;

TEST_CASE("Each card gets its own backend, and a kernel that fits it, at every head size") {
  const Card each = GENERATE(from_range(kCards));
  const double softcap = GENERATE(0, 30);
  const tw::Pass pass = GENERATE(tw::Pass::kForward, tw::Pass::kBackward);
  for (int head_size = 8; head_size <= 256; head_size += 8) {
    tw::Problem problem = problem_of(DType::kFloat16, head_size);
    problem.pass = pass;
    problem.softcap = softcap;
    const auto [backend, plan] = tw::choose_backend("auto", problem, each.device);
    CAPTURE(each.device.name, head_size, plan.name);
    CHECK(backend->name == each.backend);
    const tw::Kernel* kernel = prefill_kernel(plan);
    CHECK(kernel->shared_bytes * kernel->blocks_per_sm <= each.device.shared_bytes);
    CHECK(kernel->pass == pass);
    CHECK(kernel->modifiers.may_have(tw::kSoftcapModifier) == (softcap != 0));
    CHECK(kernel->head_size >= head_size);
    CHECK(kernel->head_size < 2 * std::max(head_size, 64));
    if (softcap == 0 && head_size > 64)
      CHECK((std::string(plan.name).find("99k") != std::string::npos) == each.has_99k);
  }
}

TEST_CASE("A named backend runs on newer cards, and refuses older ones") {
  const tw::Problem problem = problem_of(DType::kFloat16, 128);
  CHECK(refusal_of("sm75", problem, kH100.device) == "accepted by sm75_forward_f16_d128_plain");
  CHECK(refusal_of("sm80", problem, kH100.device) == "accepted by sm80_forward_f16_d128_plain");
  CHECK(refusal_of("sm80", problem, kT4.device) ==
        "sm80: needs compute capability 8.0 or later; T4 has 7.5");
  CHECK(refusal_of("sm90", problem, kA100.device) ==
        "sm90: needs compute capability 9.0; A100 has 8.0");
  CHECK(refusal_of("sm90", problem, kCards.back().device) ==
        "sm90: needs compute capability 9.0; RTX 5090 has 12.0");
}

TEST_CASE("No card refuses a valid call") {
  const Card card = GENERATE(from_range(kCards));
  const DType type = GENERATE(DType::kFloat8E4M3, DType::kFloat16, DType::kBFloat16,
                              DType::kFloat32, DType::kFloat64);
  for (const tw::Problem& problem : every_kind_of_call(type)) {
    INFO(card.device.name << ": " << tw::text(type) << " at head size " << problem.head_size);
    CHECK(refusal_of("auto", problem, card.device).starts_with("accepted"));
  }
}

TEST_CASE("A refusal gives its cause") {
  const auto mentions = [](const std::string& message, const char* part) {
    return message.find(part) != std::string::npos;
  };
  CHECK(mentions(refusal_of("sm75", problem_of(DType::kBFloat16, 64), kT4.device),
                 "sm75: q is bfloat16"));
  CHECK(mentions(refusal_of("auto", problem_of(DType::kFloat32, 600), kH100.device),
                 "kokkos: q has head size 600"));
  CHECK(mentions(refusal_of("sm90", problem_of(DType::kFloat16, 100), kH100.device),
                 "q has head size 100"));
  tw::Device small = kH100.device;
  small.shared_bytes = 16 * 1024;
  CHECK(mentions(refusal_of("sm90", problem_of(DType::kFloat16, 128), small),
                 "the device allows 16384"));
}

TEST_CASE("Extra memory does not grow with length") {
  tw::Problem problem = problem_of(DType::kBFloat16, 128, 1 << 20);
  problem.window_right = 0;
  for (const Card& each : {kA100, kH100})
    CHECK(tw::choose_backend("auto", problem, each.device).plan.workspace_bytes <= 16);
}

TEST_CASE("The backward pass takes little more than a float for each element of q") {
  tw::Problem problem = problem_of(DType::kFloat16, 128, GENERATE(1 << 10, 1 << 20));
  problem.pass = tw::Pass::kBackward;
  problem.deterministic = GENERATE(false, true);
  const double floats = 1.0 * problem.batch * problem.heads * problem.queries * problem.head_size;
  for (const Card& each : kCards) {
    const std::size_t bytes = tw::choose_backend("auto", problem, each.device).plan.workspace_bytes;
    CHECK(static_cast<double>(bytes) < 1.05 * sizeof(float) * floats);
  }
}

TEST_CASE("Under batch_invariant the kernel does not depend on the shape") {
  const auto kernel_for = [](int length, bool invariant) {
    tw::Problem problem = problem_of(DType::kFloat16, 64, length);
    problem.batch_invariant = invariant;
    return prefill_kernel(tw::choose_backend("auto", problem, kH100.device).plan);
  };
  CHECK(kernel_for(128, false) != kernel_for(16384, false));
  CHECK(kernel_for(128, true) == kernel_for(16384, true));
}

TEST_CASE("Each card decodes with a kernel that fits it, and a workspace that stays small") {
  const Card each = GENERATE(from_range(kCards));
  const DType cache = GENERATE(DType::kFloat16, DType::kFloat8E4M3);
  for (int head_size = 16; head_size <= 256; head_size += 16) {
    tw::Problem problem = problem_of(DType::kFloat16, head_size, 1 << 28);
    problem.queries = 8;
    problem.kv_type = cache;
    if (cache == DType::kFloat8E4M3 && each.backend == "sm75") {
      CHECK(refusal_of("sm75", problem, each.device) == "sm75: k is float8_e4m3; needs float16");
      continue;
    }
    const auto [backend, plan] = tw::choose_backend("auto", problem, each.device);
    CAPTURE(each.device.name, head_size, plan.name);
    CHECK(backend->name == each.backend);
    CHECK(prefill_kernel(plan) == nullptr);
    REQUIRE(decode_kernel(plan) != nullptr);
    CHECK(decode_kernel(plan)->shared_bytes <= each.device.shared_bytes);
    CHECK(decode_kernel(plan)->head_size >= head_size);
    CHECK(decode_kernel(plan)->head_size <= std::max(2 * head_size - 1, 128));
    CHECK(plan.workspace_bytes < 64 << 20);
  }
}

TEST_CASE("A packed batch gets both kernels if it must be invariant, or is paged before sm90") {
  const Card each = GENERATE(from_range(kCards));
  const bool paged = GENERATE(false, true);
  tw::Problem problem = problem_of(DType::kFloat16, 128);
  problem.batch_invariant = GENERATE(false, true);
  int integers = 0;
  problem.packed_queries = {{&integers}, 20000};
  if (paged) problem.paging = {{&integers}, 16, 512};
  const tw::Plan plan = tw::choose_backend("auto", problem, each.device).plan;
  CHECK(prefill_kernel(plan) != nullptr);
  CHECK((decode_kernel(plan) != nullptr) ==
        (problem.batch_invariant || (paged && each.backend != "sm90")));
}

TEST_CASE("Every card packs heads and splits keys for a few dozen queries over a long cache") {
  const Card each = GENERATE(from_range(kCards));
  const tw::Problem problem = step_of(1, GENERATE(1, 8, 9, 16, 17), 65536);
  const tw::Plan plan = tw::choose_backend("auto", problem, each.device).plan;
  CAPTURE(each.device.name, problem.queries, plan.name);
  REQUIRE(decode_kernel(plan) != nullptr);
  CHECK(prefill_kernel(plan) == nullptr);
  CHECK(launch_names(plan).ends_with("split_kv_combine"));
}

TEST_CASE("Every card does so beside decoding steps and a long chunk too, in a small workspace") {
  const Card each = GENERATE(from_range(kCards));
  const auto [batch, decoded] = GENERATE(std::pair{4, 48}, std::pair{24, 21}, std::pair{256, 8});
  tw::Problem problem = step_of(batch, 512, 65536);
  problem.packed_queries = {problem.kv_lengths, 512 + 16 + batch};
  const tw::Plan plan = tw::choose_backend("auto", problem, each.device).plan;
  CAPTURE(each.device.name, batch, launch_names(plan));
  const auto launch = std::ranges::find_if(plan.launches, &tw::Launch::decodes);
  REQUIRE(launch != plan.launches.end());
  CHECK(launch->decode.tokens == (each.backend == "sm90" ? 512 : decoded));
  if (decoded > 8) CHECK(launch->decode.splits.most() > 1);
  CHECK(plan.workspace_bytes < 70 << 20);
}

TEST_CASE("Split-Q fills every card from one short sequence, and leaves a large batch whole") {
  const Card each = GENERATE(from_range(kCards));
  tw::Problem problem = problem_of(DType::kFloat16, 128, 1024);
  problem.pass = tw::Pass::kBackward;
  const auto splits = [&] {
    return tw::choose_backend("auto", problem, each.device).plan.launches.at(0).query_splits;
  };
  problem.batch = 64;
  CHECK(splits().count() == 1);

  problem.batch = problem.kv_heads = 1;
  problem.heads = GENERATE(7, 48);
  const tw::QuerySplits chosen = splits();
  CHECK(chosen.count() * 1024 / 128 >= each.device.sm_count * 3 / 4);
  CHECK(chosen.across_heads * chosen.heads >= problem.heads);
  CHECK(chosen.across_rows * chosen.rows >= problem.queries);

  problem.batch_invariant = true;
  CHECK(splits().count() == 1);
}

TEST_CASE("A forward call that needed no workspace in an earlier release can still do without") {
  static int entries = 0;
  tw::Problem masked = problem_of(DType::kFloat16, 128);
  masked.mask = {.data = &entries, .column_stride = 1};
  tw::Problem grouped = problem_of(DType::kFloat16, 128, 20);
  grouped.keys = 2000;
  grouped.batch = 60;
  grouped.heads = 128;
  grouped.kv_heads = 8;
  for (tw::Problem problem : {masked, grouped}) {
    CHECK(tw::choose_backend("auto", problem, kH100.device).plan.workspace_bytes > 0);
    problem.lacks_workspace = true;
    CHECK(tw::choose_backend("auto", problem, kH100.device).plan.workspace_bytes == 0);
  }
}
