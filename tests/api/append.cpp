// Appending: every malformed argument is named, and leaves the cache untouched.

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>

#include "api/malformations.hpp"
#include "catch.hpp"

namespace {

using tilewise::Tensor;

// B = 2, S = 3, Sk = 5, Hk = 2 and D = Dv = 4. Every new element is 1.5.
struct Appending {
  static constexpr float kUntouched = -7;

  std::vector<float> inputs = std::vector<float>(48, 1.5);
  std::vector<float> cache = std::vector<float>(160, kUntouched);
  std::array<std::int32_t, 2> lengths{3, 5};
  std::array<std::int32_t, 3> starts{0, 2, 6};
  std::array<std::int32_t, 6> table{4, 0, -9, 1, 3, 2};
  tw_append_args args{sizeof args,
                      Tensor(inputs.data(), {2, 3, 2, 4}),
                      Tensor(inputs.data(), {2, 3, 2, 4}),
                      Tensor(cache.data(), {2, 5, 2, 4}),
                      Tensor(&cache[80], {2, 5, 2, 4}),
                      Tensor(lengths.data(), {2})};
  tilewise::Context context;

  // Packed tokens, for five fp8 pages of two.
  void give_every_option() {
    args.k = args.v = Tensor(inputs.data(), {6, 2, 4});
    args.k_cache = Tensor(cache.data(), {5, 2, 2, 4});
    args.v_cache = Tensor(&cache[80], {5, 2, 2, 4});
    args.k_cache.dtype = args.v_cache.dtype = TW_FLOAT8_E4M3;
    args.page_table = Tensor(table.data(), {2, 3});
    args.cu_seqlens = Tensor(starts.data(), {3});
    args.max_seqlen = 4;
    args.k_scale = args.v_scale = Tensor(inputs.data(), {2, 2});
  }

  tw_status run() { return tw_cache_append(context.get(), &args, nullptr); }
  [[nodiscard]] std::ptrdiff_t written() const {
    return 160 - std::ranges::count(cache, kUntouched);
  }
};

void expect_rejection(const std::string& start, const std::function<void(Appending&)>& spoil) {
  Appending call;
  spoil(call);
  INFO(start);
  CHECK(call.run() == TW_INVALID_ARGUMENT);
  CHECK(std::string(tw_last_error()).substr(0, start.size()) == start);
  CHECK(call.written() == 0);
}

// The statements see the call as `call`, and its arguments as `a`.
#define REJECTS(start, ...)                         \
  expect_rejection(start, [&](Appending& call) {    \
    [[maybe_unused]] tw_append_args& a = call.args; \
    __VA_ARGS__;                                    \
  })

}  // namespace

TEST_CASE("The append that these tests spoil is valid") {
  Appending plain;
  CHECK(plain.run() == TW_OK);
  CHECK(plain.written() == 96);
  Appending full;
  full.give_every_option();
  CHECK(full.run() == TW_OK);
  CHECK(full.written() == 24);
}

TEST_CASE("An append's struct may end at its last required field") {
  Appending older;
  older.args.size = offsetof(tw_append_args, flags);
  std::vector<std::size_t> old(older.args.size / sizeof(std::size_t));
  std::memcpy(old.data(), &older.args, older.args.size);
  CHECK(tw_cache_append(older.context.get(), reinterpret_cast<const tw_append_args*>(old.data()),
                        nullptr) == TW_OK);
  CHECK(older.written() == 96);
  CHECK(tw_cache_append(older.context.get(), nullptr, nullptr) == TW_INVALID_ARGUMENT);
  CHECK(tw_cache_append(nullptr, &older.args, nullptr) == TW_INVALID_ARGUMENT);
  REJECTS("args.size is 360", a.size = offsetof(tw_append_args, kv_lengths));
}

