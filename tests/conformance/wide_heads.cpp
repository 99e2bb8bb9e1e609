// Latent (MLA) attention, whose values are a view of its keys, and head size 512.

#include "catch.hpp"
#include "conformance/target.hpp"

namespace conformance {
namespace {

support::Case latent_step(int heads, int tokens) {
  const int keys = target().size(5000, 900, 900);
  return {.type = each_type(),
          .batch = 3,
          .queries = tokens,
          .keys = keys,
          .heads = heads,
          .kv_heads = 1,
          .head_size = 576,
          .value_size = 512,
          .causal = true,
          .kv_lengths = {keys, 0, 70},
          .latent = true};
}

TEST_CASE("A latent cache is decoded", "[latent][sample]") {
  support::Case spec = latent_step(5, 2);
  spec.page_size = 16;
  conform(spec);
}

TEST_CASE("Latent decoding takes any heads, tokens and pages", "[latent]") {
  const auto [heads, tokens, page_size] =
      GENERATE(table<int, int, int>({{1, 1, 0}, {16, 5, 1}, {128, 1, 64}, {20, 4, 48}}));
  support::Case spec = latent_step(heads, tokens);
  spec.page_size = page_size;
  spec.sinks = heads == 16;
  spec.float_out = heads == 20;
  conform(spec);
}

TEST_CASE("Latent keys have other sizes, and options", "[latent]") {
  support::Case spec = latent_step(4, 3);
  SECTION("the keys are the values") { spec.head_size = 512; }
  SECTION("narrower") {
    spec.head_size = 328;
    spec.value_size = 264;
    spec.heads = 6;
    spec.kv_heads = 2;
  }
  SECTION("a softcap and a window") {
    spec.softcap = 3;
    spec.left = 100;
  }
  SECTION("a tree") { spec.tree_mask = {3, 3}; }
  SECTION("ALiBi") { spec.alibi = {4}; }
  SECTION("batch invariance") { spec.batch_invariant = true; }
  SECTION("a mixed batch") {
    spec.kv_lengths = {300, 5, 70};
    spec.keys = 300;
    spec.page_size = 32;
    spec = spec.packed({1, 0, 40}, {});
    spec.spare_rows = 2;
  }
  conform(spec);
}

TEST_CASE("A latent cache may be fp8", "[latent]") {
  support::Case spec = latent_step(16, 2);
  if (support::bytes_of(spec.type) != 2) return;
  spec.head_size = GENERATE(576, 520);
  spec.page_size = 64;
  spec.fp8_cache = true;
  spec.k_scale = spec.v_scale = {3, 1};
  spec.signed_scales = spec.head_size != 576;
  conform(spec);
}

TEST_CASE("A latent step with more jobs than the device has SMs", "[latent]") {
  support::Case spec = latent_step(3, 1);
  spec.batch = target().size(300, 40, 40);
  spec.keys = 200;
  spec.kv_lengths.clear();
  for (int b = 0; b < spec.batch; ++b) spec.kv_lengths.push_back(b * 37 % 201);
  conform(spec);
}

TEST_CASE("Head size 512 takes every option", "[latent]") {
  support::Case spec{.type = each_type(),
                     .batch = 2,
                     .queries = 45,
                     .keys = 170,
                     .heads = 4,
                     .kv_heads = 2,
                     .head_size = 512,
                     .causal = true};
  SECTION("plain") {}
  SECTION("decoding") {
    spec.queries = 1;
    spec.keys = 1100;
    spec.page_size = 16;
  }
  SECTION("modified") {
    spec.softcap = 5;
    spec.alibi = {4};
    spec.bias = {4, 45, 170};
    spec.mask = {2, 1, 1, 170};
    spec.dropout = 0.2;
    spec.sinks = true;
  }
  SECTION("gradients") { spec.backward = true; }
  conform(spec);
}

}  // namespace
}  // namespace conformance
