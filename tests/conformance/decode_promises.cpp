// What a server relies on: the same bits in any batch, graphs that follow the lengths, and bad
// lengths and page numbers that stay inside the buffers.

#include <string>

#include "conformance/caches.hpp"
#include "support/reference.hpp"

namespace conformance {
namespace {

using support::Array;
using support::Attention;
using support::Case;
using support::Index;

// Copies the only sequence of `alone` into sequence b of `crowd`.
void transplant(const Attention& alone, Attention& crowd, int b) {
  const int first_row = crowd.spec.query_rows(b).first;
  alone.q.for_each(
      [&](const Index& i) { crowd.q.set({b, first_row + i[1], i[2], i[3]}, alone.q.get(i)); });
  for (int h = 0; h < alone.spec.kv_heads; ++h) {
    for (int key = 0; key < alone.spec.kv_length(0); ++key) {
      crowd.k.copy_row({b, key, h, 0}, alone.k, {0, key, h, 0});
      crowd.v.copy_row({b, key, h, 0}, alone.v, {0, key, h, 0});
    }
    if (!alone.k_scale) continue;
    crowd.k_scale.set({0, 0, b, h}, alone.k_scale.get({0, 0, 0, h}));
    crowd.v_scale.set({0, 0, b, h}, alone.v_scale.get({0, 0, 0, h}));
  }
}

// How many results differ between the first sequence of one problem and sequence b of another.
int differences(const Attention& first, const Attention& other, int b) {
  using support::reference::element_of;
  using support::reference::entry_of;
  int count = 0;
  for (int h = 0; h < first.spec.heads; ++h) {
    for (int row = 0; row < first.spec.q_length(0); ++row) {
      count += first.lse.get(entry_of(first.spec, {0, h, row})) !=
               other.lse.get(entry_of(other.spec, {b, h, row}));
      for (int c = 0; c < first.spec.value_size; ++c) {
        count += first.out.get(element_of(first.spec, {0, h, row}, c)) !=
                 other.out.get(element_of(other.spec, {b, h, row}, c));
      }
    }
  }
  return count;
}

// `base` has one sequence, with as many keys as its cache holds.
void expect_invariant(Cache cache, const Case& base) {
  const int queries = base.queries;
  const int keys = base.keys;
  const int chunk = target().size(600, 70, 20);
  Attention alone(stored_in(cache, base));
  verify(alone);

  const auto among_others = [&](Case spec, int b) {
    spec.seed = spec.placement = 7;
    Attention crowd(stored_in(cache, spec));
    transplant(alone, crowd, b);
    return crowd;
  };
  const auto expect_same = [&](const Case& spec, int b) {
    Attention crowd = among_others(spec, b);
    run(crowd);
    INFO(crowd.spec.describe());
    CHECK(differences(alone, crowd, b) == 0);
  };
  Case larger = base;
  larger.keys = 5 * keys;
  expect_same(larger, 0);

  Case batched = base;
  batched.batch = target().size(24, 9, 4);
  batched.kv_lengths.assign(batched.batch, 33);
  batched.kv_lengths[2] = keys;
  expect_same(batched, 2);

  Case mixed = base.packed({chunk, queries, 0, 8}, {});
  mixed.keys = keys + 600;
  mixed.kv_lengths = {chunk, keys, 0, target().size(keys + 600, keys + 600, 9)};
  expect_same(mixed, 1);

  Case earlier = mixed.packed({1, 0, chunk, queries + 7}, {});
  earlier.queries = mixed.queries = chunk + queries + 8;
  earlier.kv_lengths = {1, 0, chunk, queries + 7};
  Attention replayed(stored_in(cache, earlier));
  replay(replayed, among_others(mixed, 1));
  CHECK(differences(alone, replayed, 1) == 0);
}

// Rounding the output would hide most differences.
Case invariant_step(int queries, int keys) {
  return {.queries = queries,
          .keys = keys,
          .heads = target().size(8, 2, 2),
          .kv_heads = target().size(2, 1, 1),
          .head_size = target().size(128, 32, 16),
          .causal = true,
          .left = queries == 4 ? std::optional<std::int64_t>(keys - 30) : std::nullopt,
          .kv_lengths = {keys},
          .batch_invariant = true,
          .float_out = true};
}

void invariance(Cache cache) {
  const int queries = GENERATE(1, 4, 20);  // One token, a few, and a chunk of prefill.
  const int keys = queries > 8 ? target().size(3000, 700, 150) : target().size(2600, 1700, 1100);
  expect_invariant(cache, invariant_step(queries, keys));
}

void graphs(Cache cache) {
  Case spec{.batch = 2, .keys = 1024, .heads = 4, .kv_heads = 1, .kv_lengths = {1, 600}};
  Attention captured(stored_in(cache, spec));
  spec.kv_lengths = {1000, 0};
  spec.seed = spec.placement = 2;
  Attention eager(stored_in(cache, spec));
  replay(captured, eager);
  check_results(captured);
  run(eager);
  CHECK(captured.out.same_bytes(eager.out));
  CHECK(captured.lse.same_bytes(eager.lse));
}

void repeatability(Cache cache) {
  Attention attention(stored_in(cache, {.batch = 2,
                                        .queries = 2,
                                        .keys = target().size(8192, 2048, 520),
                                        .heads = 8,
                                        .kv_heads = target().size(2, 2, 1),
                                        .head_size = 32,
                                        .float_out = true}));
  verify(attention);
  const Array first = attention.out;
  for (int repeat = 0; repeat < target().size(20, 5, 1); ++repeat) {
    attention.enqueue();
    attention.download();
    CHECK(attention.out.same_bytes(first));
  }
}

// The call must name the fault when checked, and otherwise write only to its outputs.
void expect_contained(Attention& attention, const std::string& message) {
  INFO(attention.spec.describe() << ": " << message);
  attention.options().check_lengths = target().on_gpu();
  CHECK_THROWS_WITH(attention.enqueue(), message);
  attention.download();
  CHECK(attention.out.is_untouched({}));
  if (!target().on_gpu()) return;
  attention.options().check_lengths = false;
  attention.enqueue();
  attention.download();
  CHECK(attention.guards_intact());
}

void bad_lengths(Cache cache) {
  const Case spec = stored_in(
      cache, Case{.keys = 528, .head_size = 16, .kv_lengths = {40, 9, 30}}.packed({2, 1, 12}, {}));
  const auto corrupt = [&](tilewise::Tensor tilewise::Options::* which,
                           const std::vector<int>& values, const std::string& message) {
    Attention attention(spec);
    attention.upload(context(), target().device, target().backend);
    Array bad = support::integers(values);
    attention.options().*which = bad.upload(target().device);
    expect_contained(attention, message);
  };
  using tilewise::Options;
  corrupt(&Options::kv_lengths, {40, -1, INT32_MIN}, "kv_lengths[1] is -1; expected 0 to 528");
  corrupt(&Options::kv_lengths, {529, 9, INT32_MAX}, "kv_lengths[0] is 529; expected 0 to 528");
  corrupt(&Options::kv_starts, {INT32_MIN, INT32_MAX, -1},
          "kv_starts[0] is -2147483648; expected 0 to 40");
  corrupt(&Options::cu_seqlens_q, {0, 14, 3, 15},
          "cu_seqlens_q gives sequence 0 14 rows; expected at most max_seqlen_q = 12");
  corrupt(&Options::cu_seqlens_q, {12, 3, 5, 0}, "cu_seqlens_q[1] is 3; expected 12 to 15");
  corrupt(&Options::cu_seqlens_q, {INT32_MIN, 2, 14, INT32_MAX},
          "cu_seqlens_q[0] is -2147483648; expected 0 to 15");
}

void bad_pages(Cache cache) {
  const int queries = GENERATE(1, 20);
  const Case spec = stored_in(cache, {.batch = 2, .queries = queries, .keys = 80, .head_size = 16});
  Attention clean(spec);
  verify(clean);
  const auto count = static_cast<int>(clean.pages.k.shape()[0]);
  for (const int page : {-1, count, INT32_MAX, INT32_MIN}) {
    Attention attention(spec);
    attention.upload(context(), target().device, target().backend);
    Array table = attention.pages.table;
    table.set({0, 0, 1, 3}, page);
    attention.pages.table.reload(table);
    expect_contained(attention, "page_table[1][3] is " + std::to_string(page) + "; expected 0 to " +
                                    std::to_string(count - 1));
    if (target().on_gpu()) CHECK(differences(clean, attention, 0) == 0);
  }
}

}  // namespace

TEST_EACH_CACHE("Under batch_invariant, other sequences change no bit of a serving step",
                "[decode]", invariance)
TEST_CASE("Under batch_invariant, other sequences change no bit of a latent step", "[latent]") {
  Case spec = invariant_step(4, target().size(2600, 1100, 1100));
  spec.kv_heads = 1;
  spec.head_size = 576;
  spec.value_size = 512;
  spec.latent = true;
  if (!target().covers(spec)) SKIP("the target has no such head size");
  expect_invariant(Cache::kPaged, spec);
}
TEST_EACH_CACHE("A captured graph is right when replayed with other lengths", "[decode]", graphs)
TEST_EACH_CACHE("Decoding is bitwise repeatable", "[decode]", repeatability)
TEST_EACH_CACHE("A serving step reports bad lengths, or stays in bounds", "[decode][sample]",
                bad_lengths)

TEST_CASE("Bad page numbers are reported, or stay in bounds", "[paged][sample]") {
  bad_pages(Cache::kPaged);
}
TEST_CASE("Bad page numbers are reported, or stay in bounds (fp8 cache)", "[paged][fp8][sample]") {
  require_fp8_cache();
  bad_pages(Cache::kFp8);
}

}  // namespace conformance
