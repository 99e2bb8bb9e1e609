// What each card would run, with no card.

#include <algorithm>
#include <string>

#include "catch.hpp"
#include "plan/error.hpp"
#include "plan/kernel.hpp"
#include "runtime/dispatch.hpp"
#include "unit/calls.hpp"
#include "unit/plans.hpp"

namespace {

using tw::DType;

struct Card {
  tw::Device device;
  std::string backend;
  bool has_99k;
};

Card card(const char* name, int architecture, int sms, int kilobytes, const char* backend) {
  return {{tw::DeviceType::kCuda, 0, name, architecture, sms, kilobytes * 1024},
          backend,
          kilobytes == 99};
}

const Card kT4 = card("T4", 75, 40, 64, "sm75");
const Card kA100 = card("A100", 80, 108, 163, "sm80");
const Card kH100 = card("H100", 90, 132, 227, "sm90");
const std::vector<Card> kCards{kT4,   card("RTX 2070", 75, 36, 64, "sm75"),
                               kA100, card("RTX 4090", 89, 128, 99, "sm80"),
                               kH100, card("RTX 5090", 120, 170, 99, "sm80")};

tw::Problem problem_of(DType type, int head_size, int length = 8192) {
  tw::Problem problem{.batch = 4,
                      .heads = 16,
                      .kv_heads = 16,
                      .queries = length,
                      .keys = length,
                      .head_size = head_size,
                      .value_size = head_size,
                      .type = type,
                      .kv_type = type,
                      .out_type = type};
  const tw::View rows{.row_stride = head_size, .column_stride = 1};
  problem.q = problem.k = problem.v = problem.out = rows;
  problem.d = {.out = rows, .q = rows, .k = rows, .v = rows, .type = type};
  return problem;
}

// Causal, with four query heads to each KV head, over pages of 16.
tw::Problem step_of(int batch, int queries, int keys) {
  static int integers = 0;
  tw::Problem problem = problem_of(DType::kFloat16, 128, keys);
  problem.batch = batch;
  problem.queries = queries;
  problem.heads = 32;
  problem.kv_heads = 8;
  problem.window_right = 0;
  problem.kv_lengths = {&integers};
  problem.paging = {{&integers}, 16, 512};
  return problem;
}

std::string refusal_of(const char* backend, const tw::Problem& problem, const tw::Device& device) {
  try {
    return tw::text("accepted by ", tw::choose_backend(backend, problem, device).plan.name);
  } catch (const tw::Fault& fault) {
    CHECK(fault.failure() == tw::Failure::kUnsupported);
    return fault.what();
  }
}

}  // namespace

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

