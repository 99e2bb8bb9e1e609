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
#include <iterator>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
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

// A std::mdspan, or that of its reference implementation. A Kokkos View has traits of its own.
template <class T, class = void>
inline constexpr bool kHasMemorySpace = false;
template <class T>
inline constexpr bool kHasMemorySpace<T, std::void_t<typename T::memory_space>> = true;
template <class T, class = typename T::mapping_type, class = typename T::accessor_type>
using IfMdspan = std::enable_if_t<!kHasMemorySpace<T>>;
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

// To let an array type stand wherever a Tensor does, specialise this with a function
// `static tw_tensor describe(const Array&)`. kokkos.hpp does so for Views.
template <class Array, class = void>
struct ArrayTraits {};

// An mdspan is taken to be on the CPU: see Tensor::on.
template <class Span>
struct ArrayTraits<Span, detail::IfMdspan<Span>> {
  static tw_tensor describe(const Span& span) {
    using Element = typename Span::value_type;
    static_assert(dtype_of<Element> != TW_ABSENT, "specialise tilewise::dtype_of for this type");
    static_assert(Span::rank() <= TW_MAX_RANK, "a Tensor has at most four axes");
    tw_tensor tensor{
        const_cast<Element*>(span.data_handle()), cpu(), dtype_of<Element>, Span::rank(), {}, {}};
    for (int axis = 0; axis < tensor.rank; ++axis) {
      tensor.shape[axis] = static_cast<std::int64_t>(span.extent(axis));
      tensor.strides[axis] = static_cast<std::int64_t>(span.stride(axis));
    }
    return tensor;
  }
};

// A shape: a braced list, or any range of integers.
class Extents {
 public:
  Extents(std::initializer_list<std::int64_t> list) { assign(list); }

  template <class Range, class = decltype(std::begin(std::declval<const Range&>()))>
  Extents(const Range& range) {
    assign(range);
  }  // NOLINT(google-explicit-constructor)

 private:
  friend class Tensor;

  template <class Range>
  void assign(const Range& range) {
    for (const auto& extent : range) {
      if (rank_ < TW_MAX_RANK) shape_[rank_] = static_cast<std::int64_t>(extent);
      ++rank_;
    }
    if (rank_ > TW_MAX_RANK) {
      throw Error(TW_INVALID_ARGUMENT,
                  "a Tensor has " + std::to_string(rank_) + " axes; expected at most 4");
    }
  }

  std::int32_t rank_ = 0;
  std::int64_t shape_[TW_MAX_RANK]{};
};

// A borrowed view. A default one is an optional argument that is not given.
class Tensor : public tw_tensor {
 public:
  Tensor() : tw_tensor{} {}
  Tensor(const tw_tensor& tensor) : tw_tensor(tensor) {}  // NOLINT(google-explicit-constructor)

  template <class Array, class = decltype(&ArrayTraits<Array>::describe)>
  Tensor(const Array& array)  // NOLINT(google-explicit-constructor)
      : tw_tensor(ArrayTraits<Array>::describe(array)) {}

  // These are dense, with the last axis fastest.
  Tensor(const void* elements, tw_dtype type, const Extents& extents, Device home = cpu())
      : tw_tensor(tw_dense(elements, home, type, extents.rank_, extents.shape_)) {}

  template <class T>
  Tensor(T* elements, const Extents& extents, Device home = cpu())
      : Tensor(elements, dtype_of<std::remove_const_t<T>>, extents, home) {
    static_assert(dtype_of<std::remove_const_t<T>> != TW_ABSENT,
                  "specialise tilewise::dtype_of for this type");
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

  // The same, said to be in another device's memory.
  [[nodiscard]] Tensor on(Device home) const {
    Tensor result = *this;
    result.device = home;
    return result;
  }
};

// A Tensor that a call writes. Making one from a pointer to const still compiles, with a warning.
class Output : public Tensor {
 public:
  Output() = default;

  // NOLINTNEXTLINE(modernize-use-constraints): this header is C++17.
  template <class Source, class = std::enable_if_t<std::is_convertible_v<const Source&, Tensor>>>
  Output(const Source& source) : Tensor(source) {}  // NOLINT(google-explicit-constructor)

  Output(void* elements, tw_dtype type, const Extents& extents, Device home = cpu())
      : Tensor(elements, type, extents, home) {}

  template <class T>
  Output(T* elements, const Extents& extents, Device home = cpu())
      : Tensor(elements, extents, home) {}

  template <class T>
  [[deprecated("this output is const, and will be overwritten")]] Output(const T* elements,
                                                                         const Extents& extents,
                                                                         Device home = cpu())
      : Tensor(elements, extents, home) {}
};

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
    return {stream, memory_.get(), size()};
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
    const tw_attention_args args = to_args(q, k, v, out, options);
    tw_plan result{};
    result.size = sizeof result;
    detail::check(tw_attention_forward_plan(get(), &args, &result));
    return {result.workspace_bytes, result.backend, result.kernel};
  }

  // A call that needs a workspace and is lent none allocates one for its own duration.
  void attention(const Tensor& q, const Tensor& k, const Tensor& v, const Output& out,
                 const Options& options = {}, const Launch& launch = {}) const {
    const tw_attention_args args = to_args(q, k, v, out, options);
    run(
        launch, [&] { return plan(q, k, v, out, options); },
        [&](const Launch& with) {
          return tw_attention_forward(get(), &args, with.workspace, with.workspace_bytes,
                                      with.stream);
        });
  }

  void attention(const Tensor& q, const Tensor& k, const Tensor& v, const Output& out,
                 const Options& options, Workspace& workspace, void* stream = nullptr) const {
    const std::size_t bytes = plan(q, k, v, out, options).workspace_bytes;
    attention(q, k, v, out, options, workspace.reserve(handle_, bytes, stream));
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
    run(
        launch, [&] { return plan_backward(q, k, v, out, gradients, options); },
        [&](const Launch& with) {
          return tw_attention_backward(get(), &args, &wanted, with.workspace, with.workspace_bytes,
                                       with.stream);
        });
  }

  void attention_backward(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
                          const Gradients& gradients, const Options& options, Workspace& workspace,
                          void* stream = nullptr) const {
    const std::size_t bytes = plan_backward(q, k, v, out, gradients, options).workspace_bytes;
    attention_backward(q, k, v, out, gradients, options, workspace.reserve(handle_, bytes, stream));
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
  template <class MakePlan, class Call>
  void run(const Launch& launch, MakePlan make_plan, Call call) const {
    const tw_status status = call(launch);
    if (status != TW_WORKSPACE_TOO_SMALL || launch.workspace != nullptr)
      return detail::check(status);
    Workspace own;
    detail::check(call(own.reserve(handle_, make_plan().workspace_bytes, launch.stream)));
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
