// An attention problem with its data, which can be run through the public API.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "support/array.hpp"

namespace support {

// Written with designated initialisers. Empty lists and shapes mean that an option is off.
struct Case {
  tw_dtype type = TW_FLOAT16;
  int batch = 1;
  int queries = 1;
  int keys = queries;
  int heads = 1;
  int kv_heads = heads;
  int head_size = 64;
  int value_size = head_size;

  bool causal = false;
  std::optional<std::int64_t> left{};
  std::optional<std::int64_t> right{};
  std::optional<std::int64_t> q_offset{};
  std::vector<int> q_offsets{};
  std::vector<int> q_lengths{};
  std::vector<int> kv_starts{};
  std::vector<int> kv_lengths{};

  std::optional<double> scale{};
  double softcap = 0;
  Shape alibi{};
  bool sinks = false;
  Shape bias{};
  bool float_bias = false;
  Shape mask{};
  double dropout = 0;
  bool batch_invariant = false;
  bool float_out = false;

  std::array<Layout, 4> layouts{};       // Of q, k, v and out.
  Layout score_layout = Layout::kDense;  // Of the bias and the mask.
  std::uint64_t seed = 1;                // For the data and for dropout.

  [[nodiscard]] std::string describe() const;
  [[nodiscard]] double flops() const;  // By the convention of docs/performance.md.

  // The contract's visibility rule, apart from bias and mask. Bad lengths are clamped.
  [[nodiscard]] int q_length(int b) const;
  [[nodiscard]] std::int64_t position(int b, int row) const;
  [[nodiscard]] bool in_reach(int b, int row, int key) const;

 private:
  [[nodiscard]] int kv_length(int b) const;
};

class Attention {
 public:
  // Draws random inputs. Rows that the contract says cannot matter are NaN; so are the outputs.
  explicit Attention(Case specification);

  // Overwrites the rows of q, k and v that cannot matter.
  void fill_unused(double value);

  // Copies everything to the device, and plans. Throws tilewise::Error.
  void upload(const tilewise::Context& context, tilewise::Device device,
              const std::string& backend);
  void enqueue(void* stream = nullptr) const;
  void download();

  [[nodiscard]] const tilewise::Plan& plan() const { return plan_; }
  [[nodiscard]] tilewise::Options& options() { return options_; }
  [[nodiscard]] bool guards_intact() const;

  Case spec;
  Array q, k, v, alibi_slopes, sinks, bias, mask;
  Array out, lse;

 private:
  std::array<Array, 4> lengths_;
  Array workspace_;

  std::optional<tilewise::Context> context_;
  std::array<tilewise::Tensor, 4> operands_;
  tilewise::Options options_;
  tilewise::Plan plan_;
  void* workspace_address_ = nullptr;
};

}  // namespace support