TEST_CASE("Each tensor of an append is checked for each kind of malformation") {
  using A = tw_append_args;
  const std::vector<std::pair<std::string, tw_tensor A::*>> tensors{{"k", &A::k},
                                                                    {"v", &A::v},
                                                                    {"k_cache", &A::k_cache},
                                                                    {"v_cache", &A::v_cache},
                                                                    {"kv_lengths", &A::kv_lengths},
                                                                    {"page_table", &A::page_table},
                                                                    {"cu_seqlens", &A::cu_seqlens},
                                                                    {"k_scale", &A::k_scale},
                                                                    {"v_scale", &A::v_scale}};
  for (const auto& entry : tensors) {
    const std::string& name = entry.first;
    for_each_malformation(name, [&](const std::string& message, const auto& change) {
      if (name == "k" && message == " has shape (7") return;  // It is k that sets the batch.
      const bool optional = &entry > &tensors[4];
      REJECTS(name + message, if (optional) call.give_every_option(); change(a.*entry.second));
    });
  }
}

TEST_CASE("An append's arguments must agree") {
  REJECTS("kv_lengths is absent", a.kv_lengths = {});
  REJECTS("flags has the bits 0x1; expected only TW_CHECK_LENGTHS", a.flags = TW_CAUSAL);
  REJECTS("k has shape (2, 3, 2); expected (B, S, Hk, D)", a.k.rank = 3);
  REJECTS("k has 0 heads", a.k.shape[2] = 0);
  REJECTS("v has head size 0", a.v.shape[3] = a.v_cache.shape[3] = 0);
  REJECTS("k has 1073741824 elements to a token", a.k.shape[3] = a.k_cache.shape[3] = 1 << 29);
  REJECTS("k_cache is float16; expected float32 or float8_e4m3", a.k_cache.dtype = TW_FLOAT16);
  REJECTS("v_cache is float8_e4m3; expected float32", a.v_cache.dtype = TW_FLOAT8_E4M3);
  REJECTS("k_cache has shape (2, 5, 1, 4); expected (B, Sk, Hk, D) = (2, 5, 2, 4)",
          a.k_cache.shape[2] = 1);
  REJECTS("v_cache has shape (4, 2, 2, 4); expected (N, page_size, Hk, Dv) = (5, 2, 2, 4)",
          call.give_every_option(), a.v_cache.shape[0] = 4);
  REJECTS("max_seqlen is 3 but cu_seqlens is absent", a.max_seqlen = 3);
  REJECTS("max_seqlen is -1", call.give_every_option(), a.max_seqlen = -1);
  REJECTS("k_scale is given but k_cache is float32", a.k_scale = Tensor(call.inputs.data(), {1}));
  REJECTS("k_scale is given but k is float8_e4m3 already", call.give_every_option(),
          a.k.dtype = a.v.dtype = TW_FLOAT8_E4M3);
  REJECTS("k gives sequence 0 3 tokens; expected at most the cache's 2",
          a.k_cache.shape[1] = a.v_cache.shape[1] = 2);
  REJECTS("k_cache overlaps v", a.v.data = a.k_cache.data);
  REJECTS("v_cache overlaps k_cache", a.v_cache = a.k_cache; a.v.strides[0] = 0);
  REJECTS("k_cache has strides (0, 8, 4, 1)", a.k_cache.strides[0] = 0);
}

TEST_CASE("Paged caches may be views of one pool, a page apart") {
  constexpr int kPage = 16;
  const auto share_pool = [](Appending& call, int shift) {
    call.table = {0, 2, 0, 4, 6, 8};
    call.args.page_table = Tensor(call.table.data(), {2, 3});
    call.args.k_cache = Tensor(call.cache.data(), {9, 2, 2, 4});
    call.args.v_cache = Tensor(&call.cache[shift], {9, 2, 2, 4});
  };
  Appending pooled;
  share_pool(pooled, kPage);
  CHECK(pooled.run() == TW_OK);
  CHECK(pooled.written() == 96);
  REJECTS("v_cache overlaps k_cache", share_pool(call, kPage - 1));
  REJECTS("k_cache overlaps v", share_pool(call, kPage), a.v.data = &call.cache[kPage * 4L]);
}
