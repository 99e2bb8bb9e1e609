#include "runtime/validate.hpp"

#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "plan/error.hpp"
#include "runtime/block_mask.hpp"
#include "runtime/operands.hpp"
#include "runtime/options.hpp"

namespace tw {
namespace {

using enum DType;

// The tensors that a call was given.
struct Tensors {
  std::vector<Argument> inputs;
  std::vector<Argument> outputs;
};

Tensors tensors_of(const Request& request) {
  const auto& [pass, args, gradients] = request;
  Tensors tensors;
  tensors.inputs.reserve(8);
  tensors.outputs.reserve(5);
  const auto add = [](std::vector<Argument>& list, std::initializer_list<Argument> arguments) {
    for (const Argument& argument : arguments) {
      if (!argument.blank()) list.push_back(argument);
    }
  };
  add(tensors.inputs, {{"q", args.q}, {"k", args.k}, {"v", args.v}});
  append_option_tensors(args, tensors.inputs);
  add(tensors.inputs, {{"d_out", gradients.d_out}, {"d_lse", gradients.d_lse}});
  add(pass == Pass::kForward ? tensors.outputs : tensors.inputs,
      {{"out", args.out}, {"lse", args.lse}});
  add(tensors.outputs, {{"d_q", gradients.d_q},
                        {"d_k", gradients.d_k},
                        {"d_v", gradients.d_v},
                        {"d_bias", gradients.d_bias},
                        {"d_sinks", gradients.d_sinks}});
  return tensors;
}

bool has(const tw_attention_args& args, tw_flag flag) { return (args.flags & flag) != 0; }

void read_visibility(const tw_attention_args& args, Problem& problem) {
  const auto side = [&](tw_flag flag, std::int64_t keys, const char* name) {
    if (!has(args, flag)) return kUnbounded;
    if (keys < 0) reject(name, " is ", keys, "; expected 0 or more");
    return smaller(keys, kUnbounded);
  };
  problem.window_left = side(TW_HAS_WINDOW_LEFT, args.window_left, "window_left");
  problem.window_right = side(TW_HAS_WINDOW_RIGHT, args.window_right, "window_right");
  if (has(args, TW_CAUSAL)) problem.window_right = 0;

  problem.has_q_offset = has(args, TW_HAS_Q_OFFSET);
  problem.q_offset = static_cast<int>(args.q_offset);
  if (problem.q_offset != args.q_offset) {
    reject("q_offset is ", args.q_offset, "; expected a value that fits in int32");
  }
  if (problem.has_q_offset && args.q_offsets.dtype != TW_ABSENT) {
    reject("q_offset and q_offsets are both given; expected at most one");
  }

  const auto per_sequence = [&](const Argument& argument) {
    if (argument.given()) argument.expect_shape({problem.batch}, "(B)");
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
  problem.scale = has(args, TW_HAS_SCALE) ? args.scale : 1 / std::sqrt(problem.head_size);
  if (!(std::abs(problem.scale) <= kLargest)) {
    reject("scale is ", args.scale, "; expected a finite float32 value");
  }
  problem.softcap = args.softcap;
  if (args.softcap != 0 && !(args.softcap >= kSmallest && args.softcap <= kLargest &&
                             std::abs(problem.scale) / args.softcap <= kLargest)) {
    reject("softcap is ", args.softcap, "; expected a positive, finite float32 value");
  }

  if (const Argument slopes{"alibi_slopes", args.alibi_slopes}; slopes.given()) {
    if (slopes.rank() == 2) {
      slopes.expect_shape({problem.batch, problem.heads}, "(H) or (B, H)");
    } else {
      slopes.expect_shape({problem.heads}, "(B, H) or (H)");
    }
    problem.alibi_slopes = slopes.view({kBatch, kHead});
  }
  if (const Argument sinks{"sinks", args.sinks}; sinks.given()) {
    sinks.expect_shape({problem.heads}, "(H)");
    problem.sinks = sinks.view({kHead});
  }

  const auto per_score = [&](const Argument& argument) {
    if (!argument.given()) return View{};
    if (problem.is_packed()) reject(argument.name(), " is given; expected none in a packed batch");
    argument.expect_broadcast_to({problem.batch, problem.heads, problem.queries, problem.keys},
                                 "(B, H, Sq, Sk)");
    return problem.keys == 0 ? View{} : argument.view({kBatch, kHead, kRow, kColumn});
  };
  const Argument bias{"bias", args.bias};
  if (bias.given())
    bias.expect_type({problem.type == kFloat8E4M3 ? kBFloat16 : problem.type, kFloat32});
  problem.bias = per_score(bias);
  problem.bias_type = bias.type();
  problem.mask = per_score({"mask", args.mask});
}

void read_dropout(const tw_attention_args& args, Problem& problem) {
  if (!(args.dropout >= 0 && args.dropout < 1)) {
    reject("dropout is ", args.dropout, "; expected at least 0 and less than 1");
  }
  if (const Argument seed{"device_seed", args.device_seed}; seed.given() && seed.rank() != 0)
    seed.expect_shape({1}, "one element");
  problem.dropout = {static_cast<std::uint32_t>(std::ldexp(args.dropout, 32)),
                     1 / (1 - args.dropout), args.seed,
                     static_cast<const std::uint64_t*>(args.device_seed.data)};
}

void read_top_k(const tw_attention_args& args, Problem& problem) {
  const Argument indices{"indices", args.indices};
  if (!indices.given()) return;
  if (problem.pass == Pass::kBackward)
    throw Fault(Failure::kUnsupported,
                "indices is given, and top-k attention has no backward pass");
  for (const Argument other : {Argument{"alibi_slopes", args.alibi_slopes},
                               {"bias", args.bias},
                               {"mask", args.mask},
                               {"block_mask", args.block_mask},
                               {"tree_mask", args.tree_mask}}) {
    if (other.given()) reject(other.name(), " is given with indices; expected only one");
  }
  if (args.dropout != 0) reject("dropout is ", args.dropout, " with indices; expected 0");

  const Argument q{"q", args.q};
  const bool is_packed = q.rank() == 3;
  const bool has_heads = indices.rank() == q.rank();
  const char* axes = is_packed ? "(Tq, K) or (Tq, Hk, K)" : "(B, Sq, K) or (B, Sq, Hk, K)";
  if (!has_heads) indices.expect_rank(q.rank() - 1, axes);
  const int slots = indices.extent(indices.rank() - 1);
  const int first = q.extent(0);
  if (is_packed && has_heads) {
    indices.expect_shape({first, problem.kv_heads, slots}, axes);
  } else if (is_packed) {
    indices.expect_shape({first, slots}, axes);
  } else if (has_heads) {
    indices.expect_shape({first, q.extent(1), problem.kv_heads, slots}, axes);
  } else {
    indices.expect_shape({first, q.extent(1), slots}, axes);
  }
  if (std::int64_t{problem.queries} * (problem.group_size() + 128) > kMaxLength)
    reject("q has ", problem.queries, " queries of ", problem.heads,
           " heads; too many for indices");
  problem.top_k = {has_heads ? indices.view({kBatch, kRow, kHead, kColumn})
                             : indices.view({kBatch, kRow, kColumn}),
                   slots, true};
}

void read_gradients(const tw_attention_args& args, const tw_gradients& gradients,
                    Problem& problem) {
  // The gradient, checked against the tensor that it is named for.
  const auto like = [](const Argument& gradient, const Argument& tensor,
                       std::initializer_list<DType> types) {
    if (!tensor.given()) reject(gradient.name(), " is given but ", tensor.name(), " is absent");
    gradient.expect_type(types);
    gradient.expect_shape_of(tensor);
    return gradient;
  };
  Gradients& d = problem.d;
  d.out = rows_view(like({"d_out", gradients.d_out}, {"out", args.out}, {problem.type}));
  const Argument d_q = like({"d_q", gradients.d_q}, {"q", args.q}, {problem.type, kFloat32});
  d.type = d_q.type();
  d.q = rows_view(d_q);
  d.k = rows_view(like({"d_k", gradients.d_k}, {"k", args.k}, {d.type}));
  d.v = rows_view(like({"d_v", gradients.d_v}, {"v", args.v}, {d.type}));
  if (const Argument d_lse{"d_lse", gradients.d_lse}; d_lse.given()) {
    const Argument lse{"lse", args.lse};
    d.lse = like(d_lse, lse, {lse.type()}).view({kBatch, kHead, kRow});
  }
  if (const Argument d_sinks{"d_sinks", gradients.d_sinks}; d_sinks.given())
    d.sinks = like(d_sinks, {"sinks", args.sinks}, {kFloat32}).view({kHead});
  if (const Argument d_bias{"d_bias", gradients.d_bias}; d_bias.given()) {
    const Argument bias{"bias", args.bias};
    d.bias = like(d_bias, bias, {bias.type()}).view({kBatch, kHead, kRow, kColumn});
    const auto from_last = [&](int axis) {
      return axis <= bias.rank() ? bias.extent(bias.rank() - axis) : 1;
    };
    d.bias_shape = {from_last(4), from_last(3), from_last(2), from_last(1)};
  }
}

}  // namespace

Problem validate(const Request& request, const Device& device, bool needs_data) {
  const tw_attention_args& args = request.args;
  check_flags(args);
  const auto [inputs, outputs] = tensors_of(request);
  const tw_device home{static_cast<std::int32_t>(device.type), device.index};
  for (const Argument& input : inputs) input.check_well_formed(home, needs_data);
  for (const Argument& output : outputs) output.check_well_formed(home, needs_data);
  check_option_dtypes(args);

  Problem problem{.pass = request.pass};
  read_operands(args, problem);
  read_visibility(args, problem);
  read_score_options(args, problem);
  read_block_masks(args, problem);
  read_dropout(args, problem);
  read_top_k(args, problem);
  if (request.pass == Pass::kBackward) read_gradients(args, request.gradients, problem);
  problem.batch_invariant = has(args, TW_BATCH_INVARIANT);
  // Atomic adds in an arbitrary order would break batch invariance too.
  problem.deterministic = has(args, TW_DETERMINISTIC) || problem.batch_invariant;

  expect_no_overlap(inputs, outputs);
  return problem;
}

void check_workspace(const Request& request, const Plan& plan, void* workspace,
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
  const auto [inputs, outputs] = tensors_of(request);
  for (const Argument& input : inputs) scratch.expect_apart_from(input);
  for (const Argument& output : outputs) scratch.expect_apart_from(output);
}

}  // namespace tw
