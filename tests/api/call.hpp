// A small valid call on the CPU, for tests to run or to spoil.
#pragma once

#include <algorithm>
#include <array>
#include <tilewise/tilewise.hpp>
#include <vector>

struct Call {
  static constexpr float kUntouched = -7;

  // B = 2, Sq = 3, Sk = 5, H = 4, Hk = 2, D = Dv = 8. Every value row is 1.5, and so is the result.
  std::vector<float> inputs = std::vector<float>(192, 1.5);
  std::vector<float> outputs = std::vector<float>(192 + 24, kUntouched);
  std::array<std::int32_t, 4> integers{1, 1, 1, 1};
  std::array<bool, 5> flags{true, true, true, true, true};
  tilewise::Context context;
  tw_attention_args args{.size = sizeof args,
                         .q = floats({2, 3, 4, 8}),
                         .k = floats({2, 5, 2, 8}),
                         .v = floats({2, 5, 2, 8}),
                         .out = tilewise::Tensor(outputs.data(), {2, 3, 4, 8}),
                         .lse = tilewise::Tensor(&outputs[192], {2, 4, 3})};

  tw_gradients gradients{};
  std::array<std::int32_t, 3> query_starts{0, 2, 6};
  std::array<std::int32_t, 3> key_starts{0, 7, 10};
  std::array<std::int32_t, 6> table{4, 0, -9, 1, 3, 2};
  bool backward = false;

  // The same rows, as two sequences of unequal length.
  void pack() {
    args.q = floats({6, 4, 8});
    args.k = args.v = floats({10, 2, 8});
    args.out = tilewise::Tensor(outputs.data(), {6, 4, 8});
    args.lse = tilewise::Tensor(&outputs[192], {4, 6});
    args.cu_seqlens_q = tilewise::Tensor(query_starts.data(), {3});
    args.cu_seqlens_k = tilewise::Tensor(key_starts.data(), {3});
    args.max_seqlen_q = 4;
    args.max_seqlen_k = 7;
  }

  // The same keys as five pages of two. The sequences have 3 and 6.
  void page() {
    args.k = args.v = floats({5, 2, 2, 8});
    args.page_table = tilewise::Tensor(table.data(), {2, 3});
    args.kv_lengths = ints({2});
    integers = {3, 6};
  }

  // Makes it a backward call. `outputs` then holds d_q, d_k and d_v, and room for 19 more.
  void differentiate() {
    backward = true;
    outputs.assign(192 + 2 * 160 + 19, kUntouched);
    args.out.data = args.lse.data = inputs.data();
    gradients = {sizeof gradients, args.out, args.q, args.k, args.v};
    gradients.d_q.data = outputs.data();
    gradients.d_k.data = &outputs[192];
    gradients.d_v.data = &outputs[352];
  }

  tw_tensor floats(std::initializer_list<std::int64_t> shape) {
    return tilewise::Tensor(inputs.data(), shape);
  }
  tw_tensor ints(std::initializer_list<std::int64_t> shape) {
    return tilewise::Tensor(integers.data(), shape);
  }
  tw_tensor bools(std::initializer_list<std::int64_t> shape) {
    return tilewise::Tensor(flags.data(), shape);
  }

  // Of the backward pass. 0 if the call is malformed.
  [[nodiscard]] std::size_t planned_bytes() const {
    tw_plan plan{.size = sizeof plan};
    tw_attention_backward_plan(context.get(), &args, &gradients, &plan);
    return plan.workspace_bytes;
  }

  tw_status run() {
    if (!backward) return tw_attention_forward(context.get(), &args, nullptr, 0, nullptr);
    std::vector<std::byte> workspace(planned_bytes());
    return tw_attention_backward(context.get(), &args, &gradients, workspace.data(),
                                 workspace.size(), nullptr);
  }
  [[nodiscard]] std::ptrdiff_t untouched() const { return std::ranges::count(outputs, kUntouched); }
  [[nodiscard]] bool out_is_right() const {
    return std::all_of(outputs.begin(), outputs.begin() + 192,
                       [](float x) { return x > 1.49999F && x < 1.50001F; });
  }
};
