// An attention problem with its data, which can be run through the public API.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "support/array.hpp"
#include "support/pages.hpp"

namespace support {

struct Rows {
  int first = 0;
  int count = 0;
};

// The keys that one row may see.
struct Reach {
  std::int64_t position;
  std::int64_t left, right;
  int start, end;

  [[nodiscard]] bool has(int key) const {
    return start <= key && key < end && position - key <= left && key - position <= right;
  }
};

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
  Shape block_mask{};  // (B, H, Sq, Sk). Its Sq is always made that of the case.
  double block_density = 0.5;
  int block_capacity = 0;
  Shape tree_mask{};
  std::optional<int> top_k{};  // The slots of each list.
  bool top_k_by_head = false;
  bool latent = false;  // v is a view of the leading columns of k.
  double dropout = 0;
  bool batch_invariant = false;
  bool float_out = false;

  std::array<Layout, 4> layouts{};       // Of q, k, v and out.
  Layout score_layout = Layout::kDense;  // Of the bias, the mask and the page table.
  std::uint64_t seed = 1;                // For the data and for dropout.

  // Set by packed(). `queries` and `keys` are then max_seqlen.
  std::vector<int> cu_seqlens_q{};
  std::vector<int> cu_seqlens_k{};
  int spare_rows = 0;  // Of a packed tensor, after its last sequence.

  // Attention rounds `keys` up to whole pages, and gives kv_lengths what it was.
  int page_size = 0;
  int shared_pages = 0;         // That every sequence starts with.
  std::uint64_t placement = 1;  // Seeds the order of the pages in memory. 0 keeps them in order.

  bool fp8_cache = false;  // Implied if `type` is e4m3.
  Shape q_scale{};
  Shape k_scale{};
  Shape v_scale{};
  bool signed_scales = false;  // Some are then negative, and some zero.

  bool backward = false;
  bool d_lse = false;
  bool d_bias = false;
  bool d_sinks = false;
  bool float_gradients = false;
  bool deterministic = false;
  std::array<Layout, 4> gradient_layouts{};  // Of d_q, d_k, d_v and d_out.

  // The terms of q.k do not cancel, so the checks allow the worst case of a dot product's rounding.
  bool worst_case_dots = false;
  // The chip's matrix instructions take a subnormal operand for 0, as gfx90a's do.
  bool flushes_subnormals = false;

  // The same with sequences of these lengths end to end. A side with no list stays dense.
  [[nodiscard]] Case packed(const std::vector<int>& query_counts,
                            const std::vector<int>& key_counts) const;

  [[nodiscard]] std::string describe() const;
  [[nodiscard]] tw_dtype kv_type() const { return fp8_cache ? TW_FLOAT8_E4M3 : type; }
  // Of out and the bias, unless they are float32.
  [[nodiscard]] tw_dtype wide_type() const { return type == TW_FLOAT8_E4M3 ? TW_BFLOAT16 : type; }
  // The most that a GEMM's operand can lose to underflow.
  [[nodiscard]] double underflow() const {
    return smallest_of(type) / (flushes_subnormals ? epsilon_of(type) : 1);
  }
  [[nodiscard]] double score_scale() const;
  [[nodiscard]] double flops() const;  // By the convention of docs/performance.md.

  // The rows of the tensors that belong to a sequence.
  [[nodiscard]] Rows query_rows(int b) const;
  [[nodiscard]] Rows key_rows(int b) const;

  // The contract's visibility rule, apart from bias and mask. Bad lengths are clamped.
  [[nodiscard]] int q_length(int b) const;
  [[nodiscard]] int kv_length(int b) const;
  [[nodiscard]] std::int64_t position(int b, int row) const;
  [[nodiscard]] Reach reach(int b, int row) const;
  [[nodiscard]] bool in_reach(int b, int row, int key) const { return reach(b, row).has(key); }
  [[nodiscard]] bool in_use(int b, int key) const;  // In reach of any row.
};

// An int32 vector; absent if there are no values.
Array integers(const std::vector<int>& values);

class Attention {
 public:
  // Draws random inputs. Rows that the contract says cannot matter are NaN; so are the outputs.
  explicit Attention(Case specification);

  // Overwrites the rows of q, k, v, d_out and d_lse that cannot matter.
  void fill_unused(double value);

  // Draws k and v again, for a test that has changed block_pattern.
  void redraw_keys();
  // Puts NaN in the keys that lie in a wholly empty column of cells, and returns how many do.
  int poison_dead_keys(const Array& pattern);

  // For the oracle: a row's list, in order and with its repeats.
  [[nodiscard]] std::vector<int> listed_keys(int b, int head, int row) const;

  // Copies everything to the device, and plans. Throws tilewise::Error.
  void upload(const tilewise::Context& context, tilewise::Device device,
              const std::string& backend);
  // Takes the lengths and data of a problem of the same shapes, at the addresses that it has.
  void reload(Attention other);
  void enqueue(void* stream = nullptr) const;
  void enqueue_backward(void* stream = nullptr) const;
  void download();
  void download_gradients();

  [[nodiscard]] const tilewise::Plan& plan() const { return plan_; }
  [[nodiscard]] const tilewise::Plan& backward_plan() const { return backward_plan_; }
  [[nodiscard]] tilewise::Options& options() { return options_; }
  [[nodiscard]] tilewise::Gradients& gradients() { return gradients_; }
  // Whether the bytes around the outputs are as they were.
  [[nodiscard]] bool guards_intact() const;
  // Whether the rows of no sequence hold 0, and -inf in lse.
  [[nodiscard]] bool spare_rows_empty() const;

  Case spec;
  Array q, k, v, alibi_slopes, sinks, bias, mask;
  Array block_pattern, tree_mask;  // Booleans.
  Array indices;
  Array block_mask;  // Uploading builds it from block_pattern.
  Array q_scale, k_scale, v_scale;
  Pages pages;  // k and v stay dense, for the oracle. Uploading scatters them into these.
  Array out, lse;
  Array d_out, d_lse;
  Array d_q, d_k, d_v, d_bias, d_sinks;

 private:
  [[nodiscard]] Index place_in_list(int b, int kv_head, int row, int slot) const;
  void draw_indices(std::uint64_t seed);
  void draw_gradients(std::uint64_t seed);

  std::array<Array, 6> lengths_;
  Array workspace_, backward_workspace_;

  std::optional<tilewise::Context> context_;
  std::array<tilewise::Tensor, 4> operands_;
  tilewise::Options options_;
  tilewise::Gradients gradients_;
  tilewise::Plan plan_, backward_plan_;
  void* workspace_address_ = nullptr;
  void* backward_workspace_address_ = nullptr;
};

}  // namespace support
