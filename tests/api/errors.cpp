// Every malformed argument is named, and leaves the outputs untouched.

#include <cmath>
#include <functional>
#include <string>

#include "api/call.hpp"
#include "api/malformations.hpp"
#include "catch.hpp"

namespace {

void expect_failure(tw_status status, const std::string& start,
                    const std::function<void(Call&)>& spoil) {
  Call call;
  spoil(call);
  INFO(start);
  CHECK(call.run() == status);
  CHECK(std::string(tw_last_error()).substr(0, start.size()) == start);
  CHECK(call.untouched() == std::ssize(call.outputs));
}

// The statements see the call as `call`, and its arguments as `a`.
#define FAILS(status, start, ...)                      \
  expect_failure(status, start, [&](Call& call) {      \
    [[maybe_unused]] tw_attention_args& a = call.args; \
    __VA_ARGS__;                                       \
  })
#define REJECTS(...) FAILS(TW_INVALID_ARGUMENT, __VA_ARGS__)
// In the backward pass, whose gradients are `g`.
#define REJECTS_BACKWARD(start, ...)                                                      \
  REJECTS(start, call.differentiate(); [[maybe_unused]] tw_gradients& g = call.gradients; \
          __VA_ARGS__)

using Member = tw_tensor tw_attention_args::*;

void give_every_option(Call& call) {
  tw_attention_args& a = call.args;
  static const std::int64_t seed = 3;
  a.q_offsets = a.q_lengths = a.kv_starts = a.kv_lengths = call.ints({2});
  a.alibi_slopes = a.sinks = call.floats({4});
  a.bias = call.floats({3, 5});
  a.mask = call.bools({5});
  a.device_seed = tilewise::Tensor(&seed, {1});
}

void quantise(Call& call) {
  tw_attention_args& a = call.args;
  a.q.dtype = a.k.dtype = a.v.dtype = TW_FLOAT8_E4M3;
  a.q_scale = a.k_scale = a.v_scale = call.floats({2, 2});
}

void give_every_gradient(Call& call) {
  give_every_option(call);
  call.gradients.d_lse = call.floats({2, 4, 3});
  call.gradients.d_bias = tilewise::Tensor(&call.outputs[512], {3, 5});
  call.gradients.d_sinks = tilewise::Tensor(&call.outputs[527], {4});
}

}  // namespace

TEST_CASE("The call that these tests spoil is valid") {
  Call call;
  CHECK(call.run() == TW_OK);
  CHECK(call.out_is_right());
  give_every_option(call);
  CHECK(call.run() == TW_OK);

  Call packed;
  packed.pack();
  CHECK(packed.run() == TW_OK);
  CHECK(packed.out_is_right());
  packed.differentiate();
  CHECK(packed.run() == TW_OK);

  Call backward;
  backward.differentiate();
  give_every_gradient(backward);
  CHECK(backward.run() == TW_OK);
  CHECK(backward.untouched() == 0);
}

TEST_CASE("Each tensor is checked for each kind of malformation") {
  using A = tw_attention_args;
  const std::vector<std::pair<std::string, Member>> tensors{{"q", &A::q},
                                                            {"k", &A::k},
                                                            {"v", &A::v},
                                                            {"out", &A::out},
                                                            {"lse", &A::lse},
                                                            {"q_offsets", &A::q_offsets},
                                                            {"q_lengths", &A::q_lengths},
                                                            {"kv_starts", &A::kv_starts},
                                                            {"kv_lengths", &A::kv_lengths},
                                                            {"alibi_slopes", &A::alibi_slopes},
                                                            {"sinks", &A::sinks},
                                                            {"bias", &A::bias},
                                                            {"mask", &A::mask},
                                                            {"device_seed", &A::device_seed}};
  for (const auto& entry : tensors) {
    const std::string& name = entry.first;
    const auto spoil = [&](const std::string& message,
                           const std::function<void(tw_tensor&)>& change) {
      REJECTS(name + message, give_every_option(call), change(a.*entry.second));
    };
    for_each_malformation(name, spoil);
  }
}

