// Calls so short that sm90 gives them to its light kernels: GQA packing by strips, and a backward
// pass whose key blocks and query blocks share one grid. Every other backend takes the same cases.

#include "catch.hpp"
#include "conformance/target.hpp"

namespace conformance {
namespace {

using support::Attention;
using support::Case;

// A change of plan must not lead these tests past the kernels that they are about.
void conform_when_light(Case spec) {
  spec.type = target().modelled ? TW_FLOAT16 : target().types.back();
  if (!target().name.starts_with("sm90") || !target().avoided_kernels.empty()) return conform(spec);
  Attention attention(spec);
  verify(attention);
  INFO(spec.describe());
  const std::string kernel((spec.backward ? attention.backward_plan() : attention.plan()).kernel);
  CAPTURE(kernel);
  CHECK(kernel.find("_light_") != std::string::npos);
}

}  // namespace

TEST_CASE("Short sequences are right for any group, and any number of strips", "[sample]") {
  const auto [group, head_size, value_size] =
      GENERATE(table<int, int, int>({{2, 256, 256}, {3, 72, 40}, {4, 64, 64}, {7, 192, 128}}));
  const Case spec{.batch = 3,
                  .queries = 81,
                  .heads = group,
                  .kv_heads = 1,
                  .head_size = head_size,
                  .value_size = value_size,
                  .causal = group != 3,
                  .sinks = group == 4,
                  .float_out = group == 3};
  Case packed = spec.packed({17, 0, 81}, {17, 9, 70});
  packed.spare_rows = 5;
  conform_when_light(packed);

  Case padded = spec;
  padded.left = 20;
  padded.q_lengths = {81, 0, 16};
  conform_when_light(padded);
}

TEST_CASE("Each head of a short tile gets its own modifiers", "[sample]") {
  const Case plain{.queries = 70,
                   .heads = 6,
                   .kv_heads = 2,
                   .head_size = GENERATE(64, 128, 256),
                   .causal = true};
  std::vector<Case> cases(3, plain);
  cases[0].softcap = 3;
  cases[1].dropout = 0.3;
  cases[2].alibi = {6};
  cases[2].bias = {6, 70, 70};
  for (const Case& spec : cases) conform_when_light(spec);
}

TEST_CASE("A backward pass of a few key tiles is right in one launch", "[backward][sample]") {
  const int head_size = GENERATE(56, 128);
  const Case plain{.queries = 131,
                   .keys = 150,
                   .head_size = head_size,
                   .value_size = head_size - 8,
                   .causal = head_size == 128,
                   .backward = true};
  std::vector<Case> cases(5, plain);
  cases[0].d_lse = true;
  cases[1].softcap = 3;
  cases[1].float_gradients = true;
  cases[2].dropout = 0.3;
  cases[3].left = 40;
  cases[3].q_lengths = {60};
  cases[3].kv_starts = {70};
  cases[4] = plain.packed({66, 0}, {70, 3});
  cases[4].spare_rows = 5;
  for (const Case& spec : cases) conform_when_light(spec);
}

TEST_CASE("A short backward pass is right when its key blocks split a group",
          "[backward][sample]") {
  Case spec =
      Case{.heads = 5, .kv_heads = 1, .head_size = 64, .causal = true, .backward = true}.packed(
          {40}, {40});
  spec.spare_rows = 3;
  conform_when_light(spec);
}

}  // namespace conformance
