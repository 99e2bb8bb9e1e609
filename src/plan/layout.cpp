#include "plan/layout.hpp"

#include <cstdint>
#include <utility>

#include "plan/error.hpp"

namespace tw {
namespace {

// Calls visit(name, view, type) for each tensor that has a head-size axis.
template <class AnyProblem, class Visit>
void for_each_operand(AnyProblem& problem, Visit visit) {
  visit("q", problem.q, problem.type);
  visit("k", problem.k, problem.kv_type);
  visit("v", problem.v, problem.kv_type);
  visit("out", problem.out, problem.out_type);
  if (problem.pass == Pass::kForward) return;
  visit("d_out", problem.d.out, problem.type);
  visit("d_q", problem.d.q, problem.d.type);
  visit("d_k", problem.d.k, problem.d.type);
  visit("d_v", problem.d.v, problem.d.type);
}

std::optional<Refusal> refuse_rows(const LayoutRule& rule, const char* name, const View& view,
                                   DType type) {
  const int alignment = rule.row_alignment;
  if (alignment == 0) return std::nullopt;
  if (view.column_stride != 1) {
    return Refusal{text(name, " has stride ", view.column_stride, " on its last axis; needs 1")};
  }
  if (const auto excess = reinterpret_cast<std::uintptr_t>(view.data) % alignment) {
    return Refusal{text(name, " starts ", excess, " bytes past a ", alignment, "-byte boundary")};
  }
  for (const std::int64_t stride : {view.batch_stride, view.head_stride, view.row_stride}) {
    if (const std::int64_t bytes = stride * bytes_of(type); bytes < 0 || bytes % alignment != 0) {
      return Refusal{text(name, " has a stride of ", bytes,
                          " bytes; needs a non-negative multiple of ", alignment)};
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<Refusal> refuse_layout(const LayoutRule& rule, const Problem& problem) {
  for (const auto& [name, size] : {std::pair{"q", problem.head_size}, {"v", problem.value_size}}) {
    if (size % rule.head_size_multiple == 0 && size <= rule.largest_head_size) continue;
    const std::string expected =
        rule.head_size_multiple == 1
            ? "the limit is "
            : text("needs a multiple of ", rule.head_size_multiple, " up to ");
    return Refusal{text(name, " has head size ", size, "; ", expected, rule.largest_head_size)};
  }
  std::optional<Refusal> first;
  for_each_operand(problem, [&](const char* name, const View& view, DType type) {
    if (!first) first = refuse_rows(rule, name, view, type);
  });
  return first;
}

int head_size_multiple(const LayoutRule& rule, const Problem& problem) {
  if (problem.is_paged()) return rule.head_size_multiple;
  return larger(rule.head_size_multiple, rule.row_alignment / bytes_of(problem.kv_type));
}

Problem conformed_to(const LayoutRule& rule, const Problem& problem) {
  Problem copied = problem;
  for_each_operand(copied, [](const char*, View& view, DType) { view = {.column_stride = 1}; });
  if (problem.is_paged()) {
    copied.k = problem.k;
    copied.v = problem.v;
    return copied;
  }
  const int multiple = head_size_multiple(rule, problem);
  for (int* size : {&copied.head_size, &copied.value_size})
    *size = ceil_div(*size, multiple) * multiple;
  return copied;
}

}  // namespace tw
