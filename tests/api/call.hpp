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

  tw_tensor floats(std::initializer_list<std::int64_t> shape) {
    return tilewise::Tensor(inputs.data(), shape);
  }
  tw_tensor ints(std::initializer_list<std::int64_t> shape) {
    return tilewise::Tensor(integers.data(), shape);
  }
  tw_tensor bools(std::initializer_list<std::int64_t> shape) {
    return tilewise::Tensor(flags.data(), shape);
  }

  tw_status run() { return tw_attention_forward(context.get(), &args, nullptr, 0, nullptr); }
  [[nodiscard]] std::ptrdiff_t untouched() const { return std::ranges::count(outputs, kUntouched); }
  [[nodiscard]] bool out_is_right() const {
    return std::all_of(outputs.begin(), outputs.begin() + 192,
                       [](float x) { return x > 1.49999F && x < 1.50001F; });
  }
};
