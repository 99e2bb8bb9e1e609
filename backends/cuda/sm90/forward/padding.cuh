// Query tiles that are all padding. As jobs, each would take the pipelines over a microsecond. So a
// TileQueue leaves them out, and the warp that stores O writes them while it waits.
#pragma once

#include <climits>

#include "cuda/sm90/forward/state.cuh"
#include "cuda/tile/empty_rows.cuh"

namespace tw::sm90 {

// Each head's padding in each sequence is cut into equal parts, which are dealt to the blocks in
// turn. If tiles were dealt, four to a sequence, some blocks would get only first tiles: no
// padding.
template <int kQueryTile>
class PaddingWriter {
 public:
  TW_DEVICE explicit PaddingWriter(const ForwardArguments& arguments) : arguments_(arguments) {}

  // Writes about so many more rows of this block's share.
  TW_DEVICE void write(int budget) {
    constexpr int kLookupRows = 32;  // Finding a part takes as long as writing these.
    if (!arguments_.queue.omits_padding) return;
    TW_NO_UNROLL
    while (budget > 0) {
      const auto [of_heads, part] = arguments_.padding_parts.divide(index_);
      const auto [batch, head] = arguments_.heads.divide(of_heads);
      if (batch >= arguments_.problem.batch) return;
      const Interval left = rows_of(batch, part).within({next_row_, INT_MAX});
      const int count = smaller(left.size(), budget);
      const bool is_done = count == left.size();
      index_ += is_done ? static_cast<int>(gridDim.x) : 0;
      next_row_ = is_done ? 0 : left.begin + count;
      budget -= count + kLookupRows;
      cuda::write_empty_rows(arguments_.problem, batch, head, {left.begin, left.begin + count});
    }
  }

 private:
  // In rows of the tensor.
  [[nodiscard]] TW_DEVICE Interval rows_of(int batch, int part) const {
    const Problem& problem = arguments_.problem;
    if (arguments_.scheduler.is_idle(problem, {batch, 0, 0})) return {};
    const Sequence sequence = arguments_.scheduler.sequence(problem, batch);
    const int first = ceil_div(sequence.queries, kQueryTile) * kQueryTile;
    const int rows = larger(sequence.query_rows.size() - first, 0);
    const int each = arguments_.padding_parts.divide(rows).quotient + 1;
    return (Interval{0, each} + (sequence.query_rows.begin + first + part * each))
        .within(sequence.query_rows);
  }

  const ForwardArguments& arguments_;
  int index_ = static_cast<int>(blockIdx.x);
  int next_row_ = 0;  // In a part that is half written.
};

}  // namespace tw::sm90
