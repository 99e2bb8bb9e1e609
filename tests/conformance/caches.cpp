// Paged and fp8 caches, under few queries and under many.

#include "conformance/caches.hpp"

#include <cmath>
#include <string>

namespace conformance {
namespace {

using support::Array;
using support::Attention;
using support::Case;
using support::Index;
using support::Layout;
using support::Shape;

// Backends have one kernel for decoding and another for prefill.
int few_or_many_queries() { return GENERATE(2, 70); }

void ragged_tails(Cache cache) {
  int variant = 0;
  for (const auto& [head_size, value_size] : {std::pair{64, 64}, {128, 128}, {256, 256}}) {
    for (const double softcap : {0.0, 9.0}) {
      const Case spec{.keys = 300,
                      .heads = 2,
                      .kv_heads = 1,
                      .head_size = head_size,
                      .value_size = value_size,
                      .causal = true,
                      .kv_lengths = {299, 75, 17},
                      .softcap = softcap};
      conform(stored_in(cache, spec.packed({3, 70, 1}, {}), variant++));
    }
  }
}

void mixed_batch(Cache cache) {
  const int chunk = target().size(700, 140, 70);
  const int keys = target().size(5000, 700, 300);
  Case spec = Case{.keys = keys,
                   .heads = 4,
                   .kv_heads = target().size(2, 2, 1),
                   .causal = true,
                   .kv_lengths = {keys, chunk, 40, 0, 8, keys - 1, 0, 131},
                   .spare_rows = 2}
                  .packed({1, chunk, 0, 0, 8, 9, 2, 1}, {});
  conform(stored_in(cache, spec));
  spec.head_size = 192;
  spec.value_size = 128;
  spec.left = 100;
  spec.sinks = true;
  conform(stored_in(cache, spec, 1));

  // The same padded: rows past a q_length are empty, whichever kernel takes the sequence.
  conform(stored_in(cache,
                    {.batch = 5,
                     .queries = 40,
                     .keys = keys,
                     .heads = 2,
                     .kv_heads = 1,
                     .causal = true,
                     .q_lengths = {1, 40, 0, 8, 9},
                     .kv_lengths = {keys, 77, 5, keys - 9, 9},
                     .sinks = true},
                    2));
}

void unused_slots(Cache cache) {
  const int queries = few_or_many_queries();
  const std::vector<Case> cases{
      {.batch = 2, .queries = queries, .keys = 128, .kv_lengths = {1, 3}},
      {.queries = queries, .keys = 300, .causal = true, .left = 37, .kv_lengths = {261}},
      {.queries = queries, .keys = 200, .kv_starts = {131}, .kv_lengths = {137}, .softcap = 9}};
  int variant = 0;
  for (const Case& dense : cases) {
    Case spec = stored_in(cache, dense, variant++);
    if (spec.page_size == 1) spec.page_size = 4;
    Attention clean(spec);
    clean.fill_unused(0);
    verify(clean);
    for (const double stray : {std::nan(""), HUGE_VAL}) {
      Attention dirty(spec);
      dirty.fill_unused(stray);
      run(dirty);
      INFO(spec.describe() << " with " << stray);
      CHECK(dirty.out.same_bytes(clean.out));
      CHECK(dirty.lse.same_bytes(clean.lse));
    }
  }
}

// The message with which the target refuses a case.
std::string refusal_of(const Case& spec) {
  try {
    Attention(spec).upload(context(), target().device, target().backend);
  } catch (const tilewise::Error& error) {
    if (error.status() == TW_UNSUPPORTED) return error.what();
  }
  return "";
}

void conform_or_name_fp8(const Case& spec) {
  if (target().covers(spec)) return conform(spec);
  const std::string refusal = refusal_of(spec);
  INFO(spec.describe() << ": " << refusal);
  CHECK(refusal.find("float8_e4m3") != std::string::npos);
}

}  // namespace

TEST_EACH_CACHE("Prefill and decoding are right on partial tiles", "[decode][sample]", ragged_tails)
TEST_EACH_CACHE("One batch may mix prefill, decoding and empty sequences", "[decode]", mixed_batch)
TEST_EACH_CACHE("Unused cache slots change no bit of the output", "[decode]", unused_slots)

TEST_CASE("A paged cache is right at any page size", "[paged]") {
  const int queries = few_or_many_queries();
  int variant = 0;
  for (const int page_size : {1, 3, 16, 48, 128, 256, 300}) {
    Case spec = stored_in(Cache::kPaged,
                          {.batch = 2,
                           .queries = queries,
                           .keys = 400,
                           .heads = target().size(4, 2, 1),
                           .kv_heads = target().size(2, 2, 1),
                           .head_size = std::array{128, 72, 256, 64, 96}.at(variant % 5),
                           .causal = variant % 2 == 0,
                           .kv_starts = {0, 5},
                           .kv_lengths = {399, 97}},
                          variant);
    spec.page_size = page_size;
    spec.placement = variant++;
    conform(spec);
  }
}

TEST_CASE("Sequences may share pages", "[paged]") {
  conform({.batch = 3,
           .queries = few_or_many_queries(),
           .keys = 160,
           .causal = true,
           .left = 60,
           .kv_lengths = {160, 75, 110},
           .page_size = 16,
           .shared_pages = 5});
}

TEST_CASE("Pages and the page table may have strides of their own", "[paged]") {
  const int queries = few_or_many_queries();
  for (int index = 1; index <= static_cast<int>(Layout::kReversed); ++index) {
    const auto layout = static_cast<Layout>(index);
    if (layout == Layout::kShared) continue;
    Case spec{.batch = 2, .queries = queries, .keys = 48, .heads = 2, .page_size = 16};
    spec.layouts.at(1 + index % 2) = layout;
    conform(spec);
    if (target().covers(spec)) continue;
    spec.layouts = {};
    spec.score_layout = layout;
    conform(spec);
  }
}

TEST_CASE("Prefill over pages takes every option", "[paged]") {
  const auto check = [](Case spec) {
    spec.page_size = 48;
    conform(spec);
  };
  check({.queries = 140, .keys = 250, .left = 40, .right = 9, .sinks = true, .float_out = true});
  check({.queries = 70, .keys = 200, .causal = true, .q_offset = -9, .alibi = {1}, .dropout = 0.3});
  check({.queries = 70, .keys = 200, .bias = {70, 200}, .mask = {200}});
}

TEST_CASE("Over pages, a tile of queries that sees no key gives empty rows", "[paged][sample]") {
  for (const auto& [head_size, softcap] : {std::pair{64, 0.0}, {64, 9.0}, {256, 0.0}}) {
    for (const int page_size : {4, 64})
      conform({.queries = 290,
               .keys = 64,
               .head_size = head_size,
               .causal = true,
               .kv_lengths = {21},
               .softcap = softcap,
               .page_size = page_size});
  }
}

TEST_CASE("Paged calls with no sequences, no queries or no keys succeed", "[paged]") {
  const int queries = few_or_many_queries();
  conform({.batch = 2, .queries = queries, .keys = 0, .sinks = true, .page_size = 16});
  conform({.batch = 2, .queries = queries, .keys = 32, .kv_lengths = {0, 0}, .page_size = 16});
  conform({.batch = 0, .queries = queries, .keys = 32, .page_size = 16});
  conform({.queries = 0, .keys = 32, .page_size = 16});
}

TEST_CASE("A paged call takes more than 65,535 sequences", "[paged][decode]") {
  const int count = target().size(65536, 65536, 256);
  Attention attention({.batch = count, .head_size = 8, .page_size = 1});
  run(attention);
  CHECK(attention.out.same_bytes(attention.v));

  Attention packed(Case{.head_size = 8, .page_size = 1}.packed(std::vector<int>(count, 1), {}));
  run(packed);
  CHECK(packed.out.same_bytes(packed.v));
}

TEST_CASE("An fp8 cache is taken, or refused by name, as the support table says", "[fp8]") {
  const int queries = few_or_many_queries();
  for (const tw_dtype type : {TW_FLOAT16, TW_BFLOAT16}) {
    if (!target().covers({.type = type})) continue;
    for (const int page_size : {0, 16})
      conform_or_name_fp8({.type = type,
                           .queries = queries,
                           .keys = 90,
                           .page_size = page_size,
                           .fp8_cache = true});
  }
  for (const int head_size : {8, 72, 200})
    conform_or_name_fp8(
        {.queries = queries, .keys = 90, .head_size = head_size, .fp8_cache = true});
}

TEST_CASE("fp8 queries are taken, or refused by name, as the support table says", "[fp8][fp8q]") {
  const int queries = few_or_many_queries();
  for (const int page_size : {0, 16}) {
    conform_or_name_fp8({.type = TW_FLOAT8_E4M3,
                         .batch = 2,
                         .queries = queries,
                         .keys = 150,
                         .heads = 4,
                         .kv_heads = 2,
                         .causal = true,
                         .page_size = page_size,
                         .q_scale = {2, 2},
                         .k_scale = {2},
                         .v_scale = {2, 1}});
  }
}

TEST_CASE("An fp8 cache's scales broadcast, and may be zero or negative", "[fp8]") {
  require_fp8_cache();
  const int queries = few_or_many_queries();
  const std::array shapes{Shape{2, 3}, Shape{3}, Shape{2, 1}, Shape{1}, Shape{}};
  for (std::size_t i = 0; i < shapes.size(); ++i) {
    conform({.batch = 2,
             .queries = queries,
             .keys = queries <= 8 ? target().size(3000, 600, 300) : 90,
             .heads = queries <= 8 ? 6 : 3,
             .kv_heads = 3,
             .head_size = 32,
             .causal = true,
             .softcap = i == 1 ? 5.0 : 0,
             .alibi = i == 2 ? Shape{queries <= 8 ? 6 : 3} : Shape{},
             .sinks = i == 0,
             .fp8_cache = true,
             .k_scale = shapes.at(i),
             .v_scale = shapes.at((i + 1) % shapes.size()),
             .signed_scales = i != 3});
  }
}

TEST_CASE("Over an fp8 cache, bf16 queries keep their range", "[fp8]") {
  require_fp8_cache();
  const int power = GENERATE(-60, 25, 90);
  Attention attention({.type = TW_BFLOAT16,
                       .queries = few_or_many_queries(),
                       .keys = 70,
                       .heads = 2,
                       .kv_heads = 1,
                       .fp8_cache = true,
                       .k_scale = {1}});
  attention.q.generate([&](const Index& i) {
    return std::ldexp(attention.q.get(i), power - static_cast<int>(i[1] % 3 + i[2]));
  });
  attention.k_scale.generate([&](const Index&) { return std::ldexp(1.0, -power); });
  verify(attention);
}

TEST_CASE("Every value of an fp8 cache is read exactly", "[fp8]") {
  require_fp8_cache();
  // The 127 magnitudes: subnormals, then eight to each power of two.
  const auto value_of = [](const Index& i) {
    const auto n = static_cast<int>(i[3] % 127);
    return (i[0] == 0 ? 1 : -1) * (n < 8 ? n / 512.0 : std::ldexp(8 + n % 8, n / 8 - 10));
  };
  Attention attention({.type = GENERATE(TW_FLOAT16, TW_BFLOAT16),
                       .batch = 2,
                       .queries = few_or_many_queries(),
                       .keys = 1,
                       .head_size = 128,
                       .fp8_cache = true});
  attention.k.generate(value_of);
  attention.v.generate(value_of);
  verify(attention);
  int wrong = 0;
  attention.out.for_each([&](const Index& i) { wrong += attention.out.get(i) != value_of(i); });
  CHECK(wrong == 0);
}

TEST_CASE("A NaN in an fp8 cache propagates", "[fp8]") {
  require_fp8_cache();
  const Case spec{.type = GENERATE(TW_FLOAT16, TW_BFLOAT16),
                  .queries = few_or_many_queries(),
                  .keys = 40,
                  .fp8_cache = true};
  for (Array Attention::* const which : {&Attention::k, &Attention::v}) {
    Attention attention(spec);
    (attention.*which).set({0, 33, 0, 5}, std::nan(""));
    run(attention);
    CHECK(std::isnan(attention.out.get({0, 0, 0, 5})));
  }
}

}  // namespace conformance
