// The paths that training's shapes and options take: kernels for one modifier, key masks, split-Q,
// sequences of one key tile, and the gradient of a broadcast bias.

#include <cmath>

#include "catch.hpp"
#include "conformance/target.hpp"

namespace conformance {
namespace {

using support::Attention;
using support::Case;
using support::Index;
using support::Layout;
using support::Shape;

// The keys in each sequence's [begin, end) are kept, apart from those in its hole.
struct Kept {
  int begin, end;
  int hole_begin = 0, hole_end = 0;
};

void verify_with_key_mask(Case spec, const std::vector<Kept>& sequences) {
  spec.batch = static_cast<int>(sequences.size());
  spec.mask = {spec.batch, 1, 1, spec.keys};
  Attention attention(spec);
  attention.mask.generate([&](const Index& i) {
    const Kept kept = sequences[i[0]];
    return kept.begin <= i[3] && i[3] < kept.end &&
           (i[3] < kept.hole_begin || kept.hole_end <= i[3]);
  });
  verify(attention);
}

}  // namespace

TEST_CASE("Each kernel for one modifier is right in both passes", "[backward][sample]") {
  const auto [head_size, value_size] =
      GENERATE(std::pair{64, 64}, std::pair{88, 88}, std::pair{128, 128}, std::pair{192, 128},
               std::pair{256, 256});
  // Under batch_invariant the planner takes the kernel with the best rate, whatever the lengths.
  const Case plain{.queries = 133,
                   .keys = 203,
                   .heads = 2,
                   .kv_heads = 1,
                   .head_size = head_size,
                   .value_size = value_size,
                   .causal = true,
                   .batch_invariant = true,
                   .backward = true};
  const auto conform_with = [&](auto change) {
    Case spec = plain;
    change(spec);
    conform_in_each_type(spec);
  };
  conform_with([](Case& spec) { spec.softcap = 3; });
  if (head_size == 88 || head_size == 192) conform_in_each_type(plain);
  if (head_size != 64 && head_size != 128) return;
  conform_with([](Case& spec) { spec.alibi = {2}; });
  conform_with([](Case& spec) { spec.dropout = 0.3; });
  conform_with([](Case& spec) { spec.bias = {2, spec.queries, spec.keys}; });
}

TEST_CASE("Short sequences are right in both passes, whichever kernel suits them",
          "[backward][sample]") {
  const int head_size = GENERATE(64, 128, 256);
  Case spec{.batch = 3,
            .queries = 21,
            .heads = 2,
            .head_size = head_size,
            .causal = true,
            .backward = true};
  conform_in_each_type(spec);
  spec.bias = {21, 21};
  spec.softcap = 5;
  conform_in_each_type(spec);
  conform({.batch = 4,
           .queries = 40,
           .heads = target().size(64, 8, 8),
           .kv_heads = 1,
           .head_size = head_size,
           .causal = true});
}

TEST_CASE("A few dozen keys have the right gradients, with any rows and lengths",
          "[backward][sample]") {
  const int head_size = GENERATE(40, 128);
  const int keys = GENERATE(29, 64);
  Case spec{.batch = 3,
            .queries = keys == 29 ? 45 : 50,
            .keys = keys,
            .heads = 2,
            .kv_heads = keys == 29 && head_size == 40 ? 1 : 2,
            .head_size = head_size,
            .value_size = head_size - 8,
            .left = 20,
            .q_lengths = {45, 0, 33},
            .kv_starts = {0, 0, 7},
            .backward = true};
  conform(spec);
  verify_with_key_mask(spec, {{0, keys, 3, 9}, {0, keys}, {0, 0}});
  spec.dropout = 0.2;
  spec.alibi = {2};
  spec.deterministic = true;
  conform(spec);
}

TEST_CASE("A large group of heads is right under a window that many key tiles pass through",
          "[backward][sample]") {
  // Under batch_invariant the heads are not split, however few jobs there are.
  Case spec{.queries = 570,
            .heads = 4,
            .kv_heads = 1,
            .head_size = 128,
            .left = 100,
            .right = GENERATE(0, 70),
            .batch_invariant = true,
            .backward = true};
  conform(spec);
  if (spec.right == 0) {
    spec.bias = {4, 570, 570};
  } else {
    spec.keys = 640;
    spec.kv_starts = {150};
    spec.alibi = {4};
  }
  conform(spec);
}

TEST_CASE("Whole tiles of padding are written as empty rows", "[sample]") {
  const int head_size = GENERATE(64, 72, 256);
  const Case spec{.batch = 3,
                  .queries = 530,
                  .heads = target().size(12, 1, 1),
                  .head_size = head_size,
                  .causal = head_size != 72,
                  .q_lengths = {0, 130, 1},
                  .sinks = head_size == 72,
                  .float_out = head_size == 64};
  conform(spec);
  conform(spec.packed({400, 530, 290}, {400, 530, 290}));
}

TEST_CASE("Whole tiles of padding are written when there are more than the jobs have time for",
          "[sample]") {
  conform({.batch = 4,
           .queries = 1601,
           .keys = 70,
           .heads = target().size(40, 1, 1),
           .head_size = 128,
           .q_lengths = {3, 1300, 0, 385}});
}

TEST_CASE("A bias is right whatever the alignment of its rows", "[backward]") {
  const int keys = GENERATE(64, 65, 130, 132, 136, 199);
  for (const Layout layout : {Layout::kDense, Layout::kMisaligned, Layout::kSlice}) {
    conform({.batch = 2,
             .queries = 75,
             .keys = keys,
             .head_size = keys % 4 == 0 ? 128 : 32,
             .kv_starts = {0, 3},
             .bias = {2, 1, layout == Layout::kSlice ? 1 : 75, keys},
             .dropout = keys % 2 == 0 ? 0 : 0.2,
             .score_layout = layout,
             .backward = true});
  }
}

TEST_CASE("A key mask is right with padding at either end, holes, or no key",
          "[backward][sample]") {
  const int head_size = GENERATE(64, 128, 256);
  verify_with_key_mask({.queries = 70,
                        .keys = 420,
                        .head_size = head_size,
                        .causal = head_size == 128,
                        .backward = true,
                        .deterministic = head_size != 128},
                       {{0, 131}, {263, 420}, {5, 400, 140, 150}, {0, 0}});
}

TEST_CASE("A key mask is right beside each other option", "[backward]") {
  const std::vector<Kept> sequences{
      {0, 1}, {299, 300}, {130, 300, 131, 299}, {0, 300}, {0, 260, 250, 251}};
  const Case plain{.queries = 140, .keys = 300, .heads = 2, .kv_heads = 1, .backward = true};
  std::vector<Case> cases(7, plain);
  cases[0].left = 60;
  cases[1].softcap = 4;
  cases[2].dropout = 0.2;
  cases[3].bias = {2, 140, 300};
  cases[3].d_bias = true;
  cases[4].alibi = {2};
  cases[4].sinks = cases[4].d_sinks = true;
  cases[5].causal = true;
  cases[5].kv_lengths = {300, 300, 200, 129, 255};
  cases[6].keys = 100;  // Too few for the kept keys to be looked for.
  for (const Case& spec : cases) verify_with_key_mask(spec, sequences);
}

// With more key tiles than the card has blocks, sm90 leaves the padding's out of its jobs.
TEST_CASE("The gradients of whole tiles of padding are zeros", "[backward][sample]") {
  const auto [head_size, value_size] =
      GENERATE(std::pair{64, 64}, std::pair{72, 72}, std::pair{192, 128});
  conform({.batch = 4,
           .queries = 270,
           .heads = target().size(12, 2, 1),
           .head_size = head_size,
           .value_size = value_size,
           .causal = head_size != 64,
           .q_lengths = {5, 129, 0, 128},
           .kv_lengths = {5, 129, 0, 257},
           .backward = true});
}

TEST_CASE("Whole tiles of padding are right beside each other option", "[backward]") {
  const int head_size = GENERATE(64, 128, 256);
  const int kv_heads = target().size(12, 1, 1);
  const Case plain{.batch = 4,
                   .queries = 200,
                   .keys = 300,
                   .heads = kv_heads,
                   .head_size = head_size,
                   .q_lengths = {3, 200, 64, 0},
                   .kv_lengths = {130, 20, 0, 300},
                   .backward = true};
  std::vector<Case> cases(6, plain);
  cases[0].q_lengths = {};
  cases[0].deterministic = true;
  cases[1].kv_lengths = {};
  cases[1].dropout = 0.2;
  cases[2].sinks = cases[2].d_sinks = cases[2].d_lse = true;
  cases[3].float_gradients = true;
  cases[3].gradient_layouts = {Layout::kSlice, Layout::kHeadMajor, Layout::kSlice};
  cases[4].causal = true;
  cases[4].left = 10;
  cases[4].kv_starts = {129, 0, 0, 7};
  cases[5].heads = target().size(24, 4, 4);  // So few KV heads are split among blocks.
  cases[5].kv_heads = target().size(3, 1, 1);
  for (const Case& spec : cases) conform(spec);
  verify_with_key_mask(plain, {{0, 100}, {0, 129, 20, 30}, {0, 300}, {0, 0}});
}

// A warp looks at the lengths of 32 sequences at a time. Here the second 32 are all empty.
TEST_CASE("Whole tiles of padding are right in a batch of many sequences", "[backward]") {
  Case spec{.batch = 70,
            .queries = 140,
            .heads = target().size(8, 2, 2),
            .kv_heads = 1,
            .backward = true};
  for (int i = 0; i < spec.batch; ++i) {
    const int length = i % 13 == 0 ? 140 - i / 13 : i % 5;
    spec.q_lengths.push_back(i / 32 == 1 ? 0 : length);
  }
  spec.kv_lengths = spec.q_lengths;
  conform(spec);
}

TEST_CASE("Gradients are right when few key tiles are split among blocks", "[backward][sample]") {
  const int head_size = GENERATE(64, 128, 256);
  // By an uneven share of the heads, and then by rows.
  conform({.queries = 100,
           .keys = 60,
           .heads = 7,
           .kv_heads = 1,
           .head_size = head_size,
           .backward = true});
  conform({.queries = 900,
           .keys = 50,
           .head_size = head_size,
           .q_lengths = {850},
           .backward = true,
           .float_gradients = true});
}

TEST_CASE("Split-Q is right over several key tiles, dense and packed", "[backward]") {
  const bool deterministic = GENERATE(false, true);
  const Case spec{.queries = 330,
                  .heads = 5,
                  .kv_heads = 1,
                  .head_size = 32,
                  .causal = true,
                  .dropout = deterministic ? 0.2 : 0,
                  .backward = true,
                  .deterministic = deterministic};
  conform(spec);
  Case packed = spec.packed({3, 330, 0, 60}, {3, 330, 5, 60});
  packed.spare_rows = 7;
  conform(packed);
}

TEST_CASE("Where one tile holds every key, rows that see none get zero gradients", "[backward]") {
  const int head_size = GENERATE(40, 72, 128);
  for (const bool float_gradients : {false, true}) {
    conform({.batch = 3,
             .queries = 300,
             .keys = 90,
             .head_size = head_size,
             .causal = true,
             .q_lengths = {300, 10, 200},
             .kv_lengths = {90, 90, 0},
             .backward = true,
             .float_gradients = float_gradients});
  }
}

TEST_CASE("The gradient of a bias that many tiles of scores share is right", "[backward]") {
  const Shape shape =
      GENERATE(Shape{1, 1, 70, 60}, Shape{9, 1, 1, 60}, Shape{1, 2, 1, 60}, Shape{70, 1}, Shape{1});
  conform({.batch = 9,
           .queries = 70,
           .keys = 60,
           .heads = 2,
           .head_size = 32,
           .kv_lengths = {60, 0, 0, 1, 60, 33, 0, 60, 59},
           .bias = shape,
           .backward = true,
           .d_bias = true});
}

TEST_CASE("The gradient of a bias with one value for each key is right", "[backward][sample]") {
  const auto [shape, kv_heads] =
      GENERATE(std::pair{Shape{2, 1, 1, 150}, 1}, std::pair{Shape{3, 1, 150}, 3},
               std::pair{Shape{150}, 3}, std::pair{Shape{2, 3, 1, 150}, 1});
  conform({.batch = 2,
           .queries = 70,
           .keys = 150,
           .heads = 3,
           .kv_heads = kv_heads,
           .head_size = kv_heads == 1 ? 64 : 128,
           .causal = true,
           .kv_lengths = {150, 90},
           .bias = shape,
           .dropout = shape.size() == 1 ? 0.2 : 0,
           .backward = true,
           .d_bias = true});
}

TEST_CASE("A weight that holds nearly all of its row is not rounded apart from the row sum") {
  // The other keys have logit 0, so the row max stays there, and the last key's P is no power of
  // two.
  if (std::string_view(target().backend) != "sm90")
    SKIP("only sm90 has the registers at every size");
  const tw_dtype type = each_type();
  for (const int head_size : {64, 128}) {
    Attention attention({.type = type,
                         .queries = 200,
                         .keys = 300,
                         .head_size = head_size,
                         .scale = 1,
                         .float_out = true});
    attention.q.generate(
        [](const Index& i) { return i[3] == 0 ? 9 + static_cast<double>(i[1]) / 200 : 0; });
    attention.k.generate([](const Index& i) { return i[3] == 0 && i[1] == 150; });
    attention.v.fill(1);
    run(attention);
    double worst = 0;
    attention.out.for_each(
        [&](const Index& i) { worst = std::max(worst, std::abs(attention.out.get(i) - 1)); });
    CHECK(worst < support::epsilon_of(type) / 64);
  }
}

}  // namespace conformance
