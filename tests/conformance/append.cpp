// Appending to a cache. It belongs to the platform, so every target takes every type and layout.

#include <cmath>
#include <string>

#include "conformance/caches.hpp"
#include "support/reference.hpp"

namespace conformance {
namespace {

using support::Array;
using support::Case;
using support::Index;
using support::Layout;

// The new tokens are a case's queries, and the cache is its own.
struct Appending {
  struct Half {
    Array tokens, cache, scale;
  };

  Case spec;
  std::array<Half, 2> halves;  // Keys, then values.
  Array table, lengths, starts;

  explicit Appending(const Case& given) {
    const support::Attention attention(given);
    spec = attention.spec;
    const support::Pages pages = paginate(spec, attention.k, attention.v);
    table = pages.table;
    halves = {{{tokens(spec.head_size, spec.layouts[0]), table ? pages.k : attention.k,
                attention.k_scale},
               {tokens(spec.value_size, spec.layouts[3]), table ? pages.v : attention.v,
                attention.v_scale}}};
    halves[0].tokens.randomise(spec.seed + 100);
    halves[1].tokens.randomise(spec.seed + 200, 4);  // Some of these saturate.
    lengths = support::integers(spec.kv_lengths);
    starts = support::integers(spec.cu_seqlens_q);
  }

  [[nodiscard]] Array tokens(int size, Layout layout) const {
    if (spec.cu_seqlens_q.empty())
      return {spec.type, {spec.batch, spec.queries, spec.kv_heads, size}, layout};
    return {spec.type, {spec.cu_seqlens_q.back() + spec.spare_rows, spec.kv_heads, size}, layout};
  }

  // The cache as it should be afterwards, given that offsets do not decrease.
  [[nodiscard]] Array expected(const Half& half) const {
    Array cache = half.cache;
    const auto entry = [](const Array& list, std::int64_t row, std::int64_t column) {
      return static_cast<std::int64_t>(list.get({0, 0, row, column}));
    };
    for (int b = 0; b < spec.batch; ++b) {
      const std::int64_t first = starts ? entry(starts, 0, b) : 0;
      const std::int64_t end = starts ? entry(starts, 0, b + 1) : spec.queries;
      if (first < 0 || end > half.tokens.shape()[1] || end - first > spec.queries) continue;
      for (std::int64_t row = first; row < end; ++row) {
        const std::int64_t key = entry(lengths, 0, b) - (end - row);
        if (key < 0 || key >= spec.keys) continue;
        const std::int64_t block = table ? entry(table, b, key / spec.page_size) : b;
        if (block < 0 || block >= cache.shape()[0]) continue;
        store(half, {b, row}, cache, {block, table ? key % spec.page_size : key});
      }
    }
    return cache;
  }

  static void store(const Half& half, Index from, Array& cache, Index to) {
    for (int h = 0; h < cache.shape()[2]; ++h) {
      const auto scale = static_cast<float>(
          support::reference::scale_of(half.scale, static_cast<int>(from[0]), h));
      for (int c = 0; c < cache.shape()[3]; ++c) {
        const double x = half.tokens.get({from[0], from[1], h, c});
        cache.set({to[0], to[1], h, c},
                  half.scale && scale != 0 ? static_cast<float>(x) / scale : x);
      }
    }
  }

  void run(bool checked = false) {
    const tilewise::Device device = target().device;
    auto& [k, v] = halves;
    const tilewise::AppendOptions options{checked,
                                          table.upload(device),
                                          starts.upload(device),
                                          starts ? spec.queries : 0,
                                          k.scale.upload(device),
                                          v.scale.upload(device)};
    context().cache_append(k.tokens.upload(device), v.tokens.upload(device), k.cache.upload(device),
                           v.cache.upload(device), lengths.upload(device), options, stream());
    for (Half& half : halves) half.cache.download();
  }

  // Compares every byte of the cache, the gaps and the guards too.
  void verify(bool checked = false) {
    INFO(spec.describe());
    const std::array wanted{expected(halves[0]), expected(halves[1])};
    run(checked);
    CHECK(halves[0].cache.same_bytes(wanted[0]));
    CHECK(halves[1].cache.same_bytes(wanted[1]));
  }

