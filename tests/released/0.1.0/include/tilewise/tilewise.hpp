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
#include <initializer_list>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

namespace tilewise {

class Error : public std::runtime_error {
 public:
  Error(tw_status status, const std::string& message) : runtime_error(message), status_(status) {}
  [[nodiscard]] tw_status status() const noexcept { return status_; }

 private:
  tw_status status_;
};

namespace detail {
inline void check(tw_status status) {
  if (status != TW_OK) throw Error(status, tw_last_error());
}
}  // namespace detail

// Storage for narrow elements. To use another type, such as __half, specialise dtype_of.
struct Float16 {
  std::uint16_t bits;
};
struct BFloat16 {
  std::uint16_t bits;
};
struct Float8E4M3 {
  std::uint8_t bits;
};

template <class T>
inline constexpr tw_dtype dtype_of = TW_ABSENT;
template <>
inline constexpr tw_dtype dtype_of<Float8E4M3> = TW_FLOAT8_E4M3;
template <>
inline constexpr tw_dtype dtype_of<Float16> = TW_FLOAT16;
template <>
inline constexpr tw_dtype dtype_of<BFloat16> = TW_BFLOAT16;
template <>
inline constexpr tw_dtype dtype_of<float> = TW_FLOAT32;
template <>
inline constexpr tw_dtype dtype_of<double> = TW_FLOAT64;
template <>
inline constexpr tw_dtype dtype_of<std::int32_t> = TW_INT32;
template <>
inline constexpr tw_dtype dtype_of<std::int64_t> = TW_INT64;
template <>
inline constexpr tw_dtype dtype_of<bool> = TW_BOOL;

using Device = tw_device;
constexpr Device cpu() { return {TW_CPU, 0}; }
constexpr Device cuda(int index = 0) { return {TW_CUDA, index}; }
constexpr Device hip(int index = 0) { return {TW_HIP, index}; }

// A borrowed view. A default one is an optional argument that is not given.
class Tensor : public tw_tensor {
 public:
  Tensor() : tw_tensor{} {}
  Tensor(const tw_tensor& tensor) : tw_tensor(tensor) {}  // NOLINT(google-explicit-constructor)

  // Dense, with the last axis fastest.
  template <class T>
  Tensor(T* elements, std::initializer_list<std::int64_t> extents, Device home = cpu())
      : tw_tensor{} {
    using Element = std::remove_const_t<T>;
    static_assert(dtype_of<Element> != TW_ABSENT, "specialise tilewise::dtype_of for this type");
    if (extents.size() > TW_MAX_RANK) {
      throw Error(TW_INVALID_ARGUMENT,
                  "a Tensor has " + std::to_string(extents.size()) + " axes; expected at most 4");
    }
    data = const_cast<Element*>(elements);
    device = home;
    dtype = dtype_of<Element>;
    rank = static_cast<std::int32_t>(extents.size());
    std::copy(extents.begin(), extents.end(), shape);
    std::uint64_t stride = 1;
    for (int axis = rank - 1; axis >= 0; --axis) {
      strides[axis] = static_cast<std::int64_t>(stride);
      stride *= static_cast<std::uint64_t>(shape[axis]);
    }
  }

