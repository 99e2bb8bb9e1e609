#include "runtime/options.hpp"

#include <array>
#include <cstddef>
#include <type_traits>
#include <utility>

#include "plan/error.hpp"

// Stands in for the kinds of row that a use of the table has nothing to do with.
#define TW_SKIP(...)

namespace tw {
namespace {

#define TW_FIELD(name, type, bit, dtype) \
  tw_option{#name, #type, offsetof(tw_attention_args, name), bit, dtype},
#define TW_FLAG(name, bit) tw_option{#name, "bool", 0, bit, TW_ABSENT},
#define TW_NUMBER(name, type) TW_FIELD(name, type, 0, TW_ABSENT)
#define TW_OPTIONAL(name, type, bit) TW_FIELD(name, type, bit, TW_ABSENT)
#define TW_TENSOR(name, dtype) TW_FIELD(name, tw_tensor, 0, dtype)
#define TW_STRING(name, default_value) TW_FIELD(name, const char*, 0, TW_ABSENT)
constexpr std::array kOptions{
    TW_ATTENTION_OPTIONS(TW_FLAG, TW_NUMBER, TW_OPTIONAL, TW_TENSOR, TW_STRING)};

// A row that disagrees with the struct, or a field that has no row, does not compile.
#define TW_SAME_TYPE(name, type, ...) \
  static_assert(std::is_same_v<decltype(tw_attention_args::name), type>);
#define TW_SAME_NUMBER_TYPE(name, type) TW_SAME_TYPE(name, type, 0)
TW_ATTENTION_OPTIONS(TW_SKIP, TW_SAME_NUMBER_TYPE, TW_SAME_TYPE, TW_SKIP, TW_SKIP)

// NOLINTNEXTLINE(bugprone-macro-parentheses): each expansion is one term of a sum.
#define TW_BYTES(name, ...) +sizeof(tw_attention_args::name)
constexpr std::size_t kRequiredBytes =
    offsetof(tw_attention_args, lse) + sizeof(tw_attention_args::flags);
static_assert(kRequiredBytes TW_ATTENTION_OPTIONS(TW_SKIP, TW_BYTES, TW_BYTES, TW_BYTES,
                                                  TW_BYTES) == sizeof(tw_attention_args),
              "every field of tw_attention_args needs a row in TW_ATTENTION_OPTIONS");

constexpr std::uint64_t kKnownFlags = [] {
  std::uint64_t flags = 0;
  for (const tw_option& option : kOptions) flags |= option.flag;
  return flags;
}();

struct TensorOption {
  const char* name;
  tw_tensor tw_attention_args::* field;
  tw_dtype dtype;
};

#define TW_TENSOR_OPTION(name, dtype) TensorOption{#name, &tw_attention_args::name, dtype},
constexpr std::array kTensorOptions{
    TW_ATTENTION_OPTIONS(TW_SKIP, TW_SKIP, TW_SKIP, TW_TENSOR_OPTION, TW_SKIP)};

}  // namespace

void check_flags(const tw_attention_args& args) {
  if (const std::uint64_t unknown = args.flags & ~kKnownFlags)
    reject("flags has the unknown bits 0x", std::hex, unknown);
  // A value without its flag would be ignored, and that is always a mistake.
  const auto expect_flag = [&](const char* name, auto value, const char* flag_name, tw_flag flag) {
    if (value != 0 && (args.flags & flag) == 0)
      reject(name, " is ", value, " but flags lack ", flag_name);
  };
#define TW_EXPECT_FLAG(name, type, bit) expect_flag(#name, args.name, #bit, bit);
  TW_ATTENTION_OPTIONS(TW_SKIP, TW_SKIP, TW_EXPECT_FLAG, TW_SKIP, TW_SKIP)
}

void append_option_tensors(const tw_attention_args& args, std::vector<Argument>& tensors) {
  for (const TensorOption& option : kTensorOptions) {
    const Argument tensor{option.name, args.*option.field};
    if (!tensor.blank() && option.field != &tw_attention_args::lse) tensors.push_back(tensor);
  }
}

void check_option_dtypes(const tw_attention_args& args) {
  for (const TensorOption& option : kTensorOptions) {
    const Argument tensor{option.name, args.*option.field};
    if (tensor.given() && option.dtype != TW_ABSENT)
      tensor.expect_type({static_cast<DType>(option.dtype)});
  }
}

}  // namespace tw

const tw_option* tw_attention_option(std::int32_t index) {
  return index >= 0 && std::cmp_less(index, tw::kOptions.size()) ? &tw::kOptions[index] : nullptr;
}
