// q, k and v all in fp8. The bound of docs/semantics.md is for the worst case, and far too wide to
// show a misplaced key. So random data is also held to the typical error, and other data is chosen
// so that the tensor cores lose nothing.

#include <algorithm>
#include <cmath>
#include <numbers>

#include "catch.hpp"
#include "conformance/target.hpp"

namespace conformance {
namespace {

using support::Array;
using support::Attention;
using support::Case;
using support::Index;
using support::Layout;

Case in_fp8(Case spec) {
  spec.type = TW_FLOAT8_E4M3;
  return spec;
}

// With a scale of its own for each tensor, sequence and KV head.
Case scaled(Case spec) {
  spec.q_scale = spec.k_scale = spec.v_scale = {spec.batch, spec.kv_heads};
  return in_fp8(spec);
}

void require_fp8_queries() {
  if (!target().covers(in_fp8({}))) SKIP("the target has no fp8 queries");
}

struct Errors {
  double out = 0;  // Root mean square, over that of the exact result.
  double lse = 0;  // The largest, over 1 + |lse|.
};

Errors measure(Attention& attention) {
  Attention exact = attention;
  verify(attention);
  write_exact_outputs(exact);
  Errors errors;
  double squares = 0;
  exact.out.for_each([&](const Index& i) {
    if (exact.out.is_untouched(i)) return;
    errors.out += std::pow(attention.out.get(i) - exact.out.get(i), 2);
    squares += std::pow(exact.out.get(i), 2);
  });
  if (errors.out != 0) errors.out = std::sqrt(errors.out / squares);
  exact.lse.for_each([&](const Index& i) {
    if (const double lse = exact.lse.get(i); std::isfinite(lse))
      errors.lse = std::max(errors.lse, std::abs(attention.lse.get(i) - lse) / (1 + std::abs(lse)));
  });
  return errors;
}

constexpr double kTypicalError = 0.03;

// q and k are whole multiples of a step, so that q.k is exact and the lse shows every key.
void conform_closely(const Case& spec) {
  INFO(spec.describe());
  Attention attention(spec);
  for (const auto& [operand, scales] :
       {std::pair{&attention.q, &attention.q_scale}, {&attention.k, &attention.k_scale}}) {
    const double step = *scales ? 64 : 1;
    operand->generate(
        [&, array = operand](const Index& i) { return step * std::round(array->get(i) / step); });
  }
  const Errors errors = measure(attention);
  CHECK(errors.out <= kTypicalError);
  CHECK(errors.lse <= (spec.softcap == 0 ? 1e-5 : 2e-3));  // A GPU's tanh has 11 bits.
}

TEST_CASE("fp8 queries: the RMS error is under 3% at each head size", "[fp8q]") {
  require_fp8_queries();
  const auto [head_size, value_size] = GENERATE(table<int, int>(
      {{8, 64}, {64, 64}, {72, 40}, {32, 128}, {128, 128}, {192, 128}, {256, 256}}));
  const Case spec = scaled({.queries = 70,
                            .keys = 700,
                            .heads = 2,
                            .kv_heads = 1,
                            .head_size = head_size,
                            .value_size = value_size,
                            .causal = head_size % 64 != 0});
  INFO(spec.describe());
  Attention attention(spec);
  const Errors errors = measure(attention);
  CHECK(errors.out <= kTypicalError);
  CHECK(errors.lse <= 1e-3);
}

// Eight columns are too few for a typical error.
TEST_CASE("fp8 queries: head size 8 meets the bound", "[fp8q]") {
  require_fp8_queries();
  conform(scaled({.queries = 70, .keys = 700, .head_size = 8}));
}

TEST_CASE("fp8 queries: every kernel takes every option", "[fp8q][sample]") {
  require_fp8_queries();
  const int head_size = GENERATE(64, 128, 256);
  const auto with = [&](Case spec) {
    spec.batch = spec.heads = 2;
    spec.kv_heads = 1;
    spec.queries = 70;
    spec.keys = 300;
    spec.head_size = spec.value_size = head_size;
    conform_closely(scaled(spec));
  };
  with({.left = 150, .right = 7, .q_offsets = {-5, 200}, .sinks = true});
  with({.q_lengths = {0, 13}, .kv_starts = {0, 37}, .kv_lengths = {300, 171}, .float_out = true});
  with({.scale = -0.05, .layouts = {Layout::kSlice, Layout::kHeadMajor, Layout::kSlice}});
  with({.causal = true, .softcap = 3, .alibi = {2}});
  with({.alibi = {2, 2}});
  with({.mask = {2, 1, 1, 300}});
  with({.bias = {2, 1, 300}, .dropout = 0.25});
  with({.bias = {300}, .float_bias = true, .mask = {70, 300}});
}

TEST_CASE("fp8 queries: packed batches and pages are right, with many tiles for each SM",
          "[fp8q]") {
  require_fp8_queries();
  const int head_size = GENERATE(64, 128, 256);
  const int heads = target().size(48, 4, 2);
  const Case spec{.heads = heads, .kv_heads = heads / 2, .head_size = head_size, .causal = true};
  conform_closely(scaled(spec.packed({130, 0, 1, 40, 5}, {130, 9, 700, 0, 660})));
  Case paged = spec.packed({33, 2}, {});
  paged.keys = 400;
  paged.kv_lengths = {400, 77};
  paged.page_size = 16;
  conform_closely(scaled(paged));
}

TEST_CASE("fp8 queries: scales may be absent, broadcast, zero, negative or extreme", "[fp8q]") {
  require_fp8_queries();
  const double softcap = GENERATE(0.0, 5.0);
  Case spec{.batch = 3, .queries = 20, .keys = 270, .heads = 3, .softcap = softcap};
  conform_closely(in_fp8(spec));
  spec.q_scale = {3};
  spec.k_scale = {3, 1};
  spec.v_scale = {1};
  conform_closely(in_fp8(spec));
  spec.signed_scales = true;
  conform_closely(scaled(spec));

  Attention attention(scaled({.queries = 20, .keys = 270, .softcap = softcap}));
  attention.q_scale.fill(1e-20);
  attention.v_scale.fill(1e10);
  CHECK(measure(attention).out <= 0x1p-8);  // All weights are equal.
}

// Row i sees key i at a logit of 128, and no other above 64.
TEST_CASE("fp8 queries: transposing V pairs each weight with its own row", "[fp8q]") {
  require_fp8_queries();
  const int head_size = GENERATE(64, 128, 256);
  const Case spec = in_fp8({.queries = 256, .head_size = head_size, .scale = 1});
  Attention attention(spec);
  for (Array* operand : {&attention.q, &attention.k}) {
    operand->generate(
        [](const Index& i) { return i[3] == i[1] % 16 || i[3] == 16 + i[1] / 16 ? 8 : 0; });
  }
  run(attention);
  int wrong = 0;
  attention.v.for_each([&](const Index& i) {
    wrong += !(std::abs(attention.out.get(i) - attention.v.get(i)) < 1e-20);
  });
  CHECK(wrong == 0);
}

// In one accumulator of 14 bits, each product would be cut short from about the 2,000th key on.
TEST_CASE("fp8 queries: two-level accumulation keeps the small terms of a long sum", "[fp8q]") {
  require_fp8_queries();
  const int head_size = GENERATE(64, 128, 256);
  const int keys = target().size(1 << 16, 0, 1 << 12);
  const Case spec = in_fp8({.queries = 3, .keys = keys, .head_size = head_size, .float_out = true});
  Attention attention(spec);
  attention.q.fill(0);
  attention.v.generate([](const Index& i) { return 1 + static_cast<double>(i[3] % 8) / 8; });
  CHECK(measure(attention).out <= 1e-6);
}

// Logits step by 4 ln 2 every 512 keys, so that the row max moves while the second-level
// accumulator holds earlier keys, and every weight is a power of two.
TEST_CASE("fp8 queries: the second-level accumulator is rescaled when the row max moves",
          "[fp8q]") {
  require_fp8_queries();
  const int head_size = GENERATE(64, 128, 256);
  const int direction = GENERATE(1, -1);
  const Case spec = in_fp8({.queries = 3,
                            .keys = 1536,
                            .head_size = head_size,
                            .scale = direction * 4 * std::numbers::ln2,
                            .float_out = true});
  Attention attention(spec);
  attention.q.generate([](const Index& i) { return i[3] == 0 ? 1 : 0; });
  attention.k.generate([](const Index& i) { return i[1] / 512; });
  attention.v.generate([](const Index& i) { return i[1] / 512 == i[3] % 3 ? 1 : 0; });
  CHECK(measure(attention).out <= 1e-5);
}

TEST_CASE("fp8 queries: under batch_invariant, the rows past q_lengths change no bit", "[fp8q]") {
  require_fp8_queries();
  const int head_size = GENERATE(64, 128, 256);
  // The last rows in use share a warp with unused ones, whose logits are far larger, or NaN.
  const int queries = target().size(584, 0, 68);
  Case spec = in_fp8({.queries = queries,
                      .keys = target().size(2000, 0, 600),
                      .heads = target().size(8, 0, 1),
                      .head_size = head_size,
                      .batch_invariant = true,
                      .float_out = true});
  Attention alone(spec);
  verify(alone);
  spec.queries += target().size(200, 0, 20);
  spec.q_lengths = {queries};
  for (const double stray : {0.0, 64.0, std::nan("")}) {
    Attention padded(spec);
    padded.fill_unused(stray);
    run(padded);
    int differing = 0;
    alone.out.for_each([&](const Index& i) { differing += alone.out.get(i) != padded.out.get(i); });
    alone.lse.for_each([&](const Index& i) { differing += alone.lse.get(i) != padded.lse.get(i); });
    INFO(spec.describe() << " with " << stray << " in the unused rows");
    CHECK(differing == 0);
  }
}

TEST_CASE("fp8 queries: a visible NaN propagates, and an empty row is 0 under any scale",
          "[fp8q]") {
  require_fp8_queries();
  Attention attention(scaled({.batch = 3, .queries = 2, .keys = 700, .kv_lengths = {700, 700, 0}}));
  attention.q.set({0, 0, 0, 5}, std::nan(""));
  attention.v.set({1, 650, 0, 9}, std::nan(""));
  attention.v_scale.set({0, 0, 1, 0}, 0);
  attention.v_scale.set({0, 0, 2, 0}, HUGE_VAL);
  run(attention);
  CHECK(std::isnan(attention.out.get({0, 0, 0, 0})));
  CHECK(std::isfinite(attention.out.get({0, 1, 0, 0})));
  CHECK(std::isnan(attention.out.get({1, 0, 0, 9})));
  CHECK(attention.out.get({1, 0, 0, 8}) == 0);
  CHECK(attention.out.get({2, 0, 0, 0}) == 0);
}

}  // namespace
}  // namespace conformance
