// Small inputs that have broken the backward pass of attention libraries.

#include <cmath>

#include "catch.hpp"
#include "conformance/target.hpp"

namespace conformance {
namespace {

using support::Array;
using support::Attention;
using support::Case;
using support::Index;

// How many elements of a row, or of every row, are not `wanted`.
int count_other_than(double wanted, const Array& array, int row = -1) {
  int count = 0;
  array.for_each(
      [&](const Index& i) { count += (row < 0 || i[1] == row) && array.get(i) != wanted; });
  return count;
}

}  // namespace

TEST_CASE("A fully masked row has d_q 0, and adds nothing to other gradients", "[backward]") {
  const tw_dtype type = each_type();
  Attention masked({.type = type, .queries = 2, .mask = {2, 2}, .backward = true, .d_lse = true});
  masked.mask.generate([](const Index& i) { return i[2]; });
  masked.d_out.fill(1);
  verify(masked);
  CHECK(count_other_than(0, masked.d_q, 0) == 0);

  for (const bool float_bias : {false, true}) {
    for (const double hidden : {-HUGE_VAL, support::lowest_of(float_bias ? TW_FLOAT32 : type)}) {
      Attention biased({.type = type,
                        .queries = 2,
                        .keys = 4,
                        .bias = {2, 4},
                        .float_bias = float_bias,
                        .backward = true,
                        .d_bias = true});
      biased.bias.generate([&](const Index& i) { return i[2] == 0 || i[3] % 2 == 0 ? hidden : 0; });
      verify(biased);
      CHECK(count_other_than(0, biased.d_q, 0) == 0);
      CHECK(count_other_than(0, biased.d_v, 2) == 0);
    }
  }
}

TEST_CASE("Gradients stay finite under a very negative bias", "[backward]") {
  const double bias = GENERATE(-65504.0, -1e9, -3e38);
  Attention attention({.type = each_type(),
                       .queries = 2,
                       .keys = 4,
                       .bias = {2, 4},
                       .float_bias = true,
                       .backward = true,
                       .d_bias = true});
  attention.bias.generate([&](const Index& i) { return i[2] == 0 || i[3] % 2 == 0 ? bias : 0; });
  verify(attention);
}

TEST_CASE("Gradients of empty tensors are zeros", "[backward]") {
  for (const auto& [batch, queries, keys] :
       {std::tuple{2, 150, 0}, {2, 0, 150}, {0, 5, 5}, {1, 0, 0}}) {
    Case spec{.batch = batch,
              .queries = queries,
              .keys = keys,
              .heads = 2,
              .kv_heads = 1,
              .backward = true};
    conform_in_each_type(spec);
    spec.causal = spec.sinks = spec.d_sinks = spec.d_lse = spec.d_bias = spec.deterministic = true;
    for (const support::Shape& shape : {support::Shape{queries, keys}, support::Shape{2, 1, 1}}) {
      spec.bias = shape;
      conform(spec);
    }
  }
}

TEST_CASE("A row that sees nothing gives its d_lse to the sink", "[backward]") {
  // Rows 0 to 2 lie before the first key, and rows 3 and 4 past q_length.
  Attention attention({.type = each_type(),
                       .queries = 5,
                       .causal = true,
                       .q_offset = -3,
                       .q_lengths = {3},
                       .sinks = true,
                       .backward = true,
                       .d_lse = true,
                       .d_sinks = true});
  attention.d_lse.generate([](const Index& i) { return 1 << i[3]; });
  verify(attention);
  CHECK(std::abs(attention.d_sinks.get({}) - 31) < 1e-4);
}

TEST_CASE("The padding of a key tile stays out of the gradients", "[backward]") {
  const tw_dtype type = each_type();
  for (const int length : {1, 64, 65}) {
    for (const support::Shape& mask : {support::Shape{}, support::Shape{length, length}}) {
      Attention attention({.type = type, .queries = length, .mask = mask, .backward = true});
      attention.q.fill(4);
      attention.k.fill(-4);  // Every logit is -128, so exp(0 - lse) overflows.
      if (attention.mask) attention.mask.fill(1);
      verify(attention);
    }
  }
}

TEST_CASE("d_lse reaches d_q and d_k when d_out is 0", "[backward]") {
  // With q = 0 each key weighs 1/4, so d_q is the scale times the mean of k.
  Attention attention({.type = each_type(), .queries = 4, .backward = true, .d_lse = true});
  attention.d_out.fill(0);
  attention.d_lse.fill(1);
  verify(attention);
  attention.q.fill(0);
  attention.k.generate([](const Index& i) { return 1 + 2 * i[1]; });
  verify(attention);
  CHECK(std::abs(attention.d_q.get({0, 2, 0, 9}) - 0.5) < 1e-5);
  CHECK(count_other_than(0, attention.d_v) == 0);
}

TEST_CASE("d_out may be broadcast from one row or one element", "[backward]") {
  const bool one_element = GENERATE(false, true);
  Attention attention(
      {.type = each_type(), .batch = 2, .queries = 5, .heads = 4, .kv_heads = 1, .backward = true});
  Array row(attention.spec.type, {1, 1, 1, one_element ? 1 : 64});
  row.randomise(5);
  attention.d_out.generate([&](const Index& i) { return row.get(i); });
  attention.upload(context(), target().device, target().backend);
  tilewise::Tensor& d_out = attention.gradients().d_out;
  d_out = d_out.strided({0, 0, 0, one_element ? 0 : 1});
  d_out.data = row.upload(target().device).data;
  attention.enqueue();
  if (one_element && target().tuned) {
    CHECK_THROWS_AS(attention.enqueue_backward(), tilewise::Error);
    return;
  }
  attention.enqueue_backward();
  attention.download();
  CHECK(check_gradients(attention).violation == "");  // NOLINT(readability-container-size-empty)
}

TEST_CASE("A NaN in d_out propagates, and to no other row of d_q", "[backward]") {
  Attention attention({.type = each_type(),
                       .queries = 2,
                       .keys = 4,
                       .softcap = GENERATE(0.0, 9.0),
                       .backward = true});
  attention.d_out.set({0, 0, 0, 5}, std::nan(""));
  run(attention);
  CHECK(std::isnan(attention.d_q.get({0, 0, 0, 0})));
  CHECK(std::isfinite(attention.d_q.get({0, 1, 0, 0})));
  CHECK(std::isnan(attention.d_k.get({0, 3, 0, 0})));
  CHECK(std::isnan(attention.d_v.get({0, 3, 0, 5})));
}

TEST_CASE("The backward pass addresses tensors of more than 2^32 elements", "[backward]") {
  // Five rows 2^30 elements apart, along the batch, row and head axes in turn. Each sees only
  // itself, with q.k = 0, a scale of 1 and a d_lse of 1. So d_q = k, d_k = q and d_v = d_out.
  constexpr std::int64_t kCount = 5;
  constexpr std::int64_t kFarStride = std::int64_t{1} << 30;
  constexpr std::int64_t kSize = 64;
  constexpr std::array<std::uint16_t, kCount> kOneToFive{0x3C00, 0x4000, 0x4200, 0x4400, 0x4500};
  // The one column that is not 0 in q, k, v, out, d_out, d_q, d_k and d_v, which lie side by side.
  constexpr std::array kColumns{0, 1, 2, 2, 2, 1, 0, 2};
  constexpr std::int64_t kLine = kColumns.size() * kSize;
  const int axis = GENERATE(0, 1, 2);
  const tilewise::Device device = target().device;
  const support::Buffer memory(device, 2 * ((kCount - 1) * kFarStride + kLine));

  std::array<tilewise::Tensor, kColumns.size()> t;
  for (std::size_t i = 0; i < t.size(); ++i) {
    auto* first = reinterpret_cast<tilewise::Float16*>(memory.data()) + i * kSize;
    t.at(i) = tilewise::Tensor(first, {1, 1, 1, kSize}, device);
    t.at(i).shape[axis] = kCount;
    t.at(i).strides[axis] = kFarStride;
  }
  const auto contents = [&](std::int64_t row, std::size_t tensors) {
    std::vector<std::uint16_t> bits(kLine, 0x7FFF);
    std::fill_n(bits.begin(), tensors * kSize, 0);
    for (std::size_t i = 0; i < tensors; ++i) bits[i * kSize + kColumns.at(i)] = kOneToFive.at(row);
    return bits;
  };
  for (std::int64_t row = 0; row < kCount; ++row)
    memory.write(2 * row * kFarStride, contents(row, 5).data(), 2 * kLine);

  Array lse(TW_FLOAT32, {t[0].shape[0], t[0].shape[2], t[0].shape[1]});
  Array d_lse = lse;
  lse.fill(0);
  d_lse.fill(1);
  const tilewise::Options options{.window_left = 0,
                                  .window_right = 0,
                                  .scale = 1,
                                  .lse = lse.upload(device),
                                  .backend = target().backend};
  const tilewise::Gradients gradients{t[4], t[5], t[6], t[7], d_lse.upload(device)};
  const std::size_t bytes =
      context().plan_backward(t[0], t[1], t[2], t[3], gradients, options).workspace_bytes;
  Array workspace(TW_BOOL, {static_cast<std::int64_t>(bytes)});
  context().attention_backward(t[0], t[1], t[2], t[3], gradients, options,
                               {nullptr, workspace.upload(device).data, bytes});
  for (std::int64_t row = 0; row < kCount; ++row) {
    std::vector<std::uint16_t> found(kLine);
    memory.read(2 * row * kFarStride, found.data(), 2 * kLine);
    std::ranges::replace(found, 0x8000, 0);
    CHECK(found == contents(row, t.size()));
  }
}

TEST_CASE("The backward pass takes more than 65,535 sequences or heads", "[backward]") {
  const int count = target().size(65536, 65536, 256);  // A simulator has a lower grid limit.
  const auto [batch, heads] = GENERATE_COPY(std::pair{count, 1}, std::pair{1, count});
  Attention attention({.batch = batch,
                       .heads = heads,
                       .head_size = 8,
                       .backward = true,
                       .deterministic = heads == 1});
  attention.d_out.generate([](const Index& i) { return 1 + (i[0] + i[2] + i[3]) % 1021; });
  verify(attention);
  CHECK(attention.d_v.same_bytes(attention.d_out));
}

}  // namespace conformance
