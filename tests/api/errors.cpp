// Every malformed argument is named, and leaves the outputs untouched.

#include <cmath>
#include <functional>
#include <string>

#include "api/call.hpp"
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

}  // namespace

TEST_CASE("The call that these tests spoil is valid") {
  Call call;
  CHECK(call.run() == TW_OK);
  CHECK(call.out_is_right());
  give_every_option(call);
  CHECK(call.run() == TW_OK);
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
    spoil(" has NULL data", [](tw_tensor& t) { t.data = nullptr; });
    spoil(" has dtype 259", [](tw_tensor& t) { t.dtype = 256 + TW_FLOAT32; });
    spoil(" has data but dtype TW_ABSENT", [](tw_tensor& t) { t.dtype = TW_ABSENT; });
    spoil(" is ", [](tw_tensor& t) { t.dtype = t.dtype == TW_BOOL ? TW_INT32 : TW_BOOL; });
    spoil(" has rank 5", [](tw_tensor& t) { t.rank = 5; });
    spoil(" has rank -1", [](tw_tensor& t) { t.rank = -1; });
    spoil(" has shape (-1", [](tw_tensor& t) { t.shape[0] = -1; });
    spoil(" has shape (4294967298", [](tw_tensor& t) { t.shape[0] = (std::int64_t{1} << 32) + 2; });
    spoil(" is on cuda:1; expected cpu", [](tw_tensor& t) { t.device = tilewise::cuda(1); });
    if (name != "q") spoil(" has shape (7", [](tw_tensor& t) { t.shape[0] = 7; });
    if (name != "device_seed")
      spoil(" has strides (", [](tw_tensor& t) { t.strides[0] = INT64_MIN; });
    if (name != "mask")
      spoil(" starts 1 bytes into", [](tw_tensor& t) { t.data = static_cast<char*>(t.data) + 1; });
  }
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
  FAILS(TW_UNSUPPORTED, "page_table: ", a.page_table = call.ints({2, 1}));
  FAILS(TW_UNSUPPORTED, "k: no backend takes float8_e4m3", a.k.dtype = TW_FLOAT8_E4M3);
  FAILS(TW_UNSUPPORTED, "q_scale: ", a.q_scale = call.floats({}));
  FAILS(TW_UNSUPPORTED, "k_scale: ", a.k_scale = call.floats({}));
  FAILS(TW_UNSUPPORTED, "v_scale: ", a.v_scale = call.floats({}));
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