TEST_CASE("Each gradient is checked for each kind of malformation") {
  using G = tw_gradients;
  const std::vector<std::pair<std::string, tw_tensor G::*>> tensors{
      {"d_out", &G::d_out}, {"d_q", &G::d_q},       {"d_k", &G::d_k},        {"d_v", &G::d_v},
      {"d_lse", &G::d_lse}, {"d_bias", &G::d_bias}, {"d_sinks", &G::d_sinks}};
  for (const auto& entry : tensors) {
    for_each_malformation(entry.first, [&](const std::string& message, const auto& change) {
      REJECTS_BACKWARD(entry.first + message, give_every_gradient(call); change(g.*entry.second));
    });
  }
}

TEST_CASE("cu_seqlens are checked for each kind of malformation") {
  using A = tw_attention_args;
  const std::vector<std::pair<std::string, Member>> tensors{{"cu_seqlens_q", &A::cu_seqlens_q},
                                                            {"cu_seqlens_k", &A::cu_seqlens_k}};
  for (const auto& entry : tensors) {
    for_each_malformation(entry.first, [&](const std::string& message, const auto& change) {
      REJECTS(entry.first + message, call.pack(); change(a.*entry.second));
    });
  }
}

TEST_CASE("The page table and the scales are checked for each kind of malformation") {
  using A = tw_attention_args;
  const std::vector<std::pair<std::string, Member>> tensors{{"page_table", &A::page_table},
                                                            {"q_scale", &A::q_scale},
                                                            {"k_scale", &A::k_scale},
                                                            {"v_scale", &A::v_scale}};
  for (const auto& entry : tensors) {
    for_each_malformation(entry.first, [&](const std::string& message, const auto& change) {
      REJECTS(entry.first + message, call.page(), quantise(call); change(a.*entry.second));
    });
  }
}

TEST_CASE("A paged cache has shapes of its own, and real pages") {
  Call valid;
  valid.page();
  CHECK(valid.run() == TW_OK);
  CHECK(valid.out_is_right());

  REJECTS("page_table has shape (2); expected (B, max_pages)", call.page(), a.page_table.rank = 1);
  REJECTS("k has shape (5, 2, 2); expected (N, page_size, Hk, D)", call.page(), a.k.rank = 3);
  REJECTS("v has shape (4, 2, 2, 8); expected (N, page_size, Hk, Dv) = (5, 2, 2, 8)", call.page(),
          a.v.shape[0] = 4);
  REJECTS("cu_seqlens_k and page_table are both given", call.pack(), call.page());
  REJECTS("page_table lists 1073741824 keys", call.page(), a.page_table.shape[1] = 1 << 29);
  REJECTS("out overlaps page_table", call.page(), a.page_table.data = a.out.data);
  REJECTS("kv_lengths[1] is 7; expected 0 to 6", call.page(), call.integers[1] = 7);
  REJECTS("kv_lengths[0] is 3; expected 0 to 0", call.page(), a.k.shape[0] = a.v.shape[0] = 0);
  REJECTS("page_table[0][1] is 5; expected 0 to 4", call.page(), call.table[1] = 5);
  REJECTS("page_table[0][2] is -9; expected 0 to 4", call.page(), call.integers[0] = 5);
  FAILS(TW_UNSUPPORTED, "page_table: no backend differentiates", call.differentiate(), call.page());
}

TEST_CASE("Only the pages that a query sees are checked") {
  // The second sequence's rows are at positions 3 to 5, and its first page holds keys 0 and 1.
  const auto status = [](std::int64_t window_left) {
    Call call;
    call.page();
    call.table[3] = -1;
    call.args.flags = TW_HAS_WINDOW_LEFT;
    call.args.window_left = window_left;
    return call.run();
  };
  CHECK(status(1) == TW_OK);
  CHECK(status(2) == TW_INVALID_ARGUMENT);
}

