// Latent (MLA) attention, whose values are a view of its keys, and head size 512.

#include <string_view>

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
  SECTION("logits that keep raising the row max") { spec.scale = 40; }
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
  SECTION("an fp8 cache") {
    spec.fp8_cache = support::bytes_of(spec.type) == 2;
    if (spec.fp8_cache) spec.k_scale = spec.v_scale = {2, 2};
    spec.value_size = 504;
  }
  SECTION("modified") {
    spec.softcap = 5;
    spec.alibi = {4};
    spec.bias = {4, 45, 170};
    spec.mask = {2, 1, 1, 170};
    spec.dropout = 0.2;
    spec.sinks = true;
  }
  conform(spec);
}

support::Case wide_pass() {
  return {.type = each_type(),
          .batch = 2,
          .queries = target().size(333, 100, 100),
          .keys = target().size(700, 170, 170),
          .heads = 2,
          .kv_heads = 1,
          .head_size = 512,
          .causal = true,
          .backward = true};
}

TEST_CASE("Gradients at head sizes over 256 are right for any shape", "[wide][backward]") {
  support::Case spec = wide_pass();
  SECTION("causal") {}
  SECTION("narrower keys") { spec.head_size = 136; }
  SECTION("narrower values, in float32") {
    spec.head_size = 328;
    spec.value_size = 72;
    spec.float_gradients = true;
  }
  SECTION("a window and lengths") {
    spec.left = 40;
    spec.q_lengths = {spec.queries, 20};
    spec.kv_starts = {0, 70};
    spec.kv_lengths = {50, spec.keys};
  }
  SECTION("packed") {
    spec = spec.packed({3, 0, 97, 33}, {70, 5, 130, 0});
    spec.spare_rows = 7;
  }
  SECTION("few keys, so that their rows are split") {
    spec.batch = 1;
    spec.queries = 700;
    spec.keys = 50;
    spec.causal = false;
  }
  SECTION("more jobs than the device has SMs") {
    spec.batch = target().size(300, 20, 20);
    spec.queries = spec.keys = 40;
    for (int b = 0; b < spec.batch; ++b) spec.kv_lengths.push_back(b * 7 % 41);
  }
  SECTION("no queries") { spec.queries = 0; }
  SECTION("no keys") { spec.keys = 0; }
  conform(spec);
}

TEST_CASE("Gradients at head size 512 take every option", "[wide][backward]") {
  support::Case spec = wide_pass();
  SECTION("a key mask") { spec.mask = {2, 1, 1, spec.keys}; }
  SECTION("dropout and sinks") {
    spec.dropout = 0.2;
    spec.sinks = spec.d_sinks = spec.d_lse = true;
  }
  SECTION("modified scores") {
    spec.softcap = 5;
    spec.alibi = {2};
    spec.bias = spec.mask = {2, spec.queries, spec.keys};
    spec.d_bias = true;
  }
  conform(spec);
}

// Only the common algorithm has this forward pass, so the two passes go to different backends.
TEST_CASE("sm90 differentiates under a block mask at head size 512",
          "[wide][block mask][backward]") {
  if (std::string_view(target().backend) != "sm90") return;
  support::Case spec = wide_pass();
  spec.queries = target().size(900, 200, 200);
  spec.keys = target().size(1100, 270, 270);
  const bool by_head = GENERATE(false, true);
  spec.block_mask = {2, by_head ? spec.heads : 1, spec.queries, spec.keys};
  spec.causal = by_head;
  spec.softcap = by_head ? 4 : 0;
  support::Attention attention(spec);
  attention.upload(context(), target().device, "auto");
  CHECK(attention.backward_plan().backend == "sm90");
  attention.enqueue(stream());
  attention.enqueue_backward(stream());
  attention.download();
  CHECK(attention.guards_intact());
  check_results(attention);
}

}  // namespace
}  // namespace conformance
