// Tilewise for C++17: tilewise.h with value types and exceptions. Header-only.
//
//   tilewise::Context cpu;
//   tilewise::Options options;
//   options.causal = true;
//   cpu.attention({q, {B, S, H, D}}, {k, {B, S, H, D}}, {v, {B, S, H, D}}, {out, {B, S, H, D}},
//                 options);
#ifndef TILEWISE_TILEWISE_HPP
#define TILEWISE_TILEWISE_HPP

#include <tilewise/tilewise.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <tilewise/error.hpp>
#include <tilewise/tensor.hpp>
#include <vector>

namespace tilewise {

// One member for each row of TW_ATTENTION_OPTIONS, such as `bool causal`, `Tensor bias` and
// `std::optional<double> scale`. tw_attention_args documents them. `lse` is an output of the
// forward pass and an input of the backward pass.
struct Options {
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names and types.
#define TW_FLAG(name, bit) bool name = false;
#define TW_NUMBER(name, type) type name = 0;
#define TW_OPTIONAL(name, type, bit) std::optional<type> name;
#define TW_TENSOR(name, dtype) Tensor name;
#define TW_STRING(name, default_value) std::string name = default_value;
  // NOLINTEND(bugprone-macro-parentheses)
  TW_ATTENTION_OPTIONS(TW_FLAG, TW_NUMBER, TW_OPTIONAL, TW_TENSOR, TW_STRING)
#undef TW_FLAG
#undef TW_NUMBER
#undef TW_OPTIONAL
#undef TW_TENSOR
#undef TW_STRING
};

// The optional fields and flags of tw_append_args.
struct AppendOptions {
  bool check_lengths = false;
  Tensor page_table;
  Tensor cu_seqlens;
  std::int64_t max_seqlen = 0;
  Tensor k_scale;
  Tensor v_scale;
  Tensor slot_mapping = {};  // With this, give {} for kv_lengths.
};

// The optional fields and flags of tw_block_mask_args.
struct MaskSource {
  Tensor mask;
  Tensor q_segments, kv_segments;
  Tensor starts, ends;
  Tensor blocks;
  std::int64_t block_rows = 0, block_keys = 0;
  std::int64_t first_row = 0, row_count = 0;
  bool check_lengths = false;
};

// A borrowed buffer of int32 (B, H, size(queries, keys)), and the extents of the mask in it.
struct BlockMask {
  Output buffer;
  std::int64_t queries = 0;
  std::int64_t keys = 0;

  static std::int64_t size(std::int64_t queries, std::int64_t keys, std::int64_t capacity = 0) {
    std::int64_t n = 0;
    detail::check(tw_block_mask_size(queries, keys, capacity, &n));
    return n;
  }

  void add_to(Options& options) const {
    options.block_mask = buffer;
    options.block_mask_queries = queries;
    options.block_mask_keys = keys;
  }
};

// The fields of tw_gradients. The first four are required.
struct Gradients {
  Tensor d_out;
  Output d_q;
  Output d_k;
  Output d_v;
  Tensor d_lse = {};
  Output d_bias = {};
  Output d_sinks = {};
};

// What attention gives, for all of the keys or for some; or the gradients of the two.
struct Result {
  Tensor out;
  Tensor lse = {};
};

// Where a GPU call is enqueued, and the scratch memory that it may use.
struct Launch {
  void* stream = nullptr;
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
};

struct Plan {
  std::size_t workspace_bytes = 0;
  std::string backend;
  std::string kernel;
};

// Scratch memory that calls grow as they need. Keep one for each stream. On a GPU, growing it or
// destroying it waits for the device, and cannot be captured in a graph.
class Workspace {
 public:
  [[nodiscard]] std::size_t size() const noexcept {
    return memory_ ? memory_.get_deleter().bytes : 0;
  }

 private:
  friend class Context;

  struct Free {
    std::shared_ptr<tw_context> context;
    std::size_t bytes;
    void operator()(void* memory) const noexcept { tw_workspace_resize(context.get(), &memory, 0); }
  };

  // It grows by half at least, so a growing cache seldom waits for it.
  Launch reserve(const std::shared_ptr<tw_context>& context, std::size_t bytes, void* stream) {
    if (memory_ && memory_.get_deleter().context != context) memory_.reset();
    if (bytes > size()) {
      bytes = std::max(bytes, size() + size() / 2);
      memory_.reset();
      void* memory = nullptr;
      detail::check(tw_workspace_resize(context.get(), &memory, bytes));
      memory_ = {memory, Free{context, bytes}};
    }
    // A null workspace would ask for a slower plan that needs none. This one has no bytes to use.
    return {stream, memory_ ? memory_.get() : this, size()};
  }

