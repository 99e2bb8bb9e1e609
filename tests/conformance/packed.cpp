// Packed batches. Each test runs forward only, and then with gradients.

#include <cmath>

#include "catch.hpp"
#include "conformance/target.hpp"

namespace conformance {
namespace {

using support::Array;
using support::Attention;
using support::Case;
using support::Index;
using support::Layout;

Case in_pass(bool backward, Case spec) {
  spec.backward = backward;
  spec.d_sinks = backward && spec.sinks;
  return spec;
}

void packed_ragged_tails(bool backward) {
  const int head_size = GENERATE(64, 128, 256);
  Case spec =
      in_pass(backward, {.heads = 2, .kv_heads = 1, .head_size = head_size, .spare_rows = 2})
          .packed({1, 65, 0, 131, 7}, {1, 65, 9, 150, 0});
  conform_in_each_type(spec);
  spec.causal = spec.deterministic = spec.d_lse = spec.sinks = true;
  spec.alibi = {5, 2};
  spec.dropout = 0.25;
  conform_in_each_type(in_pass(backward, spec));
}

void empty_sequences(bool backward) {
  const Case spec = in_pass(backward, {.heads = 2});
  conform_in_each_type(spec.packed({0, 2, 1}, {2, 0, 3}));
  conform(spec.packed({0, 0}, {3, 140}));
  conform(spec.packed({3, 140}, {0, 0}));
  conform(spec.packed({0}, {0}));
  conform(
      in_pass(backward, {.batch = 0, .cu_seqlens_q = {0}, .cu_seqlens_k = {0}, .spare_rows = 3}));
}

void packed_options(bool backward) {
  const auto check = [&](const Case& spec) {
    conform(in_pass(backward, spec).packed({140, 3, 64}, {200, 130, 20}));
  };
  check({.left = 40, .right = 9});
  check({.causal = true, .q_offset = 0, .deterministic = true});
  check({.causal = true, .q_offsets = {-70, 5, 0}, .softcap = 3});
  check({.q_lengths = {129, 0, 64},
         .kv_starts = {70, 0, 19},
         .kv_lengths = {199, 5, 20},
         .d_lse = true});
  check({.heads = 4, .kv_heads = 2, .head_size = 192, .value_size = 128, .causal = true});
  check({.head_size = 96, .float_out = true, .float_gradients = true});
  for (const Layout layout : {Layout::kHeadMajor, Layout::kSlice, Layout::kReversed}) {
    check({.heads = 2,
           .head_size = 32,
           .layouts = {layout, layout, layout, layout},
           .gradient_layouts = {layout, layout, layout, layout}});
  }
  // One side may stay dense.
  conform(in_pass(backward, {.keys = 140, .causal = true, .kv_lengths = {140, 9, 77}})
              .packed({5, 0, 131}, {}));
  conform(in_pass(backward, {.queries = 70, .causal = true}).packed({}, {5, 0, 131}));
}

void rows_of_no_sequence(bool backward) {
  conform_in_each_type(in_pass(backward, {.spare_rows = 2}).packed({4}, {4}));
  // max_seqlen is only a bound, and the first sequence need not start at row 0.
  conform_in_each_type(in_pass(backward, {.batch = 2,
                                          .queries = 1000,
                                          .heads = 2,
                                          .cu_seqlens_q = {3, 8, 78},
                                          .cu_seqlens_k = {130, 131, 200},
                                          .spare_rows = 300}));
  const Case wide{.heads = 4,
                  .kv_heads = 2,
                  .head_size = 136,
                  .value_size = 256,

                  .sinks = true,
                  .float_out = true,
                  .spare_rows = 37,
                  .float_gradients = true};
  conform(in_pass(backward, wide).packed({2, 9}, {5, 3}));
  for (const Layout layout : {Layout::kHeadMajor, Layout::kSlice, Layout::kEverySecond}) {
    conform(in_pass(backward, {.heads = 2,
                               .head_size = 24,

                               .layouts = {layout, layout, layout, layout},
                               .spare_rows = 5,
                               .gradient_layouts = {layout, layout, layout, layout}})
                .packed({3}, {2}));
  }
  // Where there is nothing else to write, and where only one side has such rows.
  conform(in_pass(backward, {.spare_rows = 3}).packed({0, 0}, {0, 0}));
  conform(in_pass(backward, {.batch = 2, .spare_rows = 3}).packed({}, {4, 1}));
}

void neighbours(bool backward) {
  const Case spec = in_pass(backward, {.heads = 2,
                                       .kv_heads = 1,
                                       .head_size = GENERATE(64, 128, 256),
                                       .softcap = GENERATE(0.0, 9.0),
                                       .deterministic = true})
                        .packed({3, 65, 70}, {70, 67, 5});
  const auto in_middle = [&](const Index& i, bool query) {
    const support::Rows rows = query ? spec.query_rows(1) : spec.key_rows(1);
    return i[1] >= rows.first && i[1] < rows.first + rows.count;
  };
  Attention clean(spec);
  Attention dirty(spec);
  for (Array* array : {&dirty.q, &dirty.k, &dirty.v, &dirty.d_out}) {
    const bool query = array == &dirty.q || array == &dirty.d_out;
    if (!*array) continue;
    array->generate(
        [&](const Index& i) { return in_middle(i, query) ? array->get(i) : std::nan(""); });
  }
  verify(clean);
  run(dirty);
  int differing = 0;
  for (const auto which : {&Attention::out, &Attention::d_q, &Attention::d_k, &Attention::d_v}) {
    const bool query = which == &Attention::out || which == &Attention::d_q;
    (clean.*which).for_each([&](const Index& i) {
      differing += in_middle(i, query) && (clean.*which).get(i) != (dirty.*which).get(i);
    });
  }
  CHECK(differing == 0);
}

void many_sequences(bool backward) {
  const std::vector<int> ones(target().size(65536, 65536, 256), 1);
  Attention single(in_pass(backward, {.head_size = 8}).packed(ones, ones));
  if (backward) single.d_out.generate([](const Index& i) { return 1 + (i[1] + i[3]) % 1021; });
  run(single);
  CHECK(single.out.same_bytes(single.v));
  CHECK(single.d_v.same_bytes(single.d_out));

  std::vector<int> uneven(target().size(150, 20, 8));
  for (std::size_t b = 0; b < uneven.size(); ++b) uneven[b] = static_cast<int>(b * b * 7 % 150);
  uneven[3] = target().size(3000, 500, 300);
  for (const bool causal : {false, true}) {
    conform(in_pass(backward, {.heads = 2, .causal = causal, .deterministic = causal})
                .packed(uneven, uneven));
  }
}

void bad_offsets(bool backward) {
  const bool of_queries = GENERATE(true, false);
  const bool deterministic = backward && GENERATE(false, true);
  const std::string name = of_queries ? "cu_seqlens_q" : "cu_seqlens_k";
  std::vector<std::pair<std::vector<int>, std::string>> faults{
      {{-1, 70, 140, 150}, "[0] is -1; expected 0 to 150"},
      {{0, INT32_MIN, 140, 150}, "[1] is -2147483648; expected 0 to 150"},
      {{0, 70, 30, 100}, "[2] is 30; expected 70 to 150"},
      {{0, 70, 0, 70}, "[2] is 0; expected 70 to 150"},
      {{0, 70, 140, 151}, "[3] is 151; expected 140 to 150"},
      {{INT32_MAX, 0, INT32_MAX, 0}, "[0] is 2147483647; expected 0 to 150"}};
  if (of_queries) {
    faults.push_back(
        {{0, 5, 145, 150}, " gives sequence 1 140 rows; expected at most max_seqlen_q = 70"});
  }
  for (const auto& [values, message] : faults) {
    Attention attention(
        in_pass(backward, {.heads = 2, .causal = true, .deterministic = deterministic})
            .packed({70, 70, 10}, {70, 70, 10}));
    attention.upload(context(), target().device, target().backend);
    if (backward) attention.enqueue();
    const auto call = [&] { backward ? attention.enqueue_backward() : attention.enqueue(); };
    Array bad = support::integers(values);
    tilewise::Options& options = attention.options();
    (of_queries ? options.cu_seqlens_q : options.cu_seqlens_k) = bad.upload(target().device);
    options.check_lengths = target().on_gpu();
    CHECK_THROWS_WITH(call(), name + message);
    attention.download();
    CHECK((backward ? attention.d_q : attention.out).is_untouched({}));
    if (!target().on_gpu()) continue;
    options.check_lengths = false;
    call();
    attention.download();
    CHECK(attention.guards_intact());
  }
}

// For an uneven batch, the tile scheduler builds its list of tiles from cu_seqlens.
void bad_offsets_of_uneven_batches(bool backward) {
  if (!target().on_gpu()) SKIP("the CPU always reports bad offsets, and never clamps them");
  const std::vector<int> lengths{300, 5, 5, 5, 70};
  Attention attention(
      in_pass(backward, {.causal = GENERATE(false, true), .deterministic = backward})
          .packed(lengths, lengths));
  attention.upload(context(), target().device, target().backend);
  const std::vector<std::vector<int>> faults{{0, 385, 0, 385, 0, 385},
                                             {385, 300, 10, 5, 0, 385},
                                             {-9, INT32_MAX, 80, INT32_MIN, 200, 999}};
  tilewise::Options& options = attention.options();
  for (auto* offsets : {&options.cu_seqlens_q, &options.cu_seqlens_k}) {
    const auto good = *offsets;
    for (const auto& values : faults) {
      Array bad = support::integers(values);
      *offsets = bad.upload(target().device);
      attention.enqueue();
      if (backward) attention.enqueue_backward();
      attention.download();
      CHECK(attention.guards_intact());
    }
    *offsets = good;
  }
}

}  // namespace

TEST_CASE("Packed batches are right on partial tiles", "[packed][sample]") {
  packed_ragged_tails(false);
}
TEST_CASE("Packed batches may have empty sequences", "[packed]") { empty_sequences(false); }
TEST_CASE("Packed batches take every option", "[packed]") { packed_options(false); }
TEST_CASE("Packed rows outside cu_seqlens have out 0 and lse -inf", "[packed]") {
  rows_of_no_sequence(false);
}
TEST_CASE("A NaN in one packed sequence reaches no other's output", "[packed]") {
  neighbours(false);
}
TEST_CASE("Packed batches may have very many sequences, or very uneven ones", "[packed]") {
  many_sequences(false);
}
TEST_CASE("max_seqlen_k is a hint, and drops no key in either pass", "[packed][backward]") {
  Attention attention(in_pass(true, {.heads = 2}).packed({70, 3}, {100, 300}));
  run(attention);
  attention.options().max_seqlen_k = GENERATE(0, 100, 1000);
  attention.enqueue(stream());
  attention.enqueue_backward(stream());
  attention.download();
  check_results(attention);
}
TEST_CASE("Bad cu_seqlens are reported when checked, and otherwise stay in bounds",
          "[packed][sample]") {
  bad_offsets(false);
}
TEST_CASE("Bad cu_seqlens keep the tile scheduler in bounds", "[packed]") {
  bad_offsets_of_uneven_batches(false);
}

TEST_CASE("Packed gradients are right on partial tiles", "[packed][backward][sample]") {
  packed_ragged_tails(true);
}
TEST_CASE("Packed gradients are right beside empty sequences", "[packed][backward]") {
  empty_sequences(true);
}
TEST_CASE("Packed gradients are right under every option", "[packed][backward]") {
  packed_options(true);
}
TEST_CASE("Packed rows outside cu_seqlens have gradients of 0", "[packed][backward]") {
  rows_of_no_sequence(true);
}
TEST_CASE("A NaN in one packed sequence reaches no other's gradients", "[packed][backward]") {
  neighbours(true);
}
TEST_CASE("Packed gradients are right for very many sequences, or very uneven ones",
          "[packed][backward]") {
  many_sequences(true);
}
TEST_CASE("The backward pass reports bad cu_seqlens, or stays in bounds",
          "[packed][backward][sample]") {
  bad_offsets(true);
}
TEST_CASE("Bad cu_seqlens keep the backward tile scheduler in bounds", "[packed][backward]") {
  bad_offsets_of_uneven_batches(true);
}

}  // namespace conformance