  void expect_report(const std::string& message) {
    const Array before = halves[0].cache;
    CHECK_THROWS_WITH(run(target().on_gpu()), message);
    halves[0].cache.download();
    CHECK(halves[0].cache.same_bytes(before));
  }
};

// Three sequences in pages of 4, with 5 new tokens, none and 2.
Case small_step() {
  return Case{.keys = 16,
              .heads = 2,
              .head_size = 24,
              .kv_lengths = {11, 3, 16},
              .spare_rows = 1,
              .page_size = 4}
      .packed({5, 0, 2}, {});
}

}  // namespace

TEST_CASE("Append: slot_mapping places each token, and a negative slot is padding",
          "[append][sample]") {
  Case spec = small_step();
  if (GENERATE(false, true)) {
    spec.fp8_cache = true;
    spec.k_scale = spec.v_scale = {spec.kv_heads};
  }
  Appending appending(spec);
  auto& [k, v] = appending.halves;
  const std::int64_t count = k.cache.shape()[0] * spec.page_size;
  const tw_dtype type = GENERATE(TW_INT32, TW_INT64);
  std::vector<std::int64_t> slots{5, -1, 0, count - 1, 6, INT32_MIN, 11, 2};
  const auto run = [&](bool checked) {
    const tilewise::Device device = target().device;
    Array mapping(type, {std::ssize(slots)});
    mapping.generate([&](const Index& i) { return static_cast<double>(slots.at(i[3])); });
    context().cache_append(k.tokens.upload(device), v.tokens.upload(device), k.cache.upload(device),
                           v.cache.upload(device), {},
                           {.check_lengths = checked,
                            .k_scale = k.scale.upload(device),
                            .v_scale = v.scale.upload(device),
                            .slot_mapping = mapping.upload(device)},
                           stream());
    for (Appending::Half& half : appending.halves) half.cache.download();
  };
  std::array wanted{k.cache, v.cache};
  for (std::int64_t token = 0; token < std::ssize(slots); ++token) {
    const std::int64_t slot = slots.at(token);
    for (int side = 0; side < 2 && slot >= 0; ++side) {
      Appending::store(appending.halves.at(side), {0, token}, wanted.at(side),
                       {slot / spec.page_size, slot % spec.page_size});
    }
  }
  run(/*checked=*/true);
  CHECK((k.cache.same_bytes(wanted[0]) && v.cache.same_bytes(wanted[1])));

  // The low word of the int64 would be a valid slot.
  slots[1] = type == TW_INT32 ? count : (std::int64_t{1} << 32) + 1;
  CHECK_THROWS_WITH(run(target().on_gpu()), "slot_mapping[1] is " + std::to_string(slots[1]) +
                                                "; expected less than " + std::to_string(count));
  if (target().on_gpu()) run(/*checked=*/false);
  CHECK((k.cache.same_bytes(wanted[0]) && v.cache.same_bytes(wanted[1])));
}

TEST_CASE("Append: every type, into a dense, a paged and an fp8 cache", "[append][sample]") {
  int variant = 0;
  for (const tw_dtype type : {TW_FLOAT16, TW_BFLOAT16, TW_FLOAT32, TW_FLOAT64, TW_FLOAT8_E4M3}) {
    for (const Cache cache : {Cache::kDense, Cache::kPaged, Cache::kFp8}) {
      Case spec = stored_in(cache,
                            {.batch = 3,
                             .queries = 3,
                             .keys = 50,
                             .heads = 3,
                             .head_size = 200,
                             .value_size = 40,
                             .kv_lengths = {3, 50, 17},
                             .signed_scales = true},
                            variant++);
      spec.type = type;
      if (type == TW_FLOAT8_E4M3) spec.k_scale = spec.v_scale = {};
      Appending(spec).verify();
      Appending(spec.packed({0, 19, 1}, {})).verify(true);
    }
  }
}

TEST_CASE("Append: any layouts and head sizes", "[append]") {
  for (int layout = 1; layout <= static_cast<int>(Layout::kReversed); ++layout) {
    for (std::size_t tensor = 0; tensor < 4; ++tensor) {
      Case spec = small_step();
      spec.layouts.at(tensor) = spec.score_layout = static_cast<Layout>(layout);
      spec.fp8_cache = (layout + tensor) % 2 == 0;
      Appending(spec).verify(true);
    }
  }
  for (const int head_size : {1, 7, 100}) {
    Case spec = small_step();
    spec.head_size = head_size;
    spec.layouts.fill(Layout::kSlice);
    Appending(spec).verify();
  }
}

TEST_CASE("Append: an fp8 cache saturates, and keeps NaN", "[append][fp8]") {
  const std::array given{448.0, 465.0, -1e4, HUGE_VAL, 17.0, 19.0, 0x1p-10, std::nan("")};
  const std::array stored{448.0, 448.0, -448.0, 448.0, 16.0, 20.0, 0.0, std::nan("")};
  Appending step({.head_size = 8, .kv_lengths = {1}, .fp8_cache = true});
  step.halves[0].tokens.generate([&](const Index& i) { return given.at(i[3]); });
  step.run();
  for (int c = 0; c < 8; ++c)
    CHECK(support::reference::distance(step.halves[0].cache.get({0, 0, 0, c}), stored.at(c)) == 0);
}

TEST_CASE("Append: nothing, and very many sequences", "[append]") {
  Appending({.batch = 2, .queries = 0, .keys = 4, .kv_lengths = {0, 4}}).verify(true);
  Appending(small_step().packed({0, 0, 0}, {})).verify(true);

  std::vector<int> counts(target().size(70000, 70000, 300));
  for (std::size_t b = 0; b < counts.size(); ++b) counts[b] = static_cast<int>(b * b % 7 % 3);
  Appending(
      Case{.keys = 2, .head_size = 4, .kv_lengths = counts, .page_size = 1}.packed(counts, {}))
      .verify();
}

TEST_CASE("Append: a token with no slot is reported, or else dropped", "[append][sample]") {
  const auto spoil = [](Array Appending::* which, Index at, int value, const std::string& entry,
                        const std::string& range) {
    Appending step(small_step());
    (step.*which).set(at, value);
    step.expect_report(entry + " is " + std::to_string(value) + "; expected " + range);
    if (target().on_gpu()) step.verify();
  };
  for (const int length : {4, -1, 17, INT32_MAX, INT32_MIN})
    spoil(&Appending::lengths, {}, length, "kv_lengths[0]", "5 to 16");
  for (const int page : {-1, 14, INT32_MAX, INT32_MIN})
    spoil(&Appending::table, {0, 0, 0, 1}, page, "page_table[0][1]", "0 to 13");
  for (const int offset : {-1, INT32_MIN})
    spoil(&Appending::starts, {}, offset, "cu_seqlens[0]", "0 to 8");
  for (const int offset : {9, INT32_MAX})
    spoil(&Appending::starts, {0, 0, 0, 3}, offset, "cu_seqlens[3]", "5 to 8");

  Appending overlong(small_step());
  overlong.spec.queries = 4;
  overlong.expect_report("cu_seqlens gives sequence 0 5 rows; expected at most max_seqlen = 4");
  if (target().on_gpu()) overlong.verify();

  Appending decreasing(small_step());
  decreasing.starts = support::integers({4, 0, INT32_MAX, 2});
  decreasing.expect_report("cu_seqlens[1] is 0; expected 4 to 8");
  if (!target().on_gpu()) return;
  decreasing.run();
  for (const auto& half : decreasing.halves) CHECK(half.cache.only_elements_changed());
}

TEST_CASE("Append: a page that is not written may have any number", "[append]") {
  Appending step(small_step());
  step.table.set({0, 0, 0, 0}, -1);
  step.verify(true);
}

TEST_CASE("A cache of more than 2^32 elements", "[append][paged]") {
  // Five pages 2^30 elements apart, one for each sequence. A page of k and one of v lie side by
  // side. Each sequence gets a single token, which is then all that its queries see.
  constexpr std::int64_t kFarStride = std::int64_t{1} << 30;
  constexpr int kPages = 5;
  constexpr int kPageSize = 16;
  constexpr int kSize = 64;
  constexpr int kPageElements = kPageSize * kSize;
  const bool fp8 = GENERATE(false, true);
  if (!target().covers({.fp8_cache = fp8})) SKIP("the target has no fp8 cache");
  const tilewise::Device device = target().device;
  const std::int64_t width = fp8 ? 1 : 2;
  const support::Buffer memory(device, width * ((kPages - 1) * kFarStride + 2 * kPageElements));
  const std::vector blank(width * 2 * kPageElements, std::byte{0xFF});
  for (int page = 0; page < kPages; ++page)
    memory.write(width * page * kFarStride, blank.data(), blank.size());
  const auto pages_at = [&](std::int64_t first) {
    return tw_tensor{memory.data() + width * first,     device,
                     fp8 ? TW_FLOAT8_E4M3 : TW_FLOAT16, 4,
                     {kPages, kPageSize, 1, kSize},     {kFarStride, kSize, kSize, 1}};
  };
  const tilewise::Tensor k_cache = pages_at(0);
  const tilewise::Tensor v_cache = pages_at(kPageElements);

  Array tokens(TW_FLOAT16, {kPages, 1, 1, kSize});
  tokens.generate([](const Index& i) { return 1 + i[0] + i[3] % 2 * 8; });
  Array table(TW_INT32, {kPages, 1});
  table.generate([](const Index& i) { return kPages - 1 - i[2]; });
  Array lengths = support::integers(std::vector(kPages, 1));
  const tilewise::Options options{.kv_lengths = lengths.upload(device),
                                  .backend = target().backend,
                                  .page_table = table.upload(device)};
  const tilewise::Tensor fresh = tokens.upload(device);
  context().cache_append(fresh, fresh, k_cache, v_cache, options.kv_lengths,
                         {.page_table = options.page_table});
  for (int page = 0; page < kPages; ++page) {
    std::vector found = blank;
    memory.read(width * page * kFarStride, found.data(), found.size());
    CHECK(std::ranges::count(found, blank[0]) == width * 2 * (kPageElements - kSize));
  }

  for (const int queries : {1, 20}) {
    Array q(TW_FLOAT16, {kPages, queries, 1, kSize});
    Array out = q;
    q.fill(0);
    const tilewise::Tensor tq = q.upload(device);
    const tilewise::Tensor tout = out.upload(device);
    const std::size_t bytes = context().plan(tq, k_cache, v_cache, tout, options).workspace_bytes;
    const support::Buffer workspace(device, bytes);
    context().attention(tq, k_cache, v_cache, tout, options, {nullptr, workspace.data(), bytes});
    out.download();
    int wrong = 0;
    out.for_each([&](const Index& i) { wrong += out.get(i) != tokens.get(i); });
    CHECK(wrong == 0);
  }
}

}  // namespace conformance
