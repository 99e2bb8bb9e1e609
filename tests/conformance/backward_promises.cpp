// Promises about the bits of gradients, and about shards of the keys.

#include <cmath>

#include "catch.hpp"
#include "conformance/target.hpp"

namespace conformance {
namespace {

using support::Array;
using support::Attention;
using support::Case;
using support::Index;

constexpr std::array kGradients{&Attention::d_q, &Attention::d_k, &Attention::d_v,
                                &Attention::d_bias, &Attention::d_sinks};

bool same_gradients(const Attention& a, const Attention& b) {
  return std::ranges::all_of(kGradients,
                             [&](auto which) { return (a.*which).same_bytes(b.*which); });
}

// Later runs also start from the workspace that the one before left.
void expect_repeatable(Case spec) {
  spec.backward = spec.deterministic = true;
  if (!target().covers(spec)) return conform(spec);
  Attention attention(spec);
  verify(attention);
  const Attention first = attention;
  INFO(spec.describe());
  for (int run = 1; run < target().size(20, 20, 2); ++run) {
    attention.enqueue_backward();
    attention.download_gradients();
    CHECK(same_gradients(attention, first));
  }
}

}  // namespace

TEST_CASE("Rows outside the lengths and the window change no bit of a gradient", "[backward]") {
  const tw_dtype type = each_type();
  const std::vector<Case> cases{{.batch = 2, .keys = 128, .kv_lengths = {1, 3}},
                                {.batch = 2,
                                 .queries = 150,
                                 .keys = 400,
                                 .head_size = 128,
                                 .left = 70,
                                 .right = 3,
                                 .q_offset = 140,
                                 .q_lengths = {150, 37},
                                 .d_lse = true},
                                {.batch = 2,
                                 .queries = 9,
                                 .keys = 300,
                                 .head_size = 256,
                                 .q_lengths = {4, 9},
                                 .kv_starts = {130, 7},
                                 .kv_lengths = {141, 299},
                                 .softcap = 30,
                                 .sinks = true,
                                 .bias = {9, 300},
                                 .d_bias = true,
                                 .d_sinks = true}};
  for (Case spec : cases) {
    spec.type = type;
    spec.backward = spec.deterministic = true;
    Attention clean(spec);
    clean.fill_unused(0);
    verify(clean);
    for (const double stray : {std::nan(""), HUGE_VAL, 1000.0}) {
      Attention dirty(spec);
      dirty.fill_unused(stray);
      run(dirty);
      INFO(spec.describe() << " with " << stray);
      CHECK(same_gradients(dirty, clean));
    }
  }
}

TEST_CASE("Deterministic gradients are bitwise repeatable", "[backward]") {
  const int head_size = GENERATE(64, 128, 256, 512);
  // In float32, rounding does not hide a change in the order of a sum.
  expect_repeatable({.batch = 2,
                     .queries = target().size(2048 * 64 / head_size, 150, 140),
                     .keys = target().size(2048, 300, 270),
                     .heads = target().size(8, 2, 2),
                     .kv_heads = target().size(2, 1, 1),
                     .head_size = head_size,
                     .causal = head_size != 128,
                     .float_gradients = true});
}

TEST_CASE("Deterministic d_bias and d_sinks are bitwise repeatable", "[backward]") {
  const int queries = target().size(140, 70, 70);
  for (const support::Shape& shape : {support::Shape{queries, 270}, support::Shape{4, 1, 1}}) {
    expect_repeatable({.batch = target().size(3, 2, 1),
                       .queries = queries,
                       .keys = 270,
                       .heads = 4,
                       .kv_heads = 2,
                       .head_size = 16,
                       .sinks = true,
                       .bias = shape,
                       .float_bias = true,
                       .seed = 2,
                       .d_lse = true,
                       .d_bias = true,
                       .d_sinks = true,
                       .float_gradients = true});
  }
}

TEST_CASE("Under batch_invariant, other sequences and capacity change no bit of a gradient",
          "[backward]") {
  Case spec{.queries = 130,
            .keys = 333,
            .heads = 2,
            .kv_heads = 1,
            .head_size = GENERATE(64, 128, 256, 320),
            .left = 250,
            .batch_invariant = true,
            .backward = true,
            .float_gradients = true};
  if (!target().covers(spec)) return conform(spec);
  Attention alone(spec);
  spec.batch = 3;
  spec.queries = 300;
  spec.keys = 600;
  spec.q_lengths = {130, 5, 299};
  spec.kv_lengths = {333, 600, 70};
  Attention crowded(spec);
  run(alone);
  verify(crowded);
  int differing = 0;
  for (const auto which : {&Attention::d_q, &Attention::d_k, &Attention::d_v}) {
    (alone.*which).for_each([&](const Index& i) {
      differing += (alone.*which).get(i) != (crowded.*which).get(i);
    });
  }
  CHECK(differing == 0);
}

TEST_CASE("The backward pass adds device_seed to the host's seed", "[backward]") {
  Attention attention(
      {.queries = 70, .dropout = 0.5, .seed = 12, .backward = true, .deterministic = true});
  verify(attention);
  const Attention expected = attention;
  Array seed(TW_INT64, {});
  seed.fill(5);
  attention.options().device_seed = seed.upload(target().device);
  for (const std::uint64_t host_seed : {12, 7}) {
    attention.options().seed = host_seed;
    attention.enqueue_backward();
    attention.download();
    CHECK(same_gradients(attention, expected) == (host_seed == 7));
  }
}

TEST_CASE("The gradients of shards of the keys add up to those of the whole", "[backward]") {
  // The first 101 rows see nothing of the second shard, which carries the sink.
  const tw_dtype type = each_type();
  Attention attention({.type = type,
                       .queries = 150,
                       .keys = 200,
                       .heads = 2,
                       .kv_heads = 1,
                       .causal = true,
                       .q_offset = 30,
                       .softcap = GENERATE(0.0, 8.0),
                       .sinks = true,
                       .backward = true,
                       .d_lse = true,
                       .d_sinks = true,
                       .float_gradients = type != TW_FLOAT64});
  run(attention);
  Array border = support::integers({131});
  const tilewise::Tensor on_device = border.upload(target().device);
  attention.options().kv_starts = on_device;
  attention.enqueue_backward();
  attention.download();
  const Attention second = attention;

  attention.options().kv_starts = attention.options().sinks = attention.gradients().d_sinks = {};
  attention.options().kv_lengths = on_device;
  attention.enqueue_backward();
  attention.download();
  for (const auto which : {&Attention::d_q, &Attention::d_k, &Attention::d_v}) {
    Array& sum = attention.*which;
    sum.generate([&](const Index& i) { return sum.get(i) + (second.*which).get(i); });
  }
  CHECK(check_gradients(attention).violation == "");  // NOLINT(readability-container-size-empty)
}

TEST_CASE("The backward pass reports bad lengths, or clamps them", "[backward][sample]") {
  const auto [name, field] =
      GENERATE(std::pair{"q_lengths", &Case::q_lengths}, std::pair{"kv_starts", &Case::kv_starts},
               std::pair{"kv_lengths", &Case::kv_lengths});
  for (const int bad : {-1, 71, INT32_MAX, INT32_MIN}) {
    Case spec{
        .batch = 2, .queries = 70, .causal = true, .backward = true, .deterministic = bad < 0};
    spec.*field = {50, bad};
    Attention attention(spec);
    const Attention untouched = attention;
    attention.upload(context(), target().device, target().backend);
    attention.options().check_lengths = target().on_gpu();
    CHECK_THROWS_WITH(attention.enqueue_backward(),
                      std::string(name) + "[1] is " + std::to_string(bad) + "; expected 0 to 70");
    attention.download();
    CHECK(same_gradients(attention, untouched));
    if (target().on_gpu()) verify(attention);
  }
}

}  // namespace conformance