TEST_CASE("Scales go with float8, and float8 with 16-bit queries") {
  REJECTS("q_scale is given but q is float32; expected float8_e4m3", a.q_scale = call.floats({1}));
  REJECTS("k_scale is given but k is float32", a.k_scale = call.floats({1}));
  REJECTS("v_scale is given but v is float32", a.v_scale = call.floats({1}));
  REJECTS("k is float8_e4m3; expected float32", a.k.dtype = a.v.dtype = TW_FLOAT8_E4M3);
  REJECTS("v is float16; expected float8_e4m3", quantise(call), a.v.dtype = TW_FLOAT16);
  REJECTS("k is float16; expected float8_e4m3", quantise(call), a.k.dtype = TW_FLOAT16);
  REJECTS("out is float16; expected bfloat16 or float32", quantise(call), a.out.dtype = TW_FLOAT16);
  REJECTS("k_scale has shape (4); expected one that broadcasts to (B, Hk) = (2, 2)", quantise(call),
          a.k_scale = call.floats({4}));
  FAILS(TW_UNSUPPORTED, "k: no backend differentiates", call.differentiate(), quantise(call));
}

TEST_CASE("Gradients must agree with the forward call") {
  REJECTS_BACKWARD("lse is absent", a.lse = {});
  REJECTS_BACKWARD("out is absent", a.out = {});
  REJECTS_BACKWARD("d_out is absent", g.d_out = {});
  REJECTS_BACKWARD("d_q is absent", g.d_q = {});
  REJECTS_BACKWARD("d_k is absent", g.d_k = {});
  REJECTS_BACKWARD("d_v is absent", g.d_v = {});
  REJECTS_BACKWARD("d_out is float16; expected float32", g.d_out.dtype = TW_FLOAT16);
  REJECTS_BACKWARD("d_k is float16; expected float32",
                   a.q.dtype = a.k.dtype = a.v.dtype = g.d_out.dtype = g.d_k.dtype = TW_FLOAT16);
  REJECTS_BACKWARD("d_k has shape (2, 5, 1, 8); expected k's (2, 5, 2, 8)", g.d_k.shape[2] = 1);
  REJECTS_BACKWARD("d_bias is given but bias is absent", give_every_gradient(call), a.bias = {});
  REJECTS_BACKWARD("d_sinks is given but sinks is absent", give_every_gradient(call), a.sinks = {});
  REJECTS_BACKWARD("d_bias has shape (3, 5); expected bias's (5)", give_every_gradient(call),
                   a.bias = call.floats({5}));
  REJECTS_BACKWARD("d_q overlaps q", g.d_q.data = a.q.data);
  REJECTS_BACKWARD("d_q overlaps out", a.out.data = g.d_q.data);
  REJECTS_BACKWARD("d_q overlaps d_out", g.d_out.data = g.d_q.data);
  REJECTS_BACKWARD("d_v overlaps d_k", g.d_v = g.d_k);
  REJECTS_BACKWARD("d_k has strides (80, 16, 0, 1)", g.d_k.strides[2] = 0);
  REJECTS_BACKWARD("d_bias has strides (0, 1)", give_every_gradient(call), g.d_bias.strides[0] = 0);
  REJECTS_BACKWARD("gradients.size is 96", g.size = offsetof(tw_gradients, d_q));

  const Call call;
  CHECK(tw_attention_backward(call.context.get(), &call.args, nullptr, nullptr, 0, nullptr) ==
        TW_INVALID_ARGUMENT);
  CHECK(std::string(tw_last_error()).starts_with("gradients is NULL"));
}

