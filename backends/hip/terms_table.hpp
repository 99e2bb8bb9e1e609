// The workspace of the backward pass: the RowTerms of every query row. The kernel for dQ writes
// them, and the kernels after it read only rows that belong to a sequence. The partial sums of
// split-Q follow.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/backward.hpp"
#include "plan/launch.hpp"

namespace tw::hip {

class TermsTable {
 public:
  using Terms = RowTerms<float>;

  TermsTable(const Problem& problem, void* workspace)
      : first_(static_cast<Terms*>(workspace)),
        batch_stride_(problem.packed_queries.starts ? 0 : problem.queries),
        head_stride_(rows_per_head(problem)) {}

  static std::size_t bytes(const Problem& problem) {
    return ceil_div<std::size_t>(sizeof(Terms) * problem.heads * rows_per_head(problem), 16) * 16;
  }

  // `row` is the tensor's, as in q.
  [[nodiscard]] TW_INLINE Terms* at(int batch, int head, int row) const {
    return first_ + head * head_stride_ + batch * batch_stride_ + row;
  }

 private:
  static std::int64_t rows_per_head(const Problem& problem) {
    const Packing& packing = problem.packed_queries;
    return packing.starts ? packing.rows : std::int64_t{problem.batch} * problem.queries;
  }

  Terms* first_;
  std::int64_t batch_stride_;
  std::int64_t head_stride_;
};

inline SplitQWorkspace<float> partials_after_terms(const Problem& problem, const Launch& launch,
                                                   void* workspace) {
  return {problem, launch.query_splits,
          static_cast<std::byte*>(workspace) + TermsTable::bytes(problem)};
}

}  // namespace tw::hip
