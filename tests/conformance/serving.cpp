// Any number of queries over a cache, with GQA packing and split-KV: speculative decoding, chunks
// of prefill, and batches that mix them with decoding steps.

#include <algorithm>
#include <array>
#include <tuple>
#include <vector>

#include "conformance/caches.hpp"

namespace conformance {
namespace {

using support::Attention;
using support::Case;
using support::Index;

// The host sees only a cache's capacity, and plans for long sequences if it is this large.
constexpr int kCapacity = 16384;

// A batch as an engine would send it. With room for nine more queries, it is neither short nor even
// enough for the decode kernel.
Case mixed(Case spec, const std::vector<int>& queries, const std::vector<int>& keys) {
  spec = spec.packed(queries, {});
  spec.queries = std::max(spec.queries, 9);
  spec.spare_rows = 9;
  spec.keys = std::max(std::ranges::max(keys), kCapacity);
  spec.kv_lengths = keys;
  return spec;
}

// On sm90.persistent these tests are about one kernel, so a change of plan must not lead them past
// it.
void conform_when_served(const Case& spec) {
  Attention attention(spec);
  try {
    verify(attention);
  } catch (const Catch::TestSkipException&) {
    return;
  }
  INFO(spec.describe());
  if (target().name.starts_with("sm90.persistent"))
    CHECK(attention.plan().kernel.starts_with("sm90_serving"));
}

// A sequence's packed rows end before, at and after each 64 of a tile of 128 or 192.
void packed_row_counts(Cache cache) {
  const int step = target().size(1, 3, 7);
  int combination = static_cast<int>(cache);
  for (const auto& [group, queries] : {std::pair{1, 65},
                                       {4, 9},
                                       {4, 16},
                                       {4, 33},
                                       {7, 19},
                                       {16, 8},
                                       {8, 24},
                                       {4, 49},
                                       {71, 2},
                                       {130, 1}}) {
    for (const auto& [head_size, value_size] :
         {std::pair{64, 64}, {72, 72}, {128, 128}, {192, 128}, {256, 256}}) {
      if (++combination % step != 0) continue;
      const int kv_heads = group <= 4 ? target().size(3, 2, 1) : 1;
      conform_when_served(stored_in(cache,
                                    mixed({.heads = group * kv_heads,
                                           .kv_heads = kv_heads,
                                           .head_size = head_size,
                                           .value_size = value_size,
                                           .causal = true},
                                          {queries, 0, 1}, {target().size(2500, 700, 520), 9, 130}),
                                    combination / step + combination / 5));
    }
  }
}

// Two tiles of 128 rows suit a policy with two consumers, and one of 132 a policy with three.
void every_policy(Cache cache) {
  for (const auto& [head_size, value_size, queries, dropout] : {std::tuple{64, 64, 33, 0.0},
                                                                {96, 96, 33, 0.0},
                                                                {128, 128, 33, 0.0},
                                                                {128, 128, 64, 0.0},
                                                                {192, 128, 33, 0.0},
                                                                {256, 256, 33, 0.0},
                                                                {128, 128, 33, 0.25},
                                                                {256, 256, 33, 0.25}}) {
    const Case spec{.heads = 4,
                    .kv_heads = 1,
                    .head_size = head_size,
                    .value_size = value_size,
                    .causal = true,
                    .dropout = dropout};
    conform_when_served(stored_in(cache, mixed(spec, {queries}, {target().size(2500, 300, 300)})));
  }
}

void even_batches(Cache cache) {
  int variant = 0;
  for (const int queries : {9, 17, 40, 130}) {
    if (target().modelled && queries > 17) continue;
    conform(stored_in(cache,
                      {.batch = 1 + variant % 2,
                       .queries = queries,
                       .keys = target().size(9000, 1500, 600),
                       .heads = 4,
                       .kv_heads = 1,
                       .head_size = target().size(128, 32, 32),
                       .causal = true},
                      variant));
    ++variant;
  }
}

void serving_options(Cache cache) {
  const int keys = target().size(3000, 900, 600);
  int variant = 0;
  const auto check = [&](Case spec) {
    spec.batch = 2;
    spec.queries = 23;
    spec.keys = kCapacity;
    spec.heads = 3 * target().size(2, 2, 1);
    spec.kv_heads = spec.heads / 3;
    spec.head_size = spec.value_size = target().size(128, 32, 32);
    if (spec.q_lengths.empty()) spec.q_lengths = {23, 2};
    spec.kv_lengths = {keys, 77};
    conform_when_served(stored_in(cache, spec, variant++));
  };
  const int heads = 3 * target().size(2, 2, 1);
  check({.causal = true, .left = 9000, .q_offsets = {9050, 54}, .sinks = true, .float_out = true});
  check({.left = 9000, .right = 270, .q_offsets = {9310, -271}});
  check({.causal = true, .q_lengths = {12, 0}, .kv_starts = {19, 77}, .sinks = true});
  check({.causal = true, .softcap = 4});
  check({.scale = -0.3, .softcap = 4, .alibi = {2, heads}});
  check({.causal = true, .scale = 0, .dropout = 0.25});
  check({.bias = {2, heads, 23, kCapacity}, .mask = {2, 1, 1, kCapacity}});
  check(
      {.causal = true, .bias = {heads, 1, kCapacity}, .float_bias = true, .mask = {23, kCapacity}});
}

// More split sequences than a warp has lanes, beside a causal chunk whose first tiles have fewer
// key tiles than it has splits.
void crowded_batch(Cache cache) {
  const int count = target().size(70, 12, 5);
  const int chunk = target().size(900, 300, 150);
  std::vector<int> queries(count);
  std::vector<int> keys(count);
  for (int b = 0; b < count; ++b) {
    queries[b] = b % 5 == 4 ? 0 : 1 + b % 3 * 5;
    keys[b] = b % 2 == 0 ? target().size(9000, 2000, 1500) / (1 + b % 7) : 11 * b;
  }
  queries[1] = keys[1] = chunk;
  const Case spec{.heads = 2, .kv_heads = 1, .head_size = 16, .causal = true};
  conform_when_served(stored_in(cache, mixed(spec, queries, keys), GENERATE(1, 3)));
  conform(stored_in(cache, mixed(spec, {chunk, 1}, {chunk, 0})));
}

void steep_splits(Cache cache) {
  const int keys = target().size(20000, 2100, 1100);
  const double height = GENERATE(0.25, 16384.0);
  Case spec = stored_in(
      cache, mixed({.heads = 2, .kv_heads = 1, .head_size = 16, .scale = 1}, {11, 1}, {keys, 3}),
      height > 1 ? 3 : 0);
  spec.k_scale = {};
  Attention attention(spec);
  attention.q.generate([&](const Index& i) {
    const double signed_height = i[2] == 0 ? height : -height;
    return i[3] == i[1] % 2 ? signed_height : 0;
  });
  attention.k.generate([&](const Index& i) {
    return i[3] == 0 ? 400 * static_cast<double>(i[1]) / keys - 200 : 256;
  });
  verify(attention);
}

// With a softcap they are applied to each score, and without, inside the exponential.
void unusual_scales() {
  for (const double softcap : {0, 4}) {
    for (const int variant : {0, 2}) {
      Attention attention(stored_in(
          Cache::kFp8,
          mixed({.heads = 8, .kv_heads = 4, .head_size = 16, .causal = true, .softcap = softcap},
                {40, 1}, {target().size(3000, 900, 600), 70}),
          variant));
      attention.k_scale.generate(
          [](const Index& i) { return std::array{0.0, -0.01, 0x1p-120, 3.0}.at(i[3]); });
      verify(attention);
    }
  }
}

// The replay has other lengths, and so other splits, than the capture.
void replayed_steps(Cache cache) {
  const int keys = target().size(6000, 1500, 900);
  Case spec = mixed({.heads = 4, .kv_heads = 1, .head_size = 32, .causal = true}, {1, 40, 3},
                    {keys, 40, 5});
  Attention captured(stored_in(cache, spec));
  spec = spec.packed({12, 0, 32}, {});
  spec.queries = 40;
  spec.kv_lengths = {12, 0, keys};
  spec.seed = spec.placement = 2;
  Attention eager(stored_in(cache, spec));
  replay(captured, eager);
  check_results(captured);
  run(eager);
  CHECK(captured.out.same_bytes(eager.out));
  CHECK(captured.lse.same_bytes(eager.lse));
}

}  // namespace

TEST_EACH_CACHE("GQA packing is right for many queries, at each group and head size", "[serving]",
                packed_row_counts)
TEST_EACH_CACHE("Each tile policy for serving is right", "[serving]", every_policy)
TEST_EACH_CACHE("Split-KV is right for a few dozen queries over a long cache", "[serving][sample]",
                even_batches)
TEST_EACH_CACHE("A mixed batch takes every option", "[serving]", serving_options)
TEST_EACH_CACHE("A mixed batch is right with many sequences of very different sizes",
                "[serving][sample]", crowded_batch)
TEST_EACH_CACHE("A mixed batch is right when its splits' maxima are huge or far apart", "[serving]",
                steep_splits)
TEST_EACH_CACHE("A captured mixed batch gives a fresh call's bits with other lengths", "[serving]",
                replayed_steps)

TEST_CASE("A mixed batch takes a k_scale that is zero, negative, tiny or large", "[serving][fp8]") {
  require_fp8_cache();
  unusual_scales();
}

}  // namespace conformance
