// Decoding: up to eight queries, with GQA packing and split-KV.

#include <cmath>
#include <vector>

#include "conformance/caches.hpp"

namespace conformance {
namespace {

using support::Attention;
using support::Case;
using support::Index;

// Long enough for many KV splits; on a simulator, for three.
int long_cache() { return target().size(20000, 2100, 1100); }

void shapes(Cache cache) {
  // The step shares no factor with the lists' lengths, so every entry of each is reached.
  const int step = target().size(7, 13, 23);
  int combination = static_cast<int>(cache);
  for (int queries = 1; queries <= 8; ++queries) {
    for (const int group : {1, 3, 4, 8, 32, 128}) {
      for (const auto& [head_size, value_size] :
           {std::pair{64, 64}, {72, 72}, {128, 128}, {192, 128}, {256, 256}}) {
        if (++combination % step != 0) continue;
        const int kv_heads = group <= 8 ? 2 : 1;
        const int keys = group <= 8 ? target().size(700, 300, 140) : target().size(700, 140, 40);
        conform(stored_in(cache,
                          {.batch = 2,
                           .queries = queries,
                           .keys = keys,
                           .heads = group * kv_heads,
                           .kv_heads = kv_heads,
                           .head_size = head_size,
                           .value_size = value_size,
                           .causal = true,
                           .kv_lengths = {keys - 1, 5}},
                          combination / step + combination / 5));
      }
    }
  }
}

void decode_options(Cache cache) {
  const int keys = target().size(3000, 1100, 600);
  int variant = 0;
  const auto check = [&](Case spec) {
    spec.batch = 2;
    spec.queries = 3;
    spec.keys = keys;
    spec.heads = 4;
    spec.kv_heads = target().size(2, 2, 1);
    spec.head_size = spec.value_size = target().size(128, 32, 32);
    if (spec.kv_lengths.empty()) spec.kv_lengths = {keys, 77};
    conform(stored_in(cache, spec, variant++));
  };
  check({.causal = true, .left = keys - 50, .sinks = true, .float_out = true});
  check({.left = 300, .right = 270, .q_offsets = {310, -271}, .batch_invariant = true});
  check({.causal = true, .q_lengths = {2, 0}, .kv_starts = {19, 77}, .sinks = true});
  check({.scale = -0.3, .softcap = 4, .alibi = {2, 4}});
  check({.causal = true, .scale = 0, .dropout = 0.25});
  check({.bias = {2, 4, 3, keys}, .mask = {2, 1, 1, keys}});
  check({.causal = true, .bias = {4, 1, keys}, .float_bias = true, .mask = {3, keys}});
}

void long_keys(Cache cache) {
  int variant = 0;
  for (const bool invariant : {false, true}) {
    const int keys = target().size(70000, 5000, 1100);
    conform(stored_in(cache,
                      {.batch = 3,
                       .queries = invariant ? 2 : 1,
                       .keys = keys,
                       .heads = 4,
                       .kv_heads = 1,
                       .causal = true,
                       .kv_lengths = {513, keys, 256},
                       .batch_invariant = invariant},
                      variant++));
  }
}

// More sequences than a warp has lanes, of which some far outgrow the rest.
void uneven_batch(Cache cache) {
  const int keys = target().size(9000, 4500, 4200);
  std::vector<int> lengths(70);
  for (int b = 0; b < 70; ++b) lengths[b] = b % target().size(3, 11, 23) == 0 ? keys - 37 * b : b;
  int variant = 0;
  for (const bool invariant : {false, true}) {
    conform(stored_in(cache,
                      {.batch = 70,
                       .keys = keys,
                       .heads = target().size(4, 2, 2),
                       .kv_heads = target().size(2, 1, 1),
                       .head_size = 16,
                       .kv_lengths = lengths,
                       .batch_invariant = invariant},
                      variant++));
  }
}

void empty_splits(Cache cache) {
  const bool invariant = GENERATE(false, true);
  Attention attention(stored_in(
      cache, {.batch = 2, .keys = 2048, .kv_lengths = {0, 1}, .batch_invariant = invariant}));
  verify(attention);
  CHECK(attention.lse.get({0, 0, 0, 0}) == -HUGE_VAL);
  conform(stored_in(cache, {.keys = 2048, .left = 3, .right = 0, .batch_invariant = invariant}, 1));

  // The last split holds one key, which only the last query sees. Then a mask hides whole splits.
  conform(
      stored_in(cache, {.queries = 8, .keys = 513, .causal = true, .batch_invariant = invariant}));
  Attention masked(stored_in(cache, {.queries = 3,
                                     .keys = 1100,
                                     .head_size = 16,
                                     .mask = {3, 1100},
                                     .batch_invariant = invariant}));
  masked.mask.generate(
      [](const Index& i) { return i[2] == 1 ? i[3] > 1050 : i[2] == 2 && i[3] < 9; });
  verify(masked);
}

// The largest logit lies in the first split for one head, in the last for another, and far from 0.
void steep_scores(Cache cache) {
  const int keys = long_cache();
  const std::array signs{1, -1, 1, -1};
  int variant = 0;
  for (const double height : {0.25, 16384.0}) {
    Case spec = stored_in(
        cache,
        {.keys = keys, .heads = 4, .kv_heads = 1, .head_size = 16, .scale = 1, .sinks = true},
        variant++);
    spec.k_scale = {};
    Attention attention(spec);
    attention.q.generate(
        [&](const Index& i) { return i[3] == i[2] / 2 ? signs.at(i[2]) * height : 0; });
    attention.k.generate([&](const Index& i) {
      return i[3] == 0 ? 400 * static_cast<double>(i[1]) / keys - 200 : 256;
    });
    verify(attention);
  }
}

void many_heads(Cache cache) {
  const int side = target().size(256, 24, 3);
  conform(stored_in(cache, {.batch = side + 1,
                            .keys = 600,
                            .heads = side,
                            .kv_heads = 1,
                            .head_size = 16,
                            .batch_invariant = true}));
}

}  // namespace

TEST_EACH_CACHE("GQA packing is right for 1 to 8 queries, at each group and head size", "[decode]",
                shapes)
TEST_EACH_CACHE("Decoding takes every option", "[decode]", decode_options)
TEST_EACH_CACHE("Split-KV is right over a long cache", "[decode][sample]", long_keys)
TEST_EACH_CACHE("Split-KV is right when a few sequences are far longer than the rest", "[decode]",
                uneven_batch)
TEST_EACH_CACHE("The split-KV combine ignores splits with no visible key", "[decode]", empty_splits)
TEST_EACH_CACHE("The split-KV combine is right when the splits' maxima are huge or far apart",
                "[decode]", steep_scores)
TEST_EACH_CACHE("The split-KV combine takes more than 65,535 rows", "[decode]", many_heads)

TEST_CASE("A NaN in one KV split reaches its own head's output, and no other's", "[decode]") {
  Attention attention({.keys = long_cache(), .heads = 2, .head_size = 16});
  attention.k.set({0, 700, 1, 5}, std::nan(""));
  verify(attention);
  CHECK(std::isfinite(attention.out.get({0, 0, 0, 0})));
  CHECK(std::isnan(attention.out.get({0, 0, 1, 0})));
}

}  // namespace conformance