TEST_CASE("sm90's softcap kernel gets no other option") {
  tw::Problem problem = problem_of(DType::kFloat16, 128);
  const auto verdict = [&] { return refusal_of("sm90", problem, kH100.device); };
  problem.softcap = 30;
  CHECK(verdict() == "accepted by sm90_forward_f16_d128_softcap");
  tw::Problem small = problem_of(DType::kFloat16, 128, 70);
  small.softcap = 3;
  small.batch_invariant = true;  // By this, the conformance suite's small problems reach it.
  CHECK(refusal_of("sm90", small, kH100.device) == "accepted by sm90_forward_f16_d128_softcap");
  problem.dropout.threshold = 1;
  CHECK(verdict() == "accepted by sm90_forward_f16_d128_modified");
  problem.dropout.threshold = 0;
  problem.softcap = 1e12;  // Too large to be fused into the exponential.
  CHECK(verdict() == "accepted by sm90_forward_f16_d128_modified");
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

TEST_CASE("sm90 gives a serving step to the kernel that suits its shape") {
  const auto launches = [](const tw::Problem& problem) {
    const tw::Plan plan = tw::choose_backend("auto", problem, kH100.device).plan;
    CHECK(plan.workspace_bytes < 64 << 20);
    return launch_names(plan);
  };
  CHECK(launches(step_of(64, 1, 8192)).starts_with("sm90_decode_f16_d128"));
  CHECK(launches(step_of(1, 33, 65536)) == "sm90_serving_f16_d128_tall split_kv_combine");
  CHECK(launches(step_of(1, 64, 65536)) == "sm90_serving_f16_d128 split_kv_combine");
  CHECK(launches(step_of(64, 9, 512)) == "tile_scheduler sm90_serving_f16_d128_tall");

  tw::Problem local = step_of(1, 281, 16384);
  local.window_left = 127;
  local.kv_type = DType::kFloat8E4M3;
  CHECK(launches(local).starts_with("sm90_serving"));

  tw::Problem chunk = step_of(1, 2048, 16384);
  CHECK(launches(chunk).starts_with("sm90_forward_f16_d128"));
  chunk.paging.page_size = 1;
  CHECK(launches(chunk) == "tile_scheduler sm90_serving_f16_d128 split_kv_combine");
  chunk.kv_type = DType::kFloat8E4M3;
  CHECK(launches(chunk) == "tile_scheduler sm90_serving_f16_d128_fp8 split_kv_combine");
}

TEST_CASE("A plan lists every launch of sm90, in the order of the stream") {
  const auto launches = [](const tw::Problem& problem) {
    return launch_names(tw::choose_backend("sm90", problem, kH100.device).plan);
  };
  int integers = 0;
  tw::Problem mixed = problem_of(DType::kFloat16, 128);
  mixed.packed_queries = {{&integers}, 20000};
  mixed.kv_lengths = {&integers};
  mixed.paging = {{&integers}, 16, 512};
  mixed.batch_invariant = true;
  CHECK(launches(mixed) ==
        "tile_scheduler sm90_forward_f16_d128_plain sm90_decode_f16_d128 split_kv_combine");

  tw::Problem backward = problem_of(DType::kFloat16, 128);
  backward.pass = tw::Pass::kBackward;
  backward.d.sinks = {&integers};
  CHECK(launches(backward) ==
        "backward_preprocess sm90_backward_f16_d128_plain backward_postprocess d_sinks");
  backward = problem_of(DType::kFloat16, 256);
  backward.pass = tw::Pass::kBackward;
  CHECK(launches(backward) == "backward_preprocess backward_dq sm90_backward_f16_d256_plain");
  backward = problem_of(DType::kFloat16, 512);
  backward.pass = tw::Pass::kBackward;
  CHECK(launches(backward) ==
        "backward_preprocess sm90_backward_f16_d512_modified backward_dv backward_dq");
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

TEST_CASE("On sm90, each training problem gets the kernel that is compiled for it") {
  static int entries = 0;
  const auto kernel_for = [](const tw::Problem& problem) {
    const std::string name = tw::choose_backend("auto", problem, kH100.device).plan.name;
    return name.substr(name.find("16_") + 3);
  };
  tw::Problem plain = problem_of(DType::kFloat16, 128);
  plain.pass = GENERATE(tw::Pass::kForward, tw::Pass::kBackward);
  tw::Problem problem = plain;
  problem.mask = {.data = &entries, .column_stride = 1};
  CHECK(kernel_for(problem) ==
        (plain.pass == tw::Pass::kForward ? "d128_tall_plain" : "d128_plain"));
  problem.bias = {.data = &entries, .row_stride = 8191, .column_stride = 1};
  problem.bias_type = DType::kFloat16;
  problem.dropout.threshold = 1;
  CHECK(kernel_for(problem) == "d128_bias");
  problem.bias_type = DType::kFloat32;
  CHECK(kernel_for(problem) == "d128_modified");
  problem.bias = {};
  CHECK(kernel_for(problem) == "d128_dropout");
  problem.mask.row_stride = 8192;
  CHECK(kernel_for(problem) == "d128_sparse_modified");
  problem.batch_invariant = true;
  CHECK(kernel_for(problem) == "d128_modified");

  problem = plain;
  problem.cells = {{1, 1, problem.queries, problem.keys}, 1};
  CHECK(kernel_for(problem) == "d128_sparse");
  problem.softcap = 30;
  CHECK(kernel_for(problem) == "d128_sparse_modified");

  problem = plain;
  problem.head_size = problem.value_size = 80;
  CHECK(kernel_for(problem) == "d96_plain");
  problem.head_size = 192;
  problem.value_size = 128;
  problem.softcap = 30;
  CHECK(kernel_for(problem) == "d192_softcap");
}

TEST_CASE("On sm90, training sequences get the kernel that measured fastest") {
  struct Case {
    tw::Pass pass;
    int batch, tokens, heads, kv_heads, head_size;
    const char* kernel;
  };
  using enum tw::Pass;
  const Case expected =
      GENERATE(Case{kForward, 38, 37, 16, 2, 256, "sm90_forward_f16_d256_light_plain"},
               Case{kForward, 2, 869, 16, 8, 256, "sm90_forward_f16_d256_plain"},
               Case{kForward, 59, 17, 32, 32, 96, "sm90_forward_f16_d128_tiny_plain"},
               Case{kForward, 20, 113, 32, 16, 128, "sm90_forward_f16_d128_plain"},
               Case{kForward, 4, 4096, 16, 16, 128, "sm90_forward_f16_d128_tall_plain"},
               Case{kBackward, 58, 25, 32, 8, 128, "sm90_backward_f16_d128_tiny_plain"},
               Case{kBackward, 23, 49, 32, 8, 128, "sm90_backward_f16_d128_light_plain"},
               Case{kBackward, 6, 610, 32, 32, 96, "sm90_backward_f16_d96_plain"});
  tw::Problem problem = problem_of(DType::kFloat16, expected.head_size);
  problem.pass = expected.pass;
  problem.batch = expected.batch;
  problem.queries = problem.keys = expected.tokens;
  problem.heads = expected.heads;
  problem.kv_heads = expected.kv_heads;
  problem.window_right = 0;
  CHECK(tw::choose_backend("auto", problem, kH100.device).plan.name ==
        std::string(expected.kernel));
}

TEST_CASE("On sm90, the backward pass of a padded batch is light only if it is short") {
  static int lengths = 0;
  const auto kernel_for = [](int batch, int tokens) {
    tw::Problem problem = problem_of(DType::kFloat16, 64, tokens);
    problem.pass = tw::Pass::kBackward;
    problem.batch = batch;
    problem.heads = problem.kv_heads = 12;
    problem.q_lengths = problem.kv_lengths = {&lengths};
    return std::string(tw::choose_backend("sm90", problem, kH100.device).plan.name);
  };
  CHECK(kernel_for(41, 130) == "sm90_backward_f16_d64_light_plain");
  CHECK(kernel_for(7, 1858) == "sm90_backward_f16_d64_plain");
}

TEST_CASE("On sm90, a batch with many tiles of padding is kept from the serving kernel") {
  static int lengths = 0;
  tw::Problem problem = problem_of(DType::kFloat16, 128, 703);
  problem.batch = 34;
  problem.heads = 96;
  problem.kv_heads = 8;
  problem.window_right = 0;
  problem.q_lengths = problem.kv_lengths = {&lengths};
  CHECK(tw::choose_backend("sm90", problem, kH100.device).plan.name ==
        std::string("sm90_forward_f16_d128_short_plain"));
}

TEST_CASE("On sm90, the backward pass of a few dozen keys is one launch with no workspace") {
  static int entries = 0;
  const auto plan_of = [](const tw::Problem& problem) {
    tw::Device device = kH100.device;
    device.avoided_kernels = "light";
    return tw::choose_backend("sm90", problem, device).plan;
  };
  tw::Problem tiny = problem_of(DType::kFloat16, 64, 30);
  tiny.pass = tw::Pass::kBackward;
  tiny.heads = tiny.kv_heads = 12;
  CHECK(launch_names(plan_of(tiny)) == "sm90_backward_f16_d64_tiny_plain");
  CHECK(plan_of(tiny).workspace_bytes == 0);
  tiny.queries = tiny.keys = 64;
  CHECK(launch_names(plan_of(tiny)) == "sm90_backward_f16_d64_tiny_tall_plain");

  std::vector<tw::Problem> others(6, tiny);
  others[0].keys = 65;
  others[1].queries = 4096;  // A block would take all these rows in turn, or all these heads.
  others[2].kv_heads = 1;
  others[3].batch_invariant = true;
  others[4].d.sinks = {&entries};
  others[5].out_type = DType::kFloat32;
  for (const tw::Problem& problem : others)
    CHECK(launch_names(plan_of(problem)).starts_with("backward_preprocess"));
}

TEST_CASE("On sm90, a few short sequences go to the light kernels, unless those are avoided") {
  static int entries = 0;
  tw::Problem problem = problem_of(DType::kFloat16, 128, 241);
  problem.batch = 1;
  problem.heads = problem.kv_heads = 16;
  problem.packed_keys.rows = problem.keys;
  problem.window_right = 0;
  tw::Device device = kH100.device;
  const auto plan = [&] { return tw::choose_backend("sm90", problem, device).plan; };
  CHECK(launch_names(plan()) == "sm90_forward_f16_d128_light_plain");
  problem.pass = tw::Pass::kBackward;
  CHECK(launch_names(plan()) == "sm90_backward_f16_d128_light_plain");
  CHECK(plan().workspace_bytes == 0);
  std::vector<tw::Problem> others(4, problem);
  others[0].batch_invariant = true;
  others[1].d.sinks = {&entries};
  others[2].out_type = DType::kFloat32;
  others[3].alibi_slopes = {&entries};
  for (const tw::Problem& other : others) {
    CHECK(launch_names(tw::choose_backend("sm90", other, device).plan)
              .starts_with("backward_preprocess"));
  }
  problem.kv_heads = 2;  // Its key blocks are split by heads.
  CHECK(launch_names(plan()) == "sm90_backward_f16_d128_light_plain backward_postprocess");
  device.avoided_kernels = "light";
  CHECK(launch_names(plan()) ==
        "backward_preprocess sm90_backward_f16_d128_plain backward_postprocess");
}

TEST_CASE("On sm90, no light kernel is wider than the head size needs") {
  tw::Problem problem = problem_of(DType::kFloat16, GENERATE(64, 128), GENERATE(20, 113, 300));
  problem.batch = GENERATE(1, 20);
  const std::string name = tw::choose_backend("sm90", problem, kH100.device).plan.name;
  CAPTURE(name);
  CHECK((name.find("light") == std::string::npos ||
         name.find("_d" + std::to_string(problem.head_size)) != std::string::npos));
}

TEST_CASE("On sm90, no light kernel gets long sequences") {
  static int entries = 0;
  tw::Problem problem = problem_of(DType::kFloat16, GENERATE(64, 128, 256), 4096);
  problem.pass = GENERATE(tw::Pass::kForward, tw::Pass::kBackward);
  problem.softcap = GENERATE(0, 30);
  if (GENERATE(false, true)) problem.alibi_slopes = {&entries};
  const std::string launches = launch_names(tw::choose_backend("sm90", problem, kH100.device).plan);
  CHECK(launches.find("light") == std::string::npos);
}

TEST_CASE("On sm90, one prompt with grouped heads stays off the slower serving kernel") {
  tw::Problem problem = problem_of(DType::kFloat16, 128, 699);
  problem.batch = 1;
  problem.heads = 64;
  problem.kv_heads = 8;
  problem.window_right = 0;
  const std::string launches = launch_names(tw::choose_backend("auto", problem, kH100.device).plan);
  CHECK(launches.starts_with("sm90_forward_f16_d128"));  // Its tiles are dealt, with no scheduler.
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
