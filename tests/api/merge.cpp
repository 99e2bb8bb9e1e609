// Merging: every malformed argument is named, and leaves the outputs untouched.

#include <algorithm>
#include <array>
#include <functional>
#include <tilewise/tilewise.hpp>

#include "catch.hpp"

namespace {

using tilewise::Tensor;

// Two parts with B = 1, Sq = 3, H = 2 and Dv = 4, whose every out and lse is 1.5.
struct Merging {
  static constexpr float kUntouched = -7;

  std::vector<float> inputs = std::vector<float>(24, 1.5);
  std::vector<float> outputs = std::vector<float>(90, kUntouched);
  std::array<tw_tensor, 2> outs{rows(inputs.data()), rows(inputs.data())};
  std::array<tw_tensor, 2> lses{entries(inputs.data()), entries(inputs.data())};
  std::array<tw_tensor, 2> d_outs{rows(&outputs[30]), rows(&outputs[60])};
  std::array<tw_tensor, 2> d_lses{entries(&outputs[54]), entries(&outputs[84])};
  tw_merge_args args{sizeof args,          2, outs.data(), lses.data(), rows(outputs.data()),
                     entries(&outputs[24])};
  tw_merge_gradients gradients{sizeof gradients, outs[0], d_outs.data(), d_lses.data(), lses[0]};
  tilewise::Context context;

  static tw_tensor rows(float* data) { return Tensor(data, {1, 3, 2, 4}); }
  static tw_tensor entries(float* data) { return Tensor(data, {1, 2, 3}); }

  tw_status forward() { return tw_merge(context.get(), &args, nullptr); }
  tw_status backward() { return tw_merge_backward(context.get(), &args, &gradients, nullptr); }
  [[nodiscard]] std::ptrdiff_t count(float value) const {
    return std::ranges::count(outputs, value);
  }
};

void expect_rejection(tw_status (Merging::*pass)(), const std::string& start,
                      const std::function<void(Merging&)>& spoil) {
  Merging m;
  spoil(m);
  INFO(start);
  CHECK((m.*pass)() == TW_INVALID_ARGUMENT);
  CHECK(std::string(tw_last_error()).substr(0, start.size()) == start);
  CHECK(m.count(Merging::kUntouched) == 90);
}

#define REJECTS(pass, start, ...) expect_rejection(pass, start, [&](Merging& m) { __VA_ARGS__; })

}  // namespace

TEST_CASE("Merge works with its structs whole, or shorter and older") {
  const bool older = GENERATE(false, true);
  Merging m;
  if (older) m.args.size = offsetof(tw_merge_args, lse);
  if (older) m.gradients.size = offsetof(tw_merge_gradients, d_lse);
  CHECK(m.forward() == TW_OK);
  CHECK(m.count(1.5) == 24);
  CHECK(m.count(Merging::kUntouched) == (older ? 66 : 60));
  m.args.out = m.args.lse = {};
  CHECK(m.backward() == TW_OK);
  CHECK(m.count(0.75) == (older ? 48 : 60));
  CHECK(m.count(0) == (older ? 12 : 0));
}

TEST_CASE("Merge checks its parts") {
  const auto pass = GENERATE(&Merging::forward, &Merging::backward);
  REJECTS(pass, "args.size is 8", m.args.size = 8);
  REJECTS(pass, "count is 0; expected 1 to 16", m.args.count = 0);
  REJECTS(pass, "count is 17", m.args.count = 17);
  REJECTS(pass, "outs is NULL; expected 2 tensors", m.args.outs = nullptr);
  REJECTS(pass, "lses is NULL", m.args.lses = nullptr);
  REJECTS(pass, "outs[0] is int32", m.outs[0].dtype = TW_INT32);
  REJECTS(pass, "outs[0] has shape (1, 3); expected (B, Sq, H, Dv) or", m.outs[0].rank = 2);
  REJECTS(pass, "outs[0] has head size 0", m.outs[0].shape[3] = 0);
  REJECTS(pass, "outs[1] is absent", m.outs[1] = {});
  REJECTS(pass, "outs[1] has NULL data", m.outs[1].data = nullptr);
  REJECTS(pass, "outs[1] is float16; expected float32", m.outs[1].dtype = TW_FLOAT16);
  REJECTS(pass, "outs[1] has shape (1, 2, 2, 4); expected outs[0]'s", m.outs[1].shape[1] = 2);
  REJECTS(pass, "lses[1] is on cuda:0", m.lses[1].device = tilewise::cuda());
  REJECTS(pass, "lses[1] is bfloat16; expected float32", m.lses[1].dtype = TW_BFLOAT16);
  REJECTS(pass, "lses[0] has shape (1, 2, 3); expected (H, Tq)", m.outs[0].rank = 3);
  REJECTS(pass, "lses[1] has shape (1, 2, 2); expected (B, H, Sq)", m.lses[1].shape[2] = 2);
}

TEST_CASE("Merge checks its outputs") {
  const auto pass = &Merging::forward;
  REJECTS(pass, "out is absent", m.args.out = {});
  REJECTS(pass, "out is float64", m.args.out.dtype = TW_FLOAT64);
  REJECTS(pass, "out is bfloat16; expected float16 or float32",
          m.outs[0].dtype = m.outs[1].dtype = TW_FLOAT16, m.args.out.dtype = TW_BFLOAT16);
  REJECTS(pass, "out has shape (1, 3, 2, 3)", m.args.out.shape[3] = 3);
  REJECTS(pass, "out has strides (24, 0, 4, 1)", m.args.out.strides[1] = 0);
  REJECTS(pass, "out overlaps outs[0]", m.args.out = m.outs[0]);
  REJECTS(pass, "lse overlaps out", m.args.lse.data = &m.outputs[23]);
  REJECTS(pass, "lse has shape (1, 1, 3)", m.args.lse.shape[1] = 1);
}

TEST_CASE("Merge checks its gradients") {
  const auto pass = &Merging::backward;
  REJECTS(pass, "gradients.size is 0", m.gradients.size = 0);
  REJECTS(pass, "d_out is absent", m.gradients.d_out = {});
  REJECTS(pass, "d_lse is float16", m.gradients.d_lse.dtype = TW_FLOAT16);
  REJECTS(pass, "d_outs is NULL", m.gradients.d_outs = nullptr);
  REJECTS(pass, "d_lses is NULL", m.gradients.d_lses = nullptr);
  REJECTS(pass, "d_outs[1] is float16; expected float32", m.d_outs[1].dtype = TW_FLOAT16);
  REJECTS(pass, "d_outs[1] overlaps d_outs[0]", m.d_outs[1] = m.d_outs[0]);
  REJECTS(pass, "d_lses[1] overlaps outs[0]", m.d_lses[1] = m.lses[1]);
  REJECTS(pass, "d_lses[0] is absent", m.d_lses[0] = {});

  Merging m;
  CHECK(tw_merge(nullptr, &m.args, nullptr) == TW_INVALID_ARGUMENT);
  CHECK(tw_merge(m.context.get(), nullptr, nullptr) == TW_INVALID_ARGUMENT);
  CHECK(tw_merge_backward(m.context.get(), &m.args, nullptr, nullptr) == TW_INVALID_ARGUMENT);
  CHECK_THROWS_WITH(m.context.merge_backward({{m.outs[0], m.lses[0]}}, {m.outs[0]}, {}),
                    "d_parts has 0 entries; expected 1");
}