TEST_CASE("The workspace must be as planned") {
  Call probe;
  probe.differentiate();
  REQUIRE(probe.planned_bytes() > 0);
  const auto says = [&](void* workspace, std::size_t bytes, tw_status status, const char* start) {
    return tw_attention_backward(probe.context.get(), &probe.args, &probe.gradients, workspace,
                                 bytes, nullptr) == status &&
           std::string(tw_last_error()).starts_with(start);
  };
  const std::size_t bytes = probe.planned_bytes();
  std::vector<std::byte> memory(bytes + 4);
  CHECK(says(nullptr, bytes, TW_WORKSPACE_TOO_SMALL, "workspace has 0 bytes"));
  CHECK(says(memory.data(), bytes - 1, TW_WORKSPACE_TOO_SMALL, "workspace has "));
  CHECK(says(&memory[4], bytes, TW_INVALID_ARGUMENT, "workspace starts 4 bytes past"));
  CHECK(says(probe.outputs.data(), bytes, TW_INVALID_ARGUMENT, "workspace overlaps"));
  CHECK(probe.untouched() == std::ssize(probe.outputs));
}

TEST_CASE("A packed batch has shapes of its own") {
  REJECTS("q has shape (2, 3, 4, 8); expected (Tq, H, D)", a.cu_seqlens_q = call.ints({3}));
  REJECTS("k has shape (2, 5, 2, 8); expected (Tk, Hk, D)", a.cu_seqlens_k = call.ints({3}));
  REJECTS("max_seqlen_q is 3 but cu_seqlens_q is absent", a.max_seqlen_q = 3);
  REJECTS("max_seqlen_k is 5 but cu_seqlens_k is absent", a.max_seqlen_k = 5);
  REJECTS("max_seqlen_q is -1", call.pack(), a.max_seqlen_q = -1);
  REJECTS("max_seqlen_k is -1", call.pack(), a.max_seqlen_k = -1);
  REJECTS("cu_seqlens_q gives sequence 1 4 rows", call.pack(), a.max_seqlen_q = 3);
  REJECTS("cu_seqlens_q is empty", call.pack(), a.cu_seqlens_q.shape[0] = 0);
  REJECTS("cu_seqlens_k has shape (3); expected (B + 1) = (2)", call.pack(),
          a.cu_seqlens_q.shape[0] = 2);
  REJECTS("v has shape (9, 2, 8); expected (Tk, Hk, Dv)", call.pack(), a.v.shape[0] = 9);
  REJECTS("out has shape (5, 4, 8); expected (Tq, H, Dv)", call.pack(), a.out.shape[0] = 5);
  REJECTS("lse has shape (4, 5); expected (H, Tq)", call.pack(), a.lse.shape[1] = 5);
  REJECTS("bias is given; expected none in a packed batch", call.pack(), a.bias = call.floats({1}));
  REJECTS("mask is given; expected none", call.pack(), a.mask = call.bools({1}));
  REJECTS("kv_lengths has shape (3)", call.pack(), a.kv_lengths = call.ints({3}));
}

TEST_CASE("Operands must agree") {
  REJECTS("q is absent", a.q = {});
  REJECTS("out is absent", a.out = {});
  REJECTS("q has shape (2, 3, 4); expected (B, Sq, H, D)", a.q.rank = 3);
  REJECTS("k is float16; expected float32", a.k.dtype = TW_FLOAT16);
  REJECTS("out is float16; expected float32", a.out.dtype = TW_FLOAT16);
  REJECTS("k has 3 heads; expected a divisor of q's 4", a.k.shape[2] = 3);
  REJECTS("k has 0 heads", a.k.shape[2] = 0);
  REJECTS("q has 0 heads", a.q.shape[2] = 0);
  REJECTS("q has head size 0", a.q.shape[3] = 0);
  REJECTS("v has head size 0", a.v.shape[3] = 0);
  REJECTS("k has shape (2, 5, 2, 4); expected (B, Sk, Hk, D) = (2, 5, 2, 8)", a.k.shape[3] = 4);
  REJECTS("v has shape (2, 4, 2, 8)", a.v.shape[1] = 4);
}