  // The same with other strides, in elements.
  [[nodiscard]] Tensor strided(std::initializer_list<std::int64_t> steps) const {
    if (steps.size() != static_cast<std::size_t>(rank)) {
      throw Error(TW_INVALID_ARGUMENT, "a Tensor has " + std::to_string(steps.size()) +
                                           " strides; expected " + std::to_string(rank));
    }
    Tensor result = *this;
    std::copy(steps.begin(), steps.end(), result.strides);
    return result;
  }
};

// Each member is the field or flag of that name in tw_attention_args. New ones come last.
struct Options {
  bool causal = false;
  std::optional<std::int64_t> window_left;
  std::optional<std::int64_t> window_right;
  std::optional<double> scale;
  std::optional<std::int64_t> q_offset;
  Tensor q_offsets;
  Tensor q_lengths;
  Tensor kv_starts;
  Tensor kv_lengths;
  double softcap = 0;
  Tensor alibi_slopes;
  Tensor sinks;
  Tensor bias;
  Tensor mask;
  double dropout = 0;
  std::uint64_t seed = 0;
  Tensor device_seed;
  bool deterministic = false;
  bool batch_invariant = false;
  bool check_lengths = false;
  Tensor lse;  // An output of the forward pass, and an input of the backward pass.
  std::string backend = "auto";
  Tensor cu_seqlens_q;
  Tensor cu_seqlens_k;
  std::int64_t max_seqlen_q = 0;
  std::int64_t max_seqlen_k = 0;
  Tensor page_table;
  Tensor q_scale;
  Tensor k_scale;
  Tensor v_scale;
};

// Likewise for tw_append_args.
struct AppendOptions {
  bool check_lengths = false;
  Tensor page_table;
  Tensor cu_seqlens;
  std::int64_t max_seqlen = 0;
  Tensor k_scale;
  Tensor v_scale;
};

// Likewise for tw_gradients. The first four are required.
struct Gradients {
  Tensor d_out;
  Tensor d_q;
  Tensor d_k;
  Tensor d_v;
  Tensor d_lse = {};
  Tensor d_bias = {};
  Tensor d_sinks = {};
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

// The C form of a call. It borrows options.backend.
inline tw_attention_args to_args(const Tensor& q, const Tensor& k, const Tensor& v,
                                 const Tensor& out, const Options& options) {
  const auto flag = [](bool set, tw_flag bit) { return set ? static_cast<std::uint64_t>(bit) : 0; };
  tw_attention_args args{};
  args.size = sizeof args;
  args.q = q;
  args.k = k;
  args.v = v;
  args.out = out;
  args.lse = options.lse;
  args.backend = options.backend.c_str();
  args.flags = flag(options.causal, TW_CAUSAL) | flag(options.scale.has_value(), TW_HAS_SCALE) |
               flag(options.window_left.has_value(), TW_HAS_WINDOW_LEFT) |
               flag(options.window_right.has_value(), TW_HAS_WINDOW_RIGHT) |
               flag(options.q_offset.has_value(), TW_HAS_Q_OFFSET) |
               flag(options.deterministic, TW_DETERMINISTIC) |
               flag(options.batch_invariant, TW_BATCH_INVARIANT) |
               flag(options.check_lengths, TW_CHECK_LENGTHS);
  args.scale = options.scale.value_or(0);
  args.window_left = options.window_left.value_or(0);
  args.window_right = options.window_right.value_or(0);
  args.q_offset = options.q_offset.value_or(0);
  args.q_offsets = options.q_offsets;
  args.q_lengths = options.q_lengths;
  args.kv_starts = options.kv_starts;
  args.kv_lengths = options.kv_lengths;
  args.softcap = options.softcap;
  args.alibi_slopes = options.alibi_slopes;
  args.sinks = options.sinks;
  args.bias = options.bias;
  args.mask = options.mask;
  args.dropout = options.dropout;
  args.seed = options.seed;
  args.device_seed = options.device_seed;
  args.cu_seqlens_q = options.cu_seqlens_q;
  args.cu_seqlens_k = options.cu_seqlens_k;
  args.max_seqlen_q = options.max_seqlen_q;
  args.max_seqlen_k = options.max_seqlen_k;
  args.page_table = options.page_table;
  args.q_scale = options.q_scale;
  args.k_scale = options.k_scale;
  args.v_scale = options.v_scale;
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
      : Context(tw_context_options{sizeof(tw_context_options), device, threads, 0}) {}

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
    const tw_attention_args args = to_args(q, k, v, out, options);
    tw_plan result{};
    result.size = sizeof result;
    detail::check(tw_attention_forward_plan(get(), &args, &result));
    return {result.workspace_bytes, result.backend, result.kernel};
  }

  void attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
                 const Options& options = {}, const Launch& launch = {}) const {
    const tw_attention_args args = to_args(q, k, v, out, options);
    detail::check(tw_attention_forward(get(), &args, launch.workspace, launch.workspace_bytes,
                                       launch.stream));
  }

  [[nodiscard]] Plan plan_backward(const Tensor& q, const Tensor& k, const Tensor& v,
                                   const Tensor& out, const Gradients& gradients,
                                   const Options& options) const {
    const tw_attention_args args = to_args(q, k, v, out, options);
    const tw_gradients wanted = to_args(gradients);
    tw_plan result{};
    result.size = sizeof result;
    detail::check(tw_attention_backward_plan(get(), &args, &wanted, &result));
    return {result.workspace_bytes, result.backend, result.kernel};
  }

  // `out` and `options`, with options.lse, are those of the forward call.
  void attention_backward(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
                          const Gradients& gradients, const Options& options,
                          const Launch& launch = {}) const {
    const tw_attention_args args = to_args(q, k, v, out, options);
    const tw_gradients wanted = to_args(gradients);
    detail::check(tw_attention_backward(get(), &args, &wanted, launch.workspace,
                                        launch.workspace_bytes, launch.stream));
  }

  // Makes k and v the last keys and values of each sequence. kv_lengths already counts them.
  void cache_append(const Tensor& k, const Tensor& v, const Tensor& k_cache, const Tensor& v_cache,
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
    detail::check(tw_cache_append(get(), &args, stream));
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
