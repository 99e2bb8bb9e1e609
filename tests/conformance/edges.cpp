// Small inputs that have broken attention libraries, with results worked out by hand.

#include <cmath>
#include <numbers>

#include "catch.hpp"
#include "conformance/target.hpp"

namespace conformance {
namespace {

using support::Attention;
using support::Case;
using support::Index;
using support::Layout;

constexpr double kInfinity = HUGE_VAL;

// With q = 0 every visible key weighs the same, so a row's output is the mean of their values.
Attention averaging(const Case& spec, const std::vector<double>& values) {
  Attention attention(spec);
  attention.q.fill(0);
  attention.k.fill(1);
  attention.v.generate([&](const Index& i) { return values[i[1]]; });
  return attention;
}

void expect_rows(Attention& attention, const std::vector<double>& rows) {
  verify(attention);
  const double epsilon = support::epsilon_of(attention.out.type());
  int wrong = 0;
  attention.out.for_each([&](const Index& i) {
    wrong +=
        std::abs(attention.out.get(i) - rows[i[1]]) <= 2 * epsilon * std::abs(rows[i[1]]) ? 0 : 1;
  });
  INFO(attention.spec.describe() << ": the last row is "
                                 << attention.out.get({0, attention.spec.queries - 1, 0, 0}));
  CHECK(wrong == 0);
}

double lse_of(const Attention& attention, int row) { return attention.lse.get({0, 0, 0, row}); }

}  // namespace

TEST_CASE("A fully masked row has out 0 and lse -inf") {
  const tw_dtype type = each_type();
  Attention masked = averaging({.type = type, .queries = 2, .mask = {2, 2}}, {1, 3});
  masked.mask.generate([](const Index& i) { return i[2]; });
  expect_rows(masked, {0, 2});
  CHECK(lse_of(masked, 0) == -kInfinity);

  for (const bool float_bias : {false, true}) {
    for (const double hidden : {-kInfinity, support::lowest_of(float_bias ? TW_FLOAT32 : type)}) {
      Attention biased = averaging(
          {.type = type, .queries = 2, .keys = 4, .bias = {2, 4}, .float_bias = float_bias},
          {100, 1, 100, 3});
      biased.bias.generate([&](const Index& i) { return i[2] == 0 || i[3] % 2 == 0 ? hidden : 0; });
      expect_rows(biased, {0, 2});
      CHECK(lse_of(biased, 0) == -kInfinity);
    }
  }
}

TEST_CASE("A very negative bias that is not the lowest value hides nothing") {
  const double bias = GENERATE(-1e9, -3e38);
  Attention attention =
      averaging({.type = each_type(), .queries = 2, .keys = 4, .bias = {2, 4}, .float_bias = true},
                {7, 1, 5, 3});
  attention.bias.generate([&](const Index& i) { return i[2] == 0 || i[3] % 2 == 0 ? bias : 0; });
  expect_rows(attention, {4, 2});
}

TEST_CASE("Causal masks align at the bottom right") {
  const tw_dtype type = each_type();
  Attention tall = averaging({.type = type, .queries = 4, .keys = 2, .causal = true}, {1, 2});
  expect_rows(tall, {0, 0, 1, 1.5});
  CHECK(lse_of(tall, 1) == -kInfinity);
  CHECK(lse_of(tall, 2) == 0);
  CHECK(std::abs(lse_of(tall, 3) - std::numbers::ln2) < 1e-6);

  Attention wide = averaging({.type = type, .keys = 3, .causal = true}, {1, 2, 3});
  expect_rows(wide, {2});

  Attention mostly_empty =
      averaging({.type = type, .queries = 300, .keys = 1, .causal = true}, {1});
  std::vector<double> rows(300);
  rows.back() = 1;
  expect_rows(mostly_empty, rows);
}

TEST_CASE("Calls with no sequences, no queries or no keys succeed") {
  conform_in_each_type({.batch = 2, .queries = 150, .keys = 0, .heads = 2});
  conform_in_each_type(
      {.queries = 3, .keys = 0, .causal = true, .sinks = true, .bias = {3, 0}, .mask = {1, 0}});
  conform_in_each_type({.queries = 0, .keys = 5});
  conform_in_each_type({.batch = 0, .queries = 5});
}

TEST_CASE("A window includes both its ends") {
  const tw_dtype type = each_type();
  Attention pair = averaging({.type = type, .queries = 4, .left = 1, .right = 0}, {0, 1, 2, 3});
  expect_rows(pair, {0, 0.5, 1.5, 2.5});
  Attention single = averaging({.type = type, .queries = 4, .left = 0, .right = 0}, {0, 1, 2, 3});
  expect_rows(single, {0, 1, 2, 3});
}

TEST_CASE("Logits of 1e10 do not overflow the softmax's fused multiply-add") {
  const tw_dtype type = each_type();
  const int keys = GENERATE(1, 300);
  for (const int head_size : {64, 128}) {
    for (const double sign : {1, -1}) {
      Attention attention({.type = type, .keys = keys, .head_size = head_size});
      attention.q.fill(49152);
      attention.k.fill(sign * 49152);
      attention.v.fill(1);
      expect_rows(attention, {1});
    }
  }
}

TEST_CASE("A masked key weighs nothing even beside logits of -500,000") {
  for (const bool masked : {false, true}) {
    Attention attention = averaging({.type = each_type(),
                                     .keys = masked ? 3 : 2,
                                     .mask = masked ? support::Shape{3} : support::Shape{}},
                                    {1, 3, 100});
    attention.q.fill(256);
    attention.k.fill(-256);
    if (masked) attention.mask.generate([](const Index& i) { return i[3] < 2; });
    expect_rows(attention, {2});
    CHECK(std::abs(lse_of(attention, 0) - (-524288 + std::numbers::ln2)) <= 0.0625);
  }
}

TEST_CASE("Online softmax is right when scores climb or fall steeply from tile to tile") {
  const tw_dtype type = each_type();
  for (const double slope : {0.01, 0.04, 0.5, 30.0, -0.01, -0.04, -0.5, -30.0}) {
    Attention attention({.type = type, .queries = 20, .keys = 700, .scale = 1});
    attention.q.generate(
        [](const Index& i) { return i[3] == 0 ? 1 - static_cast<double>(i[1] % 5) / 2 : 0; });
    attention.k.generate(
        [&](const Index& i) { return i[3] == 0 ? slope * static_cast<double>(i[1] - 300) : 0; });
    verify(attention);
  }
}

TEST_CASE("Intermediate sums may exceed fp16's range") {
  Attention long_sum = averaging({.keys = 1024}, std::vector<double>(1024, 128));
  expect_rows(long_sum, {128});
  Attention large_dot = averaging({.keys = 2}, {1, 3});
  large_dot.q.fill(40);
  large_dot.k.fill(40);
  expect_rows(large_dot, {2});
}

TEST_CASE("A scale of zero or below is an ordinary value") {
  const tw_dtype type = each_type();
  Attention zero({.type = type, .queries = 2, .causal = true, .scale = 0});
  zero.v.generate([](const Index& i) { return 1 + 2 * i[1]; });
  expect_rows(zero, {1, 2});
  conform({.type = type, .queries = 2, .causal = true, .scale = -1});
}

TEST_CASE("A NaN in a visible input propagates, and only to its own rows") {
  const Case spec{
      .type = each_type(), .queries = 2, .keys = GENERATE(4, 300), .softcap = GENERATE(0.0, 9.0)};
  Attention query(spec);
  query.q.set({0, 0, 0, 5}, std::nan(""));
  verify(query);
  CHECK(std::isnan(query.out.get({0, 0, 0, 0})));
  CHECK(std::isfinite(query.out.get({0, 1, 0, 0})));

  Attention key(spec);
  key.k.set({0, 1, 0, 5}, std::nan(""));
  verify(key);
  CHECK(std::isnan(lse_of(key, 1)));
}

TEST_CASE("A NaN in v propagates even when a sink makes every weight underflow") {
  const tw_dtype type = each_type();
  for (const auto& [queries, keys] : {std::pair{1, 5}, {1, 700}, {70, 200}}) {
    for (const double sink : {90.0, 200.0, 1000.0}) {
      Attention attention({.type = type, .queries = queries, .keys = keys, .sinks = true});
      attention.q.fill(0);
      attention.v.fill(std::nan(""));
      attention.sinks.fill(sink);
      run(attention);
      int numbers = 0;
      attention.out.for_each([&](const Index& i) { numbers += !std::isnan(attention.out.get(i)); });
      INFO(attention.spec.describe() << " with a sink of " << sink);
      CHECK(numbers == 0);
    }
  }
}

TEST_CASE("The forward pass addresses tensors of more than 2^32 elements") {
  // Five rows 2^30 elements apart, along the batch, row and head axes in turn. Each sees only
  // itself.
  constexpr std::int64_t kCount = 5;
  constexpr std::int64_t kFarStride = std::int64_t{1} << 30;
  constexpr std::int64_t kSize = 64;
  const int axis = GENERATE(0, 1, 2);
  const tilewise::Device device = target().device;
  const support::Buffer memory(device, 2 * ((kCount - 1) * kFarStride + 4 * kSize));

  std::array<tilewise::Tensor, 4> tensors;  // q, k, v and out lie side by side.
  for (std::size_t t = 0; t < tensors.size(); ++t) {
    auto* first = reinterpret_cast<tilewise::Float16*>(memory.data()) + t * kSize;
    tensors.at(t) = tilewise::Tensor(first, {1, 1, 1, kSize}, device);
    tensors.at(t).shape[axis] = kCount;
    tensors.at(t).strides[axis] = kFarStride;
  }
  const auto contents = [](std::int64_t i, bool after) {
    std::vector<std::uint16_t> bits(4 * kSize);
    std::fill_n(bits.begin() + 2 * kSize, (after ? 2 : 1) * kSize, 0x3C00 + i);  // 1 + i ulps
    return bits;
  };
  for (std::int64_t i = 0; i < kCount; ++i)
    memory.write(2 * i * kFarStride, contents(i, false).data(), 8 * kSize);
  const auto& [q, k, v, out] = tensors;
  const tilewise::Options options{.window_left = 0, .window_right = 0, .backend = target().backend};
  const std::size_t bytes = context().plan(q, k, v, out, options).workspace_bytes;
  const support::Buffer workspace(device, bytes);
  context().attention(q, k, v, out, options, {nullptr, workspace.data(), bytes});
  for (std::int64_t i = 0; i < kCount; ++i) {
    std::vector<std::uint16_t> found(4 * kSize);
    memory.read(2 * i * kFarStride, found.data(), 8 * kSize);
    CHECK(found == contents(i, true));
  }
}

TEST_CASE("The forward pass takes more than 65,535 sequences or heads") {
  const int side = target().size(256, 256, 16);  // A simulator has a lower grid limit.
  const auto [batch, heads] = GENERATE_COPY(std::pair{side * side, 1}, std::pair{1, side * side},
                                            std::pair{side + 1, side});
  Attention attention({.batch = batch, .heads = heads, .head_size = 8, .causal = heads == 1});
  run(attention);
  CHECK(attention.out.same_bytes(attention.v));
}

TEST_CASE("Odd head sizes, as slices of wider buffers, are right or refused") {
  const int head_size = GENERATE(1, 7, 40, 72, 100, 129);
  conform_in_each_type(
      {.queries = 3,
       .head_size = head_size,
       .layouts = {Layout::kSlice, Layout::kSlice, Layout::kSlice, Layout::kSlice}});
}

TEST_CASE("The head size of v may differ from that of q and k") {
  const auto [head_size, value_size] =
      GENERATE(std::pair{192, 128}, std::pair{32, 64}, std::pair{8, 256});
  conform_in_each_type({.queries = 4, .head_size = head_size, .value_size = value_size});
}

TEST_CASE("Each tensor may have strides of its own") {
  for (int layout = 1; layout <= static_cast<int>(Layout::kReversed); ++layout) {
    Case spec{.batch = 2, .queries = 5, .keys = 17, .heads = 3};
    for (std::size_t tensor = 0; tensor < spec.layouts.size(); ++tensor) {
      spec.layouts = {};
      spec.layouts.at(tensor) = static_cast<Layout>(layout);
      if (spec.layouts[3] != Layout::kShared) conform_in_each_type(spec);
    }
    spec.layouts = {};
    spec.keys = 273;
    spec.bias = spec.mask = {2, 3, 5, 273};
    spec.score_layout = static_cast<Layout>(layout);
    conform_in_each_type(spec);
  }
  conform_in_each_type({.queries = 5, .head_size = 1, .layouts = {Layout::kEverySecond}});
}

}  // namespace conformance