TEST_CASE("Scalars must be in range, and have their flags") {
  REJECTS("flags has the unknown bits 0x100000", a.flags = 1 << 20);
  REJECTS("window_left is -1; expected 0 or more", a.flags = TW_HAS_WINDOW_LEFT,
          a.window_left = -1);
  REJECTS("window_right is -3", a.flags = TW_HAS_WINDOW_RIGHT | TW_CAUSAL, a.window_right = -3);
  REJECTS("window_left is 4 but flags lack TW_HAS_WINDOW_LEFT", a.window_left = 4);
  REJECTS("window_right is 4 but flags lack", a.window_right = 4);
  REJECTS("scale is 0.5 but flags lack", a.scale = 0.5);
  REJECTS("q_offset is 2 but flags lack", a.q_offset = 2);
  REJECTS("q_offset is 2147483648", a.flags = TW_HAS_Q_OFFSET, a.q_offset = std::int64_t{1} << 31);
  REJECTS("q_offset and q_offsets", a.flags = TW_HAS_Q_OFFSET, a.q_offsets = call.ints({2}));
  for (const double bad : {std::nan(""), HUGE_VAL, -1e300})
    REJECTS("scale is ", a.flags = TW_HAS_SCALE, a.scale = bad);
  for (const double bad : {std::nan(""), HUGE_VAL, -1.0, 1e-300})
    REJECTS("softcap is ", a.softcap = bad);
  for (const double bad : {std::nan(""), 1.0, -0.1}) REJECTS("dropout is ", a.dropout = bad);
  REJECTS("backend is \"fast\"", a.backend = "fast");
  REJECTS("args.size is 0", a.size = 0);
}

TEST_CASE("Outputs may not overlap inputs or themselves") {
  REJECTS("out overlaps q", a.out.data = a.q.data);
  REJECTS("lse overlaps out", a.lse.data = &call.outputs[191]);
  REJECTS("out overlaps bias", a.bias = tilewise::Tensor(&call.outputs[100], {1}));
  REJECTS("out has strides (0, 32, 8, 1)", a.out.strides[0] = 0);
  REJECTS("out has strides (96, 32, 7, 1)", a.out.strides[2] = 7);
  REJECTS("lse has strides (12, 3, 3)", a.lse.strides[2] = 3);
}

TEST_CASE("An output may interleave with an input") {
  const int shift = GENERATE(7, 8, 9);
  Call call;
  std::vector<float> packed(2 * 192 + 1, 1);
  call.args.q = tilewise::Tensor(packed.data(), {2, 3, 4, 8}).strided({192, 64, 16, 1});
  call.args.out = call.args.q;
  call.args.out.data = &packed[shift];
  CHECK(call.run() == (shift == 8 ? TW_OK : TW_INVALID_ARGUMENT));
}

TEST_CASE("What no backend implements is refused by name") {
  FAILS(TW_UNSUPPORTED, "sm90: ", a.backend = "sm90");
}

TEST_CASE("Null pointers and bad context options are errors") {
  const auto says = [](tw_status status, const char* start) {
    return status != TW_OK && std::string(tw_last_error()).starts_with(start);
  };
  const Call call;
  CHECK(says(tw_attention_forward(nullptr, &call.args, nullptr, 0, nullptr), "context is NULL"));
  CHECK(
      says(tw_attention_forward(call.context.get(), nullptr, nullptr, 0, nullptr), "args is NULL"));
  CHECK(says(tw_attention_forward_plan(call.context.get(), &call.args, nullptr), "plan is NULL"));
  CHECK(says(tw_context_prepare(nullptr, nullptr), "context is NULL"));
  CHECK(says(tw_context_create(nullptr, nullptr), "context is NULL"));

  tw_context* created = nullptr;
  const auto create = [&](tw_context_options options) {
    options.size = sizeof options;
    return tw_context_create(&options, &created);
  };
  CHECK(says(create({.device = {9, 0}}), "device.type is 9"));
  CHECK(says(create({.device = {TW_CUDA, -1}}), "device.index is -1"));
  CHECK(says(create({.device = {TW_CUDA, 99}}), "device is cuda:99"));
  CHECK(says(create({.threads = -1}), "threads is -1"));
  CHECK(says(create({.shared_memory_limit = -1}), "shared_memory_limit is -1"));
  CHECK(created == nullptr);
  CHECK(tw_backend_name(-1) == nullptr);
  CHECK(tw_device_count(9) == 0);
}
