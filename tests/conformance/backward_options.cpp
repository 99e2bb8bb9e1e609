// The gradients under each part of the contract, at sizes that cross tile boundaries.

#include "catch.hpp"
#include "conformance/target.hpp"

namespace conformance {
namespace {

using support::Case;
using support::Layout;
using support::Shape;

void differentiate(Case spec) {
  spec.backward = true;
  conform(spec);
}

void differentiate_in_each_type(Case spec) {
  spec.backward = true;
  conform_in_each_type(spec);
}

tw_dtype type_in_turn(int turn) { return target().types[turn % target().types.size()]; }

}  // namespace

TEST_CASE("Every backward kernel is right on partial tiles", "[backward][sample]") {
  const int head_size = GENERATE(64, 128, 256);
  Case spec{.batch = 2,
            .queries = target().size(203, 139, 139),
            .keys = target().size(333, 205, 205),
            .heads = 2,
            .kv_heads = 1,
            .head_size = head_size};
  differentiate_in_each_type(spec);
  spec.causal = spec.deterministic = spec.d_lse = true;
  spec.q_lengths = {spec.queries, 70};
  spec.kv_starts = {5, 0};
  spec.kv_lengths = {spec.keys, 141};
  differentiate_in_each_type(spec);
  spec.deterministic = false;
  spec.bias = {2, spec.queries, spec.keys};
  spec.mask = {2, 1, 1, spec.keys};
  spec.dropout = 0.25;
  differentiate_in_each_type(spec);
}

TEST_CASE("Every backward kernel gives d_bias and d_sinks", "[backward][sample]") {
  const int head_size = GENERATE(64, 128, 256);
  differentiate_in_each_type({.queries = 70,
                              .keys = 141,
                              .heads = 2,
                              .kv_heads = 1,
                              .head_size = head_size,
                              .softcap = 4,
                              .sinks = true,
                              .bias = {70, 141},
                              .dropout = 0.25,
                              .d_lse = true,
                              .d_bias = true,
                              .d_sinks = true,
                              .deterministic = head_size == 128});
}

TEST_CASE("The backward pass takes exactly the types and head sizes of the support table",
          "[backward]") {
  for (const tw_dtype type : {TW_FLOAT16, TW_BFLOAT16, TW_FLOAT32, TW_FLOAT64})
    differentiate({.type = type, .queries = 70});
  for (int size = 8; size <= 264; size += 8) {
    differentiate({.type = type_in_turn(size / 8),
                   .queries = 37,
                   .keys = 70,
                   .head_size = size,
                   .softcap = size % 24 == 0 ? 5.0 : 0.0});
  }
  for (const int size : {1, 7, 100, 512, 520, 576, 577})
    differentiate_in_each_type({.queries = 9, .keys = 40, .head_size = size});
}

TEST_CASE("Gradients are right when v has a head size of its own", "[backward]") {
  const auto [head_size, value_size] =
      GENERATE(std::pair{192, 128}, std::pair{32, 64}, std::pair{8, 256}, std::pair{136, 24});
  differentiate_in_each_type({.queries = 4, .head_size = head_size, .value_size = value_size});
  differentiate({.queries = 140, .head_size = head_size, .value_size = value_size, .causal = true});
}

TEST_CASE("Gradients are right at lengths on and beside tile boundaries", "[backward]") {
  const int head_size = GENERATE(64, 128, 256);
  for (const int length : {1, 16, 17, 63, 64, 65, 80, 127, 128, 129, 193, 256}) {
    for (const bool causal : {false, true}) {
      differentiate({.queries = length,
                     .head_size = head_size,
                     .causal = causal,
                     .deterministic = (length % 2 == 0) == causal});
    }
  }
}

TEST_CASE("With GQA and MQA, d_k and d_v sum over a group's query heads", "[backward]") {
  const int kv_heads = GENERATE(1, 2, 3, 6);
  for (const bool deterministic : {false, true}) {
    differentiate({.type = type_in_turn(kv_heads),
                   .batch = 2,
                   .queries = 40,
                   .keys = 150,
                   .heads = 6,
                   .kv_heads = kv_heads,
                   .causal = true,
                   .deterministic = deterministic});
  }
}

TEST_CASE("Gradients are right under sliding windows", "[backward]") {
  using Side = std::optional<std::int64_t>;
  const bool deterministic = GENERATE(false, true);
  for (const Side left : {Side{}, Side{0}, Side{37}, Side{200}}) {
    for (const Side right : {Side{0}, Side{150}, Side{INT64_MAX}}) {
      differentiate({.queries = 300,
                     .keys = 450,
                     .head_size = 16,
                     .left = left,
                     .right = right,
                     .deterministic = deterministic});
    }
  }
  differentiate(
      {.queries = 450, .keys = 300, .causal = true, .left = 100, .deterministic = deterministic});
}

TEST_CASE("Gradients are right under any q_offset", "[backward]") {
  for (const std::int64_t offset : {0, 77, -150, 1000, -1000, INT32_MAX, INT32_MIN}) {
    Case spec{.queries = 200, .keys = 260, .head_size = 16, .causal = true, .q_offset = offset};
    differentiate(spec);
    spec.causal = false;
    spec.left = 90;
    spec.deterministic = true;
    differentiate(spec);
  }
  differentiate_in_each_type(
      {.batch = 3, .queries = 140, .causal = true, .q_offsets = {0, -70, 31}, .alibi = {1}});
}

TEST_CASE("Gradients are right under q_lengths, kv_starts and kv_lengths", "[backward]") {
  const bool causal = GENERATE(false, true);
  for (const bool deterministic : {false, true}) {
    differentiate({.batch = 5,
                   .queries = 150,
                   .keys = 300,
                   .causal = causal,
                   .q_lengths = {150, 0, 1, 129, 64},
                   .kv_starts = {0, 0, 299, 131, 40},
                   .kv_lengths = {300, 17, 300, 260, 40},
                   .sinks = causal,
                   .d_lse = true,
                   .d_sinks = causal,
                   .deterministic = deterministic});
  }
}

TEST_CASE("Gradients are right at extreme scales and softcaps", "[backward]") {
  for (const double scale : {1.0, 0.01, -0.3, 0.0, 1e-12})
    differentiate_in_each_type({.queries = 70, .scale = scale});
  for (const double softcap : {0.5, 50.0})
    differentiate_in_each_type({.queries = 140, .scale = 0.5, .softcap = softcap});
}

TEST_CASE("Gradients are right with ALiBi, and with sinks", "[backward]") {
  const bool causal = GENERATE(false, true);
  for (const Shape& slopes : {Shape{3}, Shape{2, 3}}) {
    differentiate(
        {.batch = 2, .queries = 70, .keys = 150, .heads = 3, .causal = causal, .alibi = slopes});
  }
  differentiate_in_each_type({.batch = 2,
                              .queries = 140,
                              .keys = 30,
                              .heads = 4,
                              .kv_heads = 2,
                              .causal = causal,
                              .sinks = true,
                              .d_lse = causal,
                              .d_sinks = true});
  differentiate({.queries = 70, .causal = causal, .sinks = true});
}

TEST_CASE("Gradients are right when a bias or a mask broadcasts along any axes", "[backward]") {
  const Case base{.batch = 2, .queries = 70, .keys = 141, .heads = 2, .head_size = 16};
  for (int axes = 0; axes < 16; ++axes) {
    Shape shape{base.batch, base.heads, base.queries, base.keys};
    for (int axis = 0; axis < 4; ++axis) shape[axis] = (axes >> axis & 1) != 0 ? shape[axis] : 1;
    while (shape.size() > 1 && shape.front() == 1) shape.erase(shape.begin());
    Case spec = base;
    spec.type = type_in_turn(axes / 3);
    spec.mask = shape;
    differentiate(spec);
    std::swap(spec.mask, spec.bias);
    spec.d_bias = spec.d_lse = true;  // Without d_lse, a sum along the keys is 0.
    for (const bool float_bias : {false, true}) {
      spec.float_bias = float_bias;
      spec.kv_heads = float_bias ? 1 : 2;
      spec.deterministic = float_bias == (axes % 3 == 0);
      differentiate(spec);
    }
  }
}

TEST_CASE("d_bias is 0 wherever a key is hidden", "[backward]") {
  for (const Shape& shape : {Shape{2, 1, 140, 270}, Shape{270}, Shape{140, 1}}) {
    differentiate({.batch = 2,
                   .queries = 140,
                   .keys = 270,
                   .head_size = 16,
                   .causal = true,
                   .left = 40,
                   .q_lengths = {131, 9},
                   .kv_lengths = {260, 100},
                   .bias = shape,
                   .mask = {140, 270},
                   .d_lse = true,
                   .d_bias = true});
  }
}

TEST_CASE("The backward pass drops the weights that the forward pass dropped", "[backward]") {
  const double rate = GENERATE(0.1, 0.9);
  differentiate_in_each_type({.batch = 2,
                              .queries = 70,
                              .keys = 200,
                              .heads = 2,
                              .kv_heads = 1,
                              .left = 99,
                              .dropout = rate,
                              .seed = 0xFEDCBA9876543210});
}

TEST_CASE("The backward pass takes a float32 out, and gives float32 gradients", "[backward]") {
  const int head_size = GENERATE(40, 128, 256);
  for (const bool float_out : {false, true}) {
    differentiate_in_each_type({.queries = 70,
                                .heads = 2,
                                .kv_heads = float_out ? 2 : 1,
                                .head_size = head_size,
                                .causal = true,
                                .float_out = float_out,
                                .float_gradients = !float_out || head_size == 128});
  }
}

TEST_CASE("In the backward pass, each tensor may have strides of its own", "[backward]") {
  for (int number = 1; number <= static_cast<int>(Layout::kReversed); ++number) {
    const auto layout = static_cast<Layout>(number);
    const Case base{.type = type_in_turn(number), .batch = 2, .queries = 5, .keys = 17, .heads = 3};
    for (std::size_t tensor = 0; tensor < 4; ++tensor) {
      Case spec = base;
      spec.layouts.at(tensor) = layout;
      if (layout != Layout::kShared || tensor != 3) differentiate(spec);
      std::swap(spec.layouts, spec.gradient_layouts);
      if (layout != Layout::kShared || tensor == 3) differentiate(spec);
    }
    Case spec = base;
    spec.bias = spec.mask = {2, 3, 5, 17};
    spec.score_layout = layout;
    spec.sinks = spec.d_sinks = spec.d_bias = spec.d_lse = true;
    differentiate(spec);
  }
}

TEST_CASE("The backward tile scheduler covers many tiles for each SM", "[backward]") {
  const int head_size = GENERATE(64, 128, 256);
  Case spec{.batch = 3,
            .queries = target().size(520, 140, 140) * (head_size == 256 ? 3 : 4) / 4,
            .heads = target().size(24, 4, 2),
            .head_size = head_size};
  differentiate(spec);
  spec.causal = spec.deterministic = true;
  spec.kv_heads = spec.heads / 2;
  spec.kv_lengths = {spec.keys - 3, 0, spec.keys / 2};
  spec.softcap = head_size == 128 ? 20 : 0;
  differentiate(spec);
}

// In fp16, whose floor is low enough to show one tile missing from a long sum.
TEST_CASE("Gradients are right on long sequences", "[backward]") {
  const bool causal = GENERATE(false, true);
  for (const int head_size : {64, 128, 256}) {
    differentiate({.queries = target().size(head_size == 64 ? 20000 : 4096, 900, 400),
                   .head_size = head_size,
                   .causal = causal,
                   .deterministic = causal == (head_size == 128)});
  }
}

}  // namespace conformance
