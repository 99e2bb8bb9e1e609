// What a backend asks of the head sizes, and of the way that rows lie in memory.
#pragma once

#include <optional>

#include "core/problem.hpp"
#include "plan/refusal.hpp"

namespace tw {

struct LayoutRule {
  int largest_head_size;
  int head_size_multiple = 1;
  // If not 0: rows are contiguous and start on multiples of this many bytes, and no stride is
  // negative. It applies to q, k, v, out and their gradients.
  int row_alignment = 0;
};

// The hand-tuned kernels move 16 bytes at a time.
inline constexpr LayoutRule kTunedLayout{
    .largest_head_size = 256, .head_size_multiple = 8, .row_alignment = 16};

// Names the first head size or tensor that breaks the rule.
std::optional<Refusal> refuse_layout(const LayoutRule& rule, const Problem& problem);

// What to pad head sizes to, so that contiguous copies of k and v also have aligned rows.
int head_size_multiple(const LayoutRule& rule, const Problem& problem);

// The problem as it would be if the caller padded its head sizes and copied its tensors to suit the
// rule. It can be planned, but not run. A paged cache is too large to copy, so it stays as it is.
Problem conformed_to(const LayoutRule& rule, const Problem& problem);

}  // namespace tw
