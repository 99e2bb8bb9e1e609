// Each part of the contract by itself, at sizes that cross tile boundaries.

#include <cmath>
#include <set>
#include <string>

#include "catch.hpp"
#include "conformance/target.hpp"

namespace conformance {

using support::Case;
using support::Shape;

namespace {

// sm90 has a kernel with tall tiles for a softcap alone. A small problem gets it only under
// batch_invariant, where the choice of kernel may not depend on the lengths.
Case capped_in_tall_tiles(Case spec) {
  spec.softcap = 3;
  spec.batch_invariant = true;
  return spec;
}

// Adds a ramp along the keys to random scores: up in some rows, down in others, and by up to 2^12
// in 64 keys. So the rows of one warp need rescaling at different tiles.
void verify_with_ramp(const Case& spec) {
  support::Attention attention(spec);
  const auto set_first_column = [](support::Array& array, auto value_of_row) {
    array.generate([&](const support::Index& i) {
      return i[3] == 0 ? value_of_row(static_cast<double>(i[1])) : array.get(i);
    });
  };
  set_first_column(attention.q,
                   [&](double row) { return (2 - std::fmod(row, 5)) / spec.score_scale() / 4; });
  set_first_column(attention.k, [](double key) { return key / 4; });
  verify(attention);
}

}  // namespace

// ALiBi takes the keys from a few to 200 below the sink, so the outputs pass through fp32's
// subnormals.
TEST_CASE("Keys far below a sink keep the output that its type can hold") {
  const tw_dtype type = each_type();
  if (type == TW_FLOAT64) return;  // Its subnormals are far lower.
  conform({.type = type,
           .batch = 3,
           .queries = 170,
           .keys = 40,
           .heads = 6,
           .head_size = 16,
           .q_offset = 186,
           .alibi = {3, 6},
           .sinks = true});
}

TEST_CASE("The backend takes exactly the types of the support table") {
  for (const tw_dtype type : {TW_FLOAT16, TW_BFLOAT16, TW_FLOAT32, TW_FLOAT64}) {
    conform({.type = type, .batch = 2, .queries = 70, .heads = 2});
  }
}

TEST_CASE("The backend takes exactly the head sizes of the support table") {
  for (int size = 8; size <= 264; size += 8) {
    const tw_dtype type = target().types[size / 8 % target().types.size()];
    conform({.type = type, .queries = 70, .keys = 200, .head_size = size});
    conform({.type = type, .queries = 70, .keys = 200, .head_size = size, .softcap = 5});
  }
  for (const int size : {576, 577})
    conform_in_each_type({.queries = 9, .keys = 100, .head_size = size});
}

TEST_CASE("Every forward kernel is right on partial tiles", "[sample]") {
  for (const auto& [head_size, value_size] :
       {std::pair{64, 64}, {96, 96}, {128, 128}, {192, 128}, {256, 256}}) {
    Case spec{.batch = 2,
              .queries = 203,
              .keys = 333,
              .heads = 2,
              .kv_heads = 1,
              .head_size = head_size,
              .value_size = value_size};
    conform_in_each_type(spec);
    spec.causal = true;
    spec.q_lengths = {203, 130};
    spec.kv_starts = {5, 0};
    spec.kv_lengths = {333, 141};
    conform_in_each_type(spec);
    if (head_size == 128) conform_in_each_type(capped_in_tall_tiles(spec));
    spec.bias = {2, 203, 333};
    spec.mask = {2, 1, 1, 333};
    spec.dropout = 0.25;
    conform_in_each_type(spec);
  }
}

TEST_CASE("Lazy rescaling is right when scores outgrow the row max, at every head size") {
  for (const tw_dtype type : target().types) {
    for (const int head_size : {96, 128, 256})
      verify_with_ramp({.type = type, .queries = 70, .keys = 450, .head_size = head_size});
    Case capped =
        capped_in_tall_tiles({.type = type, .queries = 70, .keys = 450, .head_size = 128});
    capped.softcap = 50;
    verify_with_ramp(capped);
  }
}

TEST_CASE("The tile shape for each range of lengths is right", "[sample]") {
  const int head_size = GENERATE(64, 128);
  std::set<std::string> kernels;
  for (const int length : {30, 120, 250, 380}) {
    // A simulator has these kernels only in fp16.
    const std::vector<tw_dtype>& types = target().types;
    Case spec{.type = target().modelled ? TW_FLOAT16 : types[length / 100 % types.size()],
              .batch = 2,
              .queries = length,
              .keys = head_size == 128 && length == 120 ? 190 : length,
              .heads = target().size(132, 1, 2),
              .head_size = head_size};
    if (target().on_gpu() && length <= 120) spec.heads *= length == 30 ? 2 : 4;
    support::Attention whole(spec);
    verify(whole);
    verify_with_ramp(spec);
    const std::string name(whole.plan().kernel);
    kernels.insert(name.substr(name.find("16_") + 1));

    Case paged = spec;
    paged.causal = true;
    paged.page_size = 16;
    conform(paged);

    spec.left = length;
    spec.q_lengths = {length, length / 2};
    spec.kv_starts = {5, 0};
    spec.sinks = true;
    conform(spec);
  }
  if (target().name.starts_with("sm90.persistent")) CHECK(kernels.size() == 4);
}

TEST_CASE("A softcap is right in short tiles", "[sample]") {
  Case spec{.type = target().modelled ? TW_FLOAT16 : target().types[0],
            .batch = 4,
            .queries = 120,
            .keys = 190,
            .heads = target().size(132, 1, 3),
            .head_size = GENERATE(64, 128),
            .softcap = 3};
  support::Attention whole(spec);
  verify(whole);
  const std::string kernel(whole.plan().kernel);
  CAPTURE(kernel);
  if (target().name.starts_with("sm90.persistent")) CHECK(kernel.ends_with("_short_softcap"));
  spec.softcap = 50;
  verify_with_ramp(spec);
  spec.causal = true;
  spec.kv_starts = {5, 0, 70, 0};
  conform_in_each_type(spec);
}

TEST_CASE("Both passes are right with every option at once", "[backward][sample]") {
  using support::Layout;
  const int queries = GENERATE(3, 70);  // For the decoding kernel, and for the forward kernel.
  conform_in_each_type(
      {.batch = 2,
       .queries = queries,
       .keys = 150,
       .heads = 2,
       .kv_heads = 1,
       .head_size = 128,
       .value_size = 72,
       .left = 90,
       .right = 9,
       .q_offsets = {-2, 77},
       .q_lengths = {queries, queries - 1},
       .kv_starts = {0, 5},
       .kv_lengths = {141, 150},
       .scale = -0.1,
       .softcap = 6,
       .alibi = {2, 2},
       .sinks = true,
       .bias = {2, 1, 150},
       .float_bias = true,
       .mask = {queries, 150},
       .dropout = 0.25,
       .batch_invariant = true,
       .float_out = true,
       .layouts = {Layout::kHeadMajor, Layout::kSlice, Layout::kHeadMajor, Layout::kSlice},
       .backward = true,
       .d_lse = true,
       .d_bias = true,
       .d_sinks = true,
       .float_gradients = true});
}

TEST_CASE("The forward pass is right at lengths on and beside tile boundaries") {
  const bool causal = GENERATE(false, true);
  const int head_size = GENERATE(64, 128, 256);
  for (const int length : {1, 15, 16, 17, 63, 64, 65, 80, 96, 127, 128, 129, 191, 192, 193, 257}) {
    conform({.queries = length, .head_size = head_size, .causal = causal});
  }
}

// A kernel may have a specialised loop for each of these, over the tiles that need no masking.
TEST_CASE("Softcap, ALiBi and a padding mask are each right alone, over many key tiles") {
  const int head_size = GENERATE(64, 128, 256);
  const Case plain{.batch = 2,
                   .queries = 70,
                   .keys = 900,
                   .head_size = head_size,
                   .left = 700,
                   .kv_lengths = {900, 555}};
  Case spec = plain;
  spec.softcap = 2;
  conform(spec);
  if (head_size == 128) conform(capped_in_tall_tiles(plain));
  spec = plain;
  spec.alibi = {2, 1};
  conform(spec);
  spec = plain;
  spec.mask = {2, 1, 1, 900};
  conform(spec);
  support::Attention padded(spec);
  padded.mask.generate([](const support::Index& i) { return i[3] > 333 + i[0]; });
  verify(padded);
}

TEST_CASE("With GQA and MQA, each query head reads its own KV head") {
  const int kv_heads = GENERATE(1, 2, 3, 6);
  conform_in_each_type(
      {.batch = 2, .queries = 40, .keys = 150, .heads = 6, .kv_heads = kv_heads, .causal = true});
}

TEST_CASE("A sliding window is right for each pair of left and right sizes") {
  using Side = std::optional<std::int64_t>;
  for (const Side left : {Side{}, Side{0}, Side{37}, Side{200}, Side{INT64_MAX}}) {
    for (const Side right : {Side{}, Side{0}, Side{150}, Side{INT64_MAX}}) {
      conform({.queries = 300, .keys = 450, .head_size = 32, .left = left, .right = right});
    }
  }
  conform_in_each_type({.queries = 450, .keys = 300, .causal = true, .left = 100, .right = 50});
}

TEST_CASE("q_offset moves the causal mask and the window, even out of range") {
  for (const std::int64_t offset : {0, 77, -150, 1000, -1000, INT32_MAX, INT32_MIN}) {
    conform({.queries = 200, .keys = 260, .causal = true, .q_offset = offset});
    conform({.queries = 200, .keys = 260, .left = 90, .q_offset = offset});
  }
  conform_in_each_type(
      {.batch = 3, .queries = 140, .causal = true, .q_offsets = {0, -70, 31}, .alibi = {1}});
}

TEST_CASE("q_lengths, kv_starts and kv_lengths limit each sequence") {
  const bool causal = GENERATE(false, true);
  conform_in_each_type({.batch = 5,
                        .queries = 150,
                        .keys = 300,
                        .causal = causal,
                        .q_lengths = {150, 0, 1, 129, 64},
                        .kv_starts = {0, 0, 299, 131, 40},
                        .kv_lengths = {300, 17, 300, 260, 40},
                        .sinks = causal});
}

TEST_CASE("The forward pass is right at extreme scales and softcaps") {
  for (const double scale : {1.0, 0.01, -0.3, 0.0, 1e-42})
    conform_in_each_type({.queries = 140, .scale = scale});
  for (const double softcap : {0.5, 50.0})
    conform_in_each_type({.queries = 140, .scale = 0.5, .softcap = softcap});
}

TEST_CASE("The forward pass is right with ALiBi, and with sinks") {
  const bool causal = GENERATE(false, true);
  for (const Shape& slopes : {Shape{3}, Shape{2, 3}}) {
    conform_in_each_type(
        {.batch = 2, .queries = 70, .keys = 270, .heads = 3, .causal = causal, .alibi = slopes});
  }
  conform_in_each_type(
      {.queries = 200, .keys = 140, .heads = 4, .kv_heads = 2, .causal = causal, .sinks = true});
}

TEST_CASE("A bias or a mask broadcasts along any axes") {
  const Case base{.batch = 2, .queries = 70, .keys = 270, .heads = 2, .head_size = 32};
  for (int axes = 0; axes < 16; ++axes) {
    Shape shape{base.batch, base.heads, base.queries, base.keys};
    for (int axis = 0; axis < 4; ++axis) shape[axis] = (axes >> axis & 1) != 0 ? shape[axis] : 1;
    while (shape.size() > 1 && shape.front() == 1) shape.erase(shape.begin());
    Case spec = base;
    spec.type = target().types[axes % target().types.size()];
    spec.mask = shape;
    conform(spec);
    std::swap(spec.mask, spec.bias);
    spec.float_bias = axes % 3 == 0;
    conform(spec);
  }
}

TEST_CASE("Dropout keeps the set of weights that the manual defines") {
  const double rate = GENERATE(0.1, 0.9);
  conform_in_each_type({.batch = 2,
                        .queries = 140,
                        .keys = 200,
                        .heads = 2,
                        .kv_heads = 1,
                        .left = 99,
                        .dropout = rate,
                        .seed = 0xFEDCBA9876543210});
}

TEST_CASE("The output may be float32 under any input type") {
  const int head_size = GENERATE(40, 128, 256);
  conform_in_each_type(
      {.queries = 150, .heads = 2, .head_size = head_size, .causal = true, .float_out = true});
}

TEST_CASE("The tile scheduler covers many tiles for each SM, of equal and of unequal length") {
  const int head_size = GENERATE(64, 96, 128, 192, 256);
  const int scale = target().size(6, 1, 1);
  Case spec{.type = target().types.back(),
            .batch = 3,
            .queries = 100 * scale + 1,
            .heads = 6 * scale,
            .kv_heads = 3,
            .head_size = head_size,
            .value_size = head_size == 192 ? 128 : head_size};
  conform(spec);
  spec.causal = true;
  conform(spec);
  spec.kv_lengths = {spec.keys - 3, 0, 70};
  spec.softcap = head_size % 64 == 0 ? 20 : 0;
  conform(spec);
}

TEST_CASE("The forward pass is right on long sequences") {
  const int length = target().size(16384, 1500, 700);
  const bool causal = GENERATE(false, true);
  for (const int head_size : {64, 128, 256}) {
    conform({.type = target().types.back(),
             .queries = length,
             .head_size = head_size,
             .causal = causal});
  }
}

}  // namespace conformance
