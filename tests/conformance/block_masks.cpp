// Attention under block masks, boolean masks with empty tiles, and draft trees.

#include <cmath>
#include <random>

#include "conformance/caches.hpp"
#include "support/block_mask.hpp"

namespace conformance {
namespace {

using support::Attention;
using support::Case;
using support::Index;
using support::Shape;

Case with_block_mask(Case spec, bool by_batch = false, bool by_head = false) {
  spec.block_mask = {by_batch ? spec.batch : 1, by_head ? spec.heads : 1, spec.queries, spec.keys};
  return spec;
}

template <class Sees>
Attention under(const Case& spec, Sees sees) {
  Attention attention(with_block_mask(spec));
  attention.block_pattern.generate([&](const Index& i) { return sees(i[2], i[3]); });
  attention.redraw_keys();
  return attention;
}

Case random_case(std::uint64_t seed) {
  std::mt19937_64 random(seed);
  const auto below = [&](int end) { return static_cast<int>(random() % end); };
  const auto one_in = [&](int n) { return below(n) == 0; };
  const int longest = target().size(1500, 500, 330);
  Case spec{.type = target().types[below(static_cast<int>(target().types.size()))],
            .batch = 1 + below(2),
            .queries = 1 + below(longest),
            .keys = 1 + below(longest),
            .kv_heads = 1 + below(2),
            .head_size = std::array{32, 64, 64, 96, 128, 128, 256}.at(below(7)),
            .causal = one_in(3),
            .sinks = one_in(5),
            .seed = seed,
            .backward = !one_in(4),
            .deterministic = one_in(2)};
  spec.heads = spec.kv_heads * (1 + below(target().size(4, 3, 2)));
  spec.value_size = spec.head_size;
  spec.block_density = std::array{0.15, 0.5, 0.5, 0.9}.at(below(4));
  if (one_in(5)) spec.left = below(longest);
  if (one_in(6)) spec.softcap = 4;
  if (one_in(6)) spec.alibi = {spec.heads};
  if (one_in(6)) spec.dropout = 0.2;
  if (one_in(5)) spec.kv_starts.assign(spec.batch, below(spec.keys));
  if (one_in(4)) {
    spec = spec.packed({spec.queries, 0, below(spec.queries)}, {below(spec.keys), 5, spec.keys});
    spec.kv_starts = {};
  } else {
    if (one_in(4)) spec.q_lengths.assign(spec.batch, below(spec.queries + 1));
    if (one_in(6)) spec.mask = {spec.batch, 1, one_in(2) ? 1 : spec.queries, spec.keys};
    if (one_in(6)) spec.bias = {spec.heads, spec.queries, spec.keys};
    spec.d_bias = spec.backward && !spec.bias.empty();
    if (!spec.backward) spec.page_size = std::array{1, 16, 48, 256}.at(below(4));
  }
  return with_block_mask(spec, one_in(2), one_in(2));
}

}  // namespace

TEST_CASE("Each kernel for block masks is right in both passes", "[block mask][backward][sample]") {
  const int head_size = GENERATE(64, 128, 256);
  Case spec{.queries = 203,
            .keys = 331,
            .heads = 2,
            .kv_heads = 1,
            .head_size = head_size,
            .batch_invariant = head_size != 128,
            .seed = static_cast<std::uint64_t>(head_size),
            .backward = true};
  conform_in_each_type(with_block_mask(spec));
  spec.causal = true;
  spec.alibi = {2};
  spec.batch_invariant = head_size == 128;
  conform_in_each_type(with_block_mask(spec, false, true));
}

TEST_CASE("Random block masks match the oracle", "[block mask][backward]") {
  const int seed = GENERATE_COPY(range(0, target().size(150, 60, 24)));
  conform(random_case(seed));
}

TEST_CASE("A block mask may hide everything, or nothing", "[block mask][backward]") {
  const bool visible = GENERATE(false, true);
  const int keys = GENERATE(1, 128, 190);
  Attention attention = under({.queries = 130, .keys = keys, .sinks = keys == 1, .backward = true},
                              [&](auto, auto) { return visible; });
  verify(attention);
}

TEST_CASE("Empty tensors take a block mask", "[block mask][backward]") {
  conform(with_block_mask({.queries = 0, .keys = 70, .backward = true}));
  conform(with_block_mask({.queries = 70, .keys = 0, .backward = true}));
  conform(with_block_mask({.batch = 0, .queries = 70, .backward = true}, true));
}

// There are more tiles than blocks, so a persistent kernel takes the long ones first.
TEST_CASE("Global tokens are right beside a window", "[block mask][backward]") {
  const int length = target().size(4100, 900, 900);
  const auto [head_size, group] = GENERATE(std::pair{64, 2}, std::pair{128, 1}, std::pair{256, 1});
  const int heads = target().size(12, 2, 2);
  Attention attention = under(
      {.batch = target().size(2, 1, 1),
       .queries = length,
       .heads = heads,
       .kv_heads = heads / group,
       .head_size = head_size,
       .backward = true},
      [](auto row, auto key) { return row / 70 == 3 || key / 70 == 9 || std::abs(row - key) < 9; });
  verify(attention);
}

TEST_CASE("Keys beyond a block mask are hidden in a cache", "[block mask][paged]") {
  conform({.batch = 2,
           .queries = GENERATE(1, 70),
           .keys = 320,
           .heads = 2,
           .kv_heads = 1,
           .kv_lengths = {320, 100},
           .block_mask = {1, 1, 0, 150},
           .block_density = 1,
           .page_size = 16});
}

TEST_CASE("Deterministic gradients under a block mask repeat bit for bit",
          "[block mask][backward]") {
  const Case spec = with_block_mask({.queries = target().size(2000, 600, 260),
                                     .heads = target().size(8, 2, 2),
                                     .kv_heads = target().size(4, 1, 1),
                                     .head_size = GENERATE(64, 128),
                                     .backward = true,
                                     .deterministic = true},
                                    false, true);
  Attention first(spec);
  run(first);
  for (int repeat = 0; repeat < target().size(20, 3, 1); ++repeat) {
    Attention again(spec);
    run(again);
    CHECK((again.d_q.same_bytes(first.d_q) && again.d_k.same_bytes(first.d_k) &&
           again.d_v.same_bytes(first.d_v)));
  }
}

TEST_CASE("A corrupt block mask stays inside its memory, and ends",
          "[block mask][backward][sample]") {
  const int seed = GENERATE(0, 1, 2, 3);
  Attention attention(with_block_mask({.queries = 400,
                                       .heads = target().size(80, 2, 2),
                                       .softcap = seed == 3 ? 5.0 : 0,
                                       .backward = true,
                                       .deterministic = seed % 2 == 1}));
  attention.upload(context(), target().device, target().backend);
  attention.block_mask.download();
  std::mt19937 random(seed);
  support::Array garbage = attention.block_mask;
  garbage.for_each([&](const Index& i) {
    const auto bits = static_cast<std::int32_t>(random());
    // The CPU reports a first word that is too large as a lack of capacity.
    if (i[3] > 0 && (seed < 2 || random() % 3 == 0)) garbage.set(i, bits >> random() % 32);
  });
  attention.block_mask.reload(garbage);
  attention.enqueue(stream());
  attention.enqueue_backward(stream());
  attention.download();
  CHECK(attention.guards_intact());
}

TEST_CASE("A block mask that runs out of capacity is loud", "[block mask]") {
  Attention attention(with_block_mask({.queries = 128, .block_capacity = 1}));
  attention.block_pattern.generate(
      [](const Index& i) { return i[2] < 64 || (i[2] + i[3]) % 5 < 2; });
  attention.redraw_keys();
  const auto status_of = [&](auto call) {
    try {
      call();
    } catch (const tilewise::Error& error) {
      CHECK(std::string_view(error.what()).ends_with("larger capacity"));
      return error.status();
    }
    return TW_OK;
  };
  if (!target().on_gpu()) {
    CHECK(status_of([&] { run(attention); }) == TW_WORKSPACE_TOO_SMALL);
    return;
  }
  run(attention);
  CHECK(std::isfinite(attention.out.get({0, 63, 0, 0})));
  CHECK(std::isnan(attention.out.get({0, 64, 0, 0})));
  attention.options().check_lengths = true;
  CHECK(status_of([&] { attention.enqueue(stream()); }) == TW_WORKSPACE_TOO_SMALL);
}

TEST_CASE("A GPU's tuned kernels refuse a block mask over fp8 by name", "[block mask][fp8]") {
  conform(with_block_mask({.queries = 70, .fp8_cache = true}));
}

TEST_CASE("A large boolean mask skips its empty tiles", "[block mask][backward]") {
  const auto [head_size, by_head] =
      GENERATE(std::pair{64, true}, std::pair{128, false}, std::pair{256, false});
  const int length = target().size(2000, 400, 700) + head_size / 128;
  const int heads = target().size(24, 2, 6) / (head_size / 64);
  Attention attention({.queries = length,
                       .heads = std::max(heads, 2),
                       .kv_heads = 1,
                       .head_size = head_size,
                       .mask = {by_head ? heads : 1, length, length},
                       .backward = true});
  attention.mask = support::random_block_pattern(attention.spec.mask, 0.2, head_size);
  // Only a call that skips these keys is free of NaN.
  CHECK(attention.poison_dead_keys(attention.mask) > 0);
  verify(attention);
}

TEST_CASE("A draft tree is right in every route", "[tree][sample]") {
  const auto [tokens, group, softcap] =
      GENERATE(std::tuple{4, 2, 0.0}, std::tuple{21, 4, 0.0}, std::tuple{70, 2, 6.0});
  Case spec{.batch = 3,
            .queries = tokens,
            .keys = 340,
            .heads = group,
            .kv_heads = 1,
            .head_size = 128,
            .causal = tokens != 21,
            .kv_lengths = {340, tokens, 130},
            .softcap = softcap,
            .tree_mask = {3, tokens, tokens}};
  conform(stored_in(Cache::kPaged, spec));
  conform(stored_in(Cache::kFp8, spec));
  spec.alibi = {group};
  spec.tree_mask = {tokens + 3, tokens + 3};
  conform(stored_in(Cache::kPaged, spec.packed({tokens, 2, tokens - 1}, {})));
}

TEST_CASE("A draft tree has gradients, and hides the keys after it", "[tree][backward]") {
  conform({.queries = 75, .keys = 200, .q_offset = 60, .tree_mask = {75, 75}, .backward = true});
}

TEST_CASE("A draft tree follows lengths that change under a graph", "[tree][paged]") {
  Case spec{.batch = 2,
            .queries = GENERATE(5, 26),
            .keys = target().size(4096, 1024, 1024),
            .heads = 4,
            .kv_heads = 1,
            .causal = true,
            .kv_lengths = {40, 1000},
            .page_size = 16};
  spec.tree_mask = {2, spec.queries, spec.queries};
  Attention captured(spec);
  spec.kv_lengths = {spec.keys, 131};
  spec.seed = 2;
  replay(captured, Attention(spec));
  check_results(captured);
}

}  // namespace conformance
