// Which of sm90's many kernels a problem gets, with no card.

#include <string>
#include <vector>

#include "catch.hpp"
#include "unit/cards.hpp"
#include "unit/plans.hpp"

using tw::DType;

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

TEST_CASE("On sm90, a backward pass is not light if its key blocks just overflow one wave") {
  const auto kernel_for = [](int batch, int tokens, int heads) {
    tw::Problem problem = problem_of(DType::kFloat16, 128, tokens);
    problem.pass = tw::Pass::kBackward;
    problem.batch = batch;
    problem.heads = problem.kv_heads = heads;
    return std::string(tw::choose_backend("sm90", problem, kH100.device).plan.name);
  };
  // The card holds 264 key blocks at once. These have 240 and 288.
  CHECK(kernel_for(2, 141, 40) == "sm90_backward_f16_d128_light_plain");
  CHECK(kernel_for(1, 708, 24) == "sm90_backward_f16_d128_plain");
}

TEST_CASE("On sm90, a window that hides nothing does not change the backward kernel") {
  const int tokens = GENERATE(141, 330, 708, 792, 1044);
  const int heads = GENERATE(16, 24);
  tw::Problem problem = problem_of(DType::kFloat16, GENERATE(64, 80, 128), tokens);
  problem.pass = tw::Pass::kBackward;
  problem.batch = GENERATE(1, 5);
  problem.heads = problem.kv_heads = heads;
  CAPTURE(tokens, heads, problem.head_size, problem.batch);
  const std::string plain = tw::choose_backend("sm90", problem, kH100.device).plan.name;
  problem.window_left = problem.window_right = tokens;
  CHECK(tw::choose_backend("sm90", problem, kH100.device).plan.name == plain);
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
