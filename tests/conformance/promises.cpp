// Promises about bits: what may not change a result, and what a bad length may not do.

#include <cmath>

#include "catch.hpp"
#include "conformance/target.hpp"

namespace conformance {
namespace {

using support::Attention;
using support::Case;
using support::Index;

}  // namespace

TEST_CASE("Rows outside the lengths and the window change no bit of the output") {
  const tw_dtype type = each_type();
  const std::vector<Case> cases{{.type = type, .batch = 2, .keys = 128, .kv_lengths = {1, 3}},
                                {.type = type,
                                 .batch = 2,
                                 .queries = 150,
                                 .keys = 500,
                                 .left = 70,
                                 .right = 3,
                                 .q_offset = 140,
                                 .q_lengths = {150, 37},
                                 .scale = 2},
                                {.type = type,
                                 .batch = 2,
                                 .queries = 9,
                                 .keys = 300,
                                 .head_size = 256,
                                 .kv_starts = {130, 7},
                                 .kv_lengths = {141, 299},
                                 .softcap = 30}};
  for (const Case& spec : cases) {
    Attention clean(spec);
    clean.fill_unused(0);
    verify(clean);
    for (const double stray : {std::nan(""), HUGE_VAL, 1000.0}) {
      Attention dirty(spec);
      dirty.fill_unused(stray);
      run(dirty);
      INFO(spec.describe() << " with " << stray);
      CHECK(dirty.out.same_bytes(clean.out));
      CHECK(dirty.lse.same_bytes(clean.lse));
    }
  }
}

TEST_CASE("The forward pass is bitwise repeatable") {
  const int head_size = GENERATE(64, 128, 256);
  Attention attention({.batch = 2,
                       .queries = target().size(2048, 200, 140),
                       .heads = 8,
                       .kv_heads = 2,
                       .head_size = head_size,
                       .causal = head_size != 128});
  verify(attention);
  const support::Array first = attention.out;
  for (int repeat = 0; repeat < target().size(20, 20, 1); ++repeat) {
    attention.enqueue();
    attention.download();
    CHECK(attention.out.same_bytes(first));
  }
}

TEST_CASE("Under batch_invariant, other sequences and capacity change no bit of the output") {
  const int head_size = GENERATE(64, 128, 256);
  Attention alone({.queries = 130,
                   .keys = 333,
                   .heads = 2,
                   .head_size = head_size,
                   .left = 250,
                   .batch_invariant = true});
  Attention crowded({.batch = 4,
                     .queries = 600,
                     .keys = 1100,
                     .heads = 2,
                     .head_size = head_size,
                     .left = 250,
                     .q_lengths = {130, 600, 5, 599},
                     .kv_lengths = {333, 1100, 9, 700},
                     .batch_invariant = true});
  verify(alone);
  verify(crowded);
  int differing = 0;
  alone.out.for_each(
      [&](const Index& i) { differing += alone.out.get(i) == crowded.out.get(i) ? 0 : 1; });
  alone.lse.for_each(
      [&](const Index& i) { differing += alone.lse.get(i) == crowded.lse.get(i) ? 0 : 1; });
  CHECK(differing == 0);
}

TEST_CASE("Dropout adds device_seed to the host's seed") {
  Attention attention({.queries = 70, .dropout = 0.5, .seed = 12});
  verify(attention);
  const support::Array expected = attention.out;
  support::Array seed(TW_INT64, {});
  seed.fill(5);
  attention.options().device_seed = seed.upload(target().device);
  for (const std::uint64_t host_seed : {12, 7}) {
    attention.options().seed = host_seed;
    attention.enqueue();
    attention.download();
    CHECK(attention.out.same_bytes(expected) == (host_seed == 7));
  }
}

TEST_CASE("Bad lengths are reported when checked, and otherwise clamped", "[sample]") {
  const int bad = GENERATE(-1, 141, INT32_MAX, INT32_MIN);
  const auto [name, field] =
      GENERATE(std::pair{"q_lengths", &Case::q_lengths}, std::pair{"kv_starts", &Case::kv_starts},
               std::pair{"kv_lengths", &Case::kv_lengths});
  Case spec{.batch = 2, .queries = 140, .causal = true};
  spec.*field = {100, bad};
  Attention attention(spec);
  const support::Array untouched = attention.out;
  attention.upload(context(), target().device, target().backend);
  attention.options().check_lengths = target().on_gpu();
  CHECK_THROWS_WITH(attention.enqueue(),
                    std::string(name) + "[1] is " + std::to_string(bad) + "; expected 0 to 140");
  attention.download();
  CHECK(attention.out.same_bytes(untouched));
  if (target().on_gpu()) verify(attention);
}

}  // namespace conformance