  std::unique_ptr<void, Free> memory_{nullptr, Free{}};
};

// The C form of a call. It borrows options.backend.
inline tw_attention_args to_args(const Tensor& q, const Tensor& k, const Tensor& v,
                                 const Tensor& out, const Options& options) {
  tw_attention_args args{};
  args.size = sizeof args;
  args.q = q;
  args.k = k;
  args.v = v;
  args.out = out;
#define TW_FLAG(name, bit) \
  if (options.name) args.flags |= (bit);
#define TW_COPY(name, type) args.name = options.name;
#define TW_OPTIONAL(name, type, bit) TW_FLAG(name, bit) args.name = options.name.value_or(0);
#define TW_STRING(name, default_value) args.name = options.name.c_str();
  TW_ATTENTION_OPTIONS(TW_FLAG, TW_COPY, TW_OPTIONAL, TW_COPY, TW_STRING)
#undef TW_FLAG
#undef TW_COPY
#undef TW_OPTIONAL
#undef TW_STRING
  return args;
}

inline tw_gradients to_args(const Gradients& gradients) {
  tw_gradients args{};
  args.size = sizeof args;
  args.d_out = gradients.d_out;
  args.d_q = gradients.d_q;
  args.d_k = gradients.d_k;
  args.d_v = gradients.d_v;
  args.d_lse = gradients.d_lse;
  args.d_bias = gradients.d_bias;
  args.d_sinks = gradients.d_sinks;
  return args;
}

// Copies share one tw_context.
class Context {
 public:
  explicit Context(Device device = cpu(), int threads = 0)
      : Context(
            tw_context_options{sizeof(tw_context_options), device, threads, 0, nullptr, nullptr}) {}

  explicit Context(const tw_context_options& options) {
    tw_context* created = nullptr;
    detail::check(tw_context_create(&options, &created));
    handle_.reset(created, tw_context_destroy);
  }

  [[nodiscard]] tw_context* get() const noexcept { return handle_.get(); }
  [[nodiscard]] std::string device_name() const { return tw_context_device_name(get()); }
  void prepare(void* stream = nullptr) const { detail::check(tw_context_prepare(get(), stream)); }

  [[nodiscard]] Plan plan(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
                          const Options& options = {}) const {
    return plan_of(Forward{to_args(q, k, v, out, options)});
  }

  // A call that needs a workspace and is lent none allocates one for its own duration.
  void attention(const Tensor& q, const Tensor& k, const Tensor& v, const Output& out,
                 const Options& options = {}, const Launch& launch = {}) const {
    run(Forward{to_args(q, k, v, out, options)}, launch);
  }

  void attention(const Tensor& q, const Tensor& k, const Tensor& v, const Output& out,
                 const Options& options, Workspace& workspace, void* stream = nullptr) const {
    run(Forward{to_args(q, k, v, out, options)}, workspace, stream);
  }

  [[nodiscard]] Plan plan_backward(const Tensor& q, const Tensor& k, const Tensor& v,
                                   const Tensor& out, const Gradients& gradients,
                                   const Options& options) const {
    return plan_of(Backward{to_args(q, k, v, out, options), to_args(gradients)});
  }

  // `out` and `options`, with options.lse, are those of the forward call.
  void attention_backward(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
                          const Gradients& gradients, const Options& options,
                          const Launch& launch = {}) const {
    run(Backward{to_args(q, k, v, out, options), to_args(gradients)}, launch);
  }

  void attention_backward(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
                          const Gradients& gradients, const Options& options, Workspace& workspace,
                          void* stream = nullptr) const {
    run(Backward{to_args(q, k, v, out, options), to_args(gradients)}, workspace, stream);
  }

  // Makes k and v the last keys and values of each sequence. kv_lengths already counts them.
  void cache_append(const Tensor& k, const Tensor& v, const Output& k_cache, const Output& v_cache,
                    const Tensor& kv_lengths, const AppendOptions& options = {},
                    void* stream = nullptr) const {
    tw_append_args args{};
    args.size = sizeof args;
    args.k = k;
    args.v = v;
    args.k_cache = k_cache;
    args.v_cache = v_cache;
    args.kv_lengths = kv_lengths;
    if (options.check_lengths) args.flags = TW_CHECK_LENGTHS;
    args.page_table = options.page_table;
    args.cu_seqlens = options.cu_seqlens;
    args.max_seqlen = options.max_seqlen;
    args.k_scale = options.k_scale;
    args.v_scale = options.v_scale;
    args.slot_mapping = options.slot_mapping;
    detail::check(tw_cache_append(get(), &args, stream));
  }

