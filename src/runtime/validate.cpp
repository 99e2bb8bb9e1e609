#include "runtime/validate.hpp"

#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "core/error.hpp"
#include "runtime/tensor.hpp"

namespace tw {
namespace {

using enum DType;

constexpr auto kBatch = &View::batch_stride;
constexpr auto kHead = &View::head_stride;
constexpr auto kRow = &View::row_stride;
constexpr auto kColumn = &View::column_stride;

constexpr std::uint64_t kKnownFlags = (std::uint64_t{TW_CHECK_LENGTHS} << 1) - 1;

std::array<Argument, 2> outputs_of(const tw_attention_args& args) {
  return {{{"out", args.out}, {"lse", args.lse}}};
}

std::array<Argument, 12> inputs_of(const tw_attention_args& args) {
  return {{{"q", args.q},
           {"k", args.k},
           {"v", args.v},
           {"q_offsets", args.q_offsets},
           {"q_lengths", args.q_lengths},
           {"kv_starts", args.kv_starts},
           {"kv_lengths", args.kv_lengths},
           {"alibi_slopes", args.alibi_slopes},
           {"sinks", args.sinks},
           {"bias", args.bias},
           {"mask", args.mask},
           {"device_seed", args.device_seed}}};
}

void refuse_unimplemented(const tw_attention_args& args) {
  const auto refuse_if = [](bool given, const char* name, const char* feature) {
    if (given) throw Fault(Failure::kUnsupported, text(name, ": no backend takes ", feature));
  };
  const auto given = [](const tw_tensor& t) { return t.dtype != TW_ABSENT || t.data != nullptr; };
  refuse_if(given(args.cu_seqlens_q), "cu_seqlens_q", "packed sequences");
  refuse_if(given(args.cu_seqlens_k), "cu_seqlens_k", "packed sequences");
  refuse_if(args.max_seqlen_q != 0, "max_seqlen_q", "packed sequences");
  refuse_if(args.max_seqlen_k != 0, "max_seqlen_k", "packed sequences");
  refuse_if(given(args.page_table), "page_table", "paged caches");
  refuse_if(args.q.dtype == TW_FLOAT8_E4M3, "q", "float8_e4m3");
  refuse_if(args.k.dtype == TW_FLOAT8_E4M3, "k", "float8_e4m3");
  refuse_if(args.v.dtype == TW_FLOAT8_E4M3, "v", "float8_e4m3");
  refuse_if(given(args.q_scale), "q_scale", "fp8 scales");
  refuse_if(given(args.k_scale), "k_scale", "fp8 scales");
  refuse_if(given(args.v_scale), "v_scale", "fp8 scales");
}

// A value without its flag would be ignored, and that is always a mistake.
template <class T>
bool has(const tw_attention_args& args, tw_flag flag, const char* flag_name, T value,
         const char* name) {
  const bool flagged = (args.flags & flag) != 0;
  if (!flagged && value != 0) reject(name, " is ", value, " but flags lack ", flag_name);
  return flagged;
}

void read_operands(const tw_attention_args& args, Problem& problem) {
  const Argument q{"q", args.q};
  const Argument k{"k", args.k};
  const Argument v{"v", args.v};
  const auto [out, lse] = outputs_of(args);

  q.expect_type({kFloat16, kBFloat16, kFloat32, kFloat64});
  k.expect_type({q.type()});
  v.expect_type({q.type()});
  out.expect_type({q.type(), kFloat32});
  q.expect_rank(4, "(B, Sq, H, D)");
  k.expect_rank(4, "(B, Sk, Hk, D)");
  v.expect_rank(4, "(B, Sk, Hk, Dv)");

  const int batch = problem.batch = q.extent(0);
  const int queries = problem.queries = q.extent(1);
  const int heads = problem.heads = q.extent(2);
  const int head_size = problem.head_size = q.extent(3);
  const int keys = problem.keys = k.extent(1);
  const int kv_heads = problem.kv_heads = k.extent(2);
  const int value_size = problem.value_size = v.extent(3);
  if (heads == 0) reject("q has 0 heads; expected at least 1");
  if (head_size == 0) reject("q has head size 0; expected at least 1");
  if (value_size == 0) reject("v has head size 0; expected at least 1");
  if (kv_heads == 0 || heads % kv_heads != 0) {
    reject("k has ", kv_heads, " heads; expected a divisor of q's ", heads);
  }
  k.expect_shape({batch, keys, kv_heads, head_size}, "(B, Sk, Hk, D)");
  v.expect_shape({batch, keys, kv_heads, value_size}, "(B, Sk, Hk, Dv)");
  out.expect_shape({batch, queries, heads, value_size}, "(B, Sq, H, Dv)");
  if (lse.given()) {
    lse.expect_type({q.type() == kFloat64 ? kFloat64 : kFloat32});
    lse.expect_shape({batch, heads, queries}, "(B, H, Sq)");
  }

  problem.type = q.type();
  problem.out_type = out.type();
  problem.q = q.view({kBatch, kRow, kHead, kColumn});
  problem.k = k.view({kBatch, kRow, kHead, kColumn});
  problem.v = v.view({kBatch, kRow, kHead, kColumn});
  problem.out = out.view({kBatch, kRow, kHead, kColumn});
  problem.lse = lse.view({kBatch, kHead, kRow});
}

void read_visibility(const tw_attention_args& args, Problem& problem) {
  const auto side = [&](tw_flag flag, const char* flag_name, std::int64_t keys, const char* name) {
    if (!has(args, flag, flag_name, keys, name)) return kUnbounded;
    if (keys < 0) reject(name, " is ", keys, "; expected 0 or more");
    return smaller(keys, kUnbounded);
  };
  problem.window_left =
      side(TW_HAS_WINDOW_LEFT, "TW_HAS_WINDOW_LEFT", args.window_left, "window_left");
  problem.window_right =
      side(TW_HAS_WINDOW_RIGHT, "TW_HAS_WINDOW_RIGHT", args.window_right, "window_right");
  if ((args.flags & TW_CAUSAL) != 0) problem.window_right = 0;

  problem.has_q_offset = has(args, TW_HAS_Q_OFFSET, "TW_HAS_Q_OFFSET", args.q_offset, "q_offset");
  problem.q_offset = static_cast<int>(args.q_offset);
  if (problem.q_offset != args.q_offset) {
    reject("q_offset is ", args.q_offset, "; expected a value that fits in int32");
  }
  if (problem.has_q_offset && args.q_offsets.dtype != TW_ABSENT) {
    reject("q_offset and q_offsets are both given; expected at most one");
  }

  const auto per_sequence = [&](const Argument& argument) {
    if (argument.given()) {
      argument.expect_type({kInt32});
      argument.expect_shape({problem.batch}, "(B)");
    }
    return argument.view({kBatch});
  };
  problem.q_offsets = per_sequence({"q_offsets", args.q_offsets});
  problem.q_lengths = per_sequence({"q_lengths", args.q_lengths});
  problem.kv_starts = per_sequence({"kv_starts", args.kv_starts});
  problem.kv_lengths = per_sequence({"kv_lengths", args.kv_lengths});
}

void read_score_options(const tw_attention_args& args, Problem& problem) {
  constexpr double kLargest = std::numeric_limits<float>::max();
  constexpr double kSmallest = std::numeric_limits<float>::min();
  problem.scale = has(args, TW_HAS_SCALE, "TW_HAS_SCALE", args.scale, "scale")
                      ? args.scale
                      : 1 / std::sqrt(problem.head_size);
  if (!(std::abs(problem.scale) <= kLargest)) {
    reject("scale is ", args.scale, "; expected a finite float32 value");
  }
  problem.softcap = args.softcap;
  if (args.softcap != 0 && !(args.softcap >= kSmallest && args.softcap <= kLargest &&
                             std::abs(problem.scale) / args.softcap <= kLargest)) {
    reject("softcap is ", args.softcap, "; expected a positive, finite float32 value");
  }

  if (const Argument slopes{"alibi_slopes", args.alibi_slopes}; slopes.given()) {
    slopes.expect_type({kFloat32});
    if (slopes.rank() == 2) {
      slopes.expect_shape({problem.batch, problem.heads}, "(H) or (B, H)");
    } else {
      slopes.expect_shape({problem.heads}, "(B, H) or (H)");
    }
    problem.alibi_slopes = slopes.view({kBatch, kHead});
  }
  if (const Argument sinks{"sinks", args.sinks}; sinks.given()) {
    sinks.expect_type({kFloat32});
    sinks.expect_shape({problem.heads}, "(H)");
    problem.sinks = sinks.view({kHead});
  }

  const auto per_score = [&](const Argument& argument, std::initializer_list<DType> types) {
    if (!argument.given()) return View{};
    argument.expect_type(types);
    argument.expect_broadcast_to({problem.batch, problem.heads, problem.queries, problem.keys});
    return problem.keys == 0 ? View{} : argument.view({kBatch, kHead, kRow, kColumn});
  };
  problem.bias = per_score({"bias", args.bias}, {problem.type, kFloat32});
  problem.bias_type = problem.bias ? static_cast<DType>(args.bias.dtype) : kAbsent;
  problem.mask = per_score({"mask", args.mask}, {kBool});
}

void read_dropout(const tw_attention_args& args, Problem& problem) {
  if (!(args.dropout >= 0 && args.dropout < 1)) {
    reject("dropout is ", args.dropout, "; expected at least 0 and less than 1");
  }
  if (const Argument seed{"device_seed", args.device_seed}; seed.given()) {
    seed.expect_type({kInt64});
    if (seed.rank() != 0) seed.expect_shape({1}, "one element");
  }
  problem.dropout = {static_cast<std::uint32_t>(std::ldexp(args.dropout, 32)),
                     1 / (1 - args.dropout), args.seed,
                     static_cast<const std::uint64_t*>(args.device_seed.data)};
}

}  // namespace

Problem validate(const tw_attention_args& args, const Device& device, bool needs_data) {
  if ((args.flags & ~kKnownFlags) != 0) {
    reject("flags has the unknown bits 0x", std::hex, args.flags & ~kKnownFlags);
  }
  refuse_unimplemented(args);
  const auto inputs = inputs_of(args);
  const auto outputs = outputs_of(args);
  const tw_device home{static_cast<std::int32_t>(device.type), device.index};
  for (const Argument& input : inputs) input.check_well_formed(home, needs_data);
  for (const Argument& output : outputs) output.check_well_formed(home, needs_data);

  Problem problem;
  read_operands(args, problem);
  read_visibility(args, problem);
  read_score_options(args, problem);
  read_dropout(args, problem);
  problem.batch_invariant = (args.flags & TW_BATCH_INVARIANT) != 0;

  for (const Argument& output : outputs) {
    output.expect_distinct_elements();
    for (const Argument& input : inputs) output.expect_apart_from(input);
  }
  outputs[1].expect_apart_from(outputs[0]);
  return problem;
}

void check_lengths(const Problem& problem, const Platform& platform, const Launch& launch) {
  const auto read = [&](const View& view) {
    std::vector<int> values(view ? problem.batch : 0);
    const std::size_t run = view.batch_stride == 1 ? values.size() : 1;
    for (std::size_t b = 0; b < values.size(); b += run) {
      platform.read(launch.device, launch.stream, view.at<int>(static_cast<int>(b)), &values[b],
                    run * sizeof(int));
    }
    return values;
  };
  const auto expect_up_to = [](const char* name, const std::vector<int>& values, auto limit_of) {
    for (std::size_t b = 0; b < values.size(); ++b) {
      if (values[b] < 0 || values[b] > limit_of(b)) {
        reject(name, "[", b, "] is ", values[b], "; expected 0 to ", limit_of(b));
      }
    }
  };
  const std::vector<int> kv_lengths = read(problem.kv_lengths);
  expect_up_to("q_lengths", read(problem.q_lengths), [&](auto) { return problem.queries; });
  expect_up_to("kv_lengths", kv_lengths, [&](auto) { return problem.keys; });
  expect_up_to("kv_starts", read(problem.kv_starts),
               [&](auto b) { return kv_lengths.empty() ? problem.keys : kv_lengths[b]; });
}

void check_workspace(const tw_attention_args& args, const Plan& plan, void* workspace,
                     std::size_t workspace_bytes) {
  if (plan.workspace_bytes == 0) return;
  if (workspace == nullptr || workspace_bytes < plan.workspace_bytes) {
    throw Fault(Failure::kWorkspaceTooSmall,
                text("workspace has ", workspace == nullptr ? 0 : workspace_bytes,
                     " bytes; expected ", plan.workspace_bytes));
  }
  if (const auto excess = reinterpret_cast<std::uintptr_t>(workspace) % 16) {
    reject("workspace starts ", excess, " bytes past a 16-byte boundary; expected 0");
  }
  const tw_tensor bytes{
      workspace, {}, TW_BOOL, 1, {static_cast<std::int64_t>(plan.workspace_bytes)}, {1}};
  const Argument scratch{"workspace", bytes};
  for (const Argument& input : inputs_of(args)) scratch.expect_apart_from(input);
  for (const Argument& output : outputs_of(args)) scratch.expect_apart_from(output);
}

}  // namespace tw
