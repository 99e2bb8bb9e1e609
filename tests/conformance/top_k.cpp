// Top-k attention: each query token sees the keys of its own list.

#include "catch.hpp"
#include "conformance/target.hpp"

namespace conformance {
namespace {

support::Case listing(int slots) {
  return {.type = each_type(),
          .batch = 2,
          .queries = 8,
          .keys = 150,
          .heads = 6,
          .kv_heads = 2,
          .top_k = slots};
}

TEST_CASE("Each token sees its own list of keys", "[top-k][sample]") { conform(listing(70)); }

TEST_CASE("Top-k goes with lengths, windows, pages and packing", "[top-k]") {
  support::Case spec = listing(45);
  SECTION("a list for each KV head") {
    spec.top_k_by_head = true;
    spec.score_layout = support::Layout::kEverySecond;
  }
  SECTION("a listed key must be visible too") {
    spec.causal = true;
    spec.left = 60;
    spec.q_lengths = {8, 5};
    spec.kv_starts = {100, 0};
    spec.kv_lengths = {150, 3};
    spec.softcap = 2;
    spec.sinks = true;
  }
  SECTION("pages") {
    spec.page_size = 16;
    spec = spec.packed({9, 1}, {});
    spec.spare_rows = 3;
  }
  SECTION("packed keys") { spec = spec.packed({3, 0, 7}, {90, 4, 20}); }
  SECTION("empty lists") { spec.top_k = 0; }
  SECTION("an fp8 cache") {
    spec.fp8_cache = support::bytes_of(spec.type) == 2;
    spec.batch_invariant = true;
  }
  SECTION("more heads than a tile has rows") {
    spec.queries = 2;
    spec.heads = 130;
    spec.kv_heads = 1;
  }
  SECTION("long lists are split") {
    spec.queries = 2;
    spec.top_k = 1100;
  }
  conform(spec);
}

TEST_CASE("Top-k over a latent cache", "[top-k][latent]") {
  const auto [tokens, slots] = GENERATE(table<int, int>({{1, 900}, {20, 100}}));
  support::Case spec = listing(slots);
  spec.queries = tokens;
  spec.heads = 16;
  spec.kv_heads = 1;
  spec.head_size = 576;
  spec.value_size = 512;
  spec.latent = true;
  conform(spec);
}

// The oracle takes an index outside the sequence for no key.
TEST_CASE("A wild index is no key on a GPU, and a checked call names it", "[top-k]") {
  support::Attention attention(listing(40));
  const double wild = GENERATE(150, -2, INT32_MAX, INT32_MIN);
  attention.indices.set({0, 1, 2, 33}, wild);
  if (target().on_gpu()) verify(attention);
  attention.upload(context(), target().device, target().backend);
  attention.options().check_lengths = true;
  CHECK_THROWS_WITH(attention.enqueue(stream()),
                    "indices has " + std::to_string(static_cast<int>(wild)) +
                        " at sequence 1, token 2, slot 33; expected -1 to 149");
}

TEST_CASE("Top-k has no backward pass", "[top-k]") {
  support::Case spec = listing(4);
  spec.backward = true;
  CHECK_THROWS_WITH(support::Attention(spec).upload(context(), target().device, target().backend),
                    "indices is given, and top-k attention has no backward pass");
}

}  // namespace
}  // namespace conformance