  void build_block_mask(const BlockMask& mask, const MaskSource& source,
                        void* stream = nullptr) const {
    tw_block_mask_args args{};
    args.size = sizeof args;
    args.block_mask = mask.buffer;
    args.queries = mask.queries;
    args.keys = mask.keys;
    if (source.check_lengths) args.flags = TW_CHECK_LENGTHS;
    args.mask = source.mask;
    args.q_segments = source.q_segments;
    args.kv_segments = source.kv_segments;
    args.starts = source.starts;
    args.ends = source.ends;
    args.blocks = source.blocks;
    args.block_rows = source.block_rows;
    args.block_keys = source.block_keys;
    args.first_row = source.first_row;
    args.row_count = source.row_count;
    detail::check(tw_block_mask_build(get(), &args, stream));
  }

  // From the results for disjoint sets of keys, that for their union. whole.lse is optional.
  void merge(const std::vector<Result>& parts, const Result& whole, void* stream = nullptr) const {
    const Lists lists(parts);
    const tw_merge_args args = lists.to_args(whole);
    detail::check(tw_merge(get(), &args, stream));
  }

  void merge_backward(const std::vector<Result>& parts, const Result& d_whole,
                      const std::vector<Result>& d_parts, void* stream = nullptr) const {
    if (d_parts.size() != parts.size()) {
      throw Error(TW_INVALID_ARGUMENT, "d_parts has " + std::to_string(d_parts.size()) +
                                           " entries; expected " + std::to_string(parts.size()));
    }
    const Lists lists(parts);
    const Lists d_lists(d_parts);
    const tw_merge_args args = lists.to_args({});
    tw_merge_gradients gradients{};
    gradients.size = sizeof gradients;
    gradients.d_out = d_whole.out;
    gradients.d_lse = d_whole.lse;
    gradients.d_outs = d_lists.outs.data();
    gradients.d_lses = d_lists.lses.data();
    detail::check(tw_merge_backward(get(), &args, &gradients, stream));
  }

 private:
  struct Forward {
    tw_attention_args args;

    tw_status plan(const tw_context* context, tw_plan* result) const {
      return tw_attention_forward_plan(context, &args, result);
    }
    tw_status run(tw_context* context, const Launch& with) const {
      return tw_attention_forward(context, &args, with.workspace, with.workspace_bytes,
                                  with.stream);
    }
  };

  struct Backward {
    tw_attention_args args;
    tw_gradients gradients;

    tw_status plan(const tw_context* context, tw_plan* result) const {
      return tw_attention_backward_plan(context, &args, &gradients, result);
    }
    tw_status run(tw_context* context, const Launch& with) const {
      return tw_attention_backward(context, &args, &gradients, with.workspace, with.workspace_bytes,
                                   with.stream);
    }
  };

  template <class Pass>
  [[nodiscard]] Plan plan_of(const Pass& pass) const {
    tw_plan result{};
    result.size = sizeof result;
    detail::check(pass.plan(get(), &result));
    return {result.workspace_bytes, result.backend, result.kernel};
  }

  template <class Pass>
  void run(const Pass& pass, const Launch& launch) const {
    const tw_status status = pass.run(get(), launch);
    if (status != TW_WORKSPACE_TOO_SMALL || launch.workspace != nullptr)
      return detail::check(status);
    Workspace own;
    grow_and_run(pass, own, launch.stream);
  }

  // Only a call that outgrows the workspace is planned more than once.
  template <class Pass>
  void run(const Pass& pass, Workspace& workspace, void* stream) const {
    const tw_status status = pass.run(get(), workspace.reserve(handle_, 0, stream));
    if (status != TW_WORKSPACE_TOO_SMALL) return detail::check(status);
    grow_and_run(pass, workspace, stream);
  }

  template <class Pass>
  void grow_and_run(const Pass& pass, Workspace& workspace, void* stream) const {
    const std::size_t bytes = plan_of(pass).workspace_bytes;
    detail::check(pass.run(get(), workspace.reserve(handle_, bytes, stream)));
  }

  struct Lists {
    std::vector<tw_tensor> outs, lses;

    explicit Lists(const std::vector<Result>& results) {
      for (const Result& result : results) {
        outs.push_back(result.out);
        lses.push_back(result.lse);
      }
    }
    [[nodiscard]] tw_merge_args to_args(const Result& whole) const {
      tw_merge_args args{};
      args.size = sizeof args;
      args.count = static_cast<std::int64_t>(outs.size());
      args.outs = outs.data();
      args.lses = lses.data();
      args.out = whole.out;
      args.lse = whole.lse;
      return args;
    }
  };

  std::shared_ptr<tw_context> handle_;
};

// The backends in this build, fastest first.
inline std::vector<std::string> backends() {
  std::vector<std::string> names;
  while (const char* name = tw_backend_name(static_cast<std::int32_t>(names.size())))
    names.emplace_back(name);
  return names;
}

}  // namespace tilewise

#endif  // TILEWISE_TILEWISE_HPP
