// Query tiles that are all padding. As jobs, each would take the pipelines over a microsecond. So a
// TileQueue leaves them out, and the warp that stores O writes them while it waits.
#pragma once

#include "cuda/sm90/forward/state.cuh"

namespace tw::sm90 {

template <int kQueryTile>
class PaddingWriter {
 public:
  TW_DEVICE explicit PaddingWriter(const ForwardArguments& arguments)
      : arguments_(arguments),
        index_(arguments.queue.omits_padding ? blockIdx.x : arguments.scheduler.size()) {}

  // Looks at so many more of this block's share of all tiles, and writes those that are padding.
  TW_DEVICE void pass_tiles(int count) {
    const Problem& problem = arguments_.problem;
    const QueryScheduler<unsigned>& scheduler = arguments_.scheduler;
    TW_NO_UNROLL
    for (; count > 0 && index_ < scheduler.size(); --count, index_ += gridDim.x) {
      const QueryBlock tile = scheduler[index_];
      const Sequence sequence = scheduler.sequence(problem, tile.batch);
      if (tile.first_row < sequence.queries || scheduler.is_idle(problem, tile)) continue;
      const Interval rows = Interval{0, kQueryTile} + (sequence.query_rows.begin + tile.first_row);
      write_empty_rows(tile.batch, tile.head, rows.within(sequence.query_rows));
    }
  }

 private:
  // `rows` are those of the tensor. Eight lanes take each.
  TW_DEVICE void write_empty_rows(int batch, int head, Interval rows) const {
    const Problem& problem = arguments_.problem;
    const int lane = ptx::fresh_thread_index() & (cuda::kWarpSize - 1);
    const auto zero = [&](auto element) TW_LAMBDA {
      constexpr int kChunk = cuda::kChunkBytes / sizeof(element);
      auto* row = problem.out.at<decltype(element)>(batch, head, rows.begin + lane / 8);
      TW_NO_UNROLL
      for (int left = rows.size() - lane / 8; left > 0;
           left -= 4, row += 4 * problem.out.row_stride) {
        TW_NO_UNROLL
        for (int column = lane % 8 * kChunk; column < problem.value_size; column += 8 * kChunk)
          *reinterpret_cast<uint4*>(row + column) = {};
      }
    };
    if (problem.out_type == DType::kFloat32) {
      zero(float{});
    } else {
      zero(std::uint16_t{});
    }
    if (problem.lse) {
      const float lse = problem.sinks ? *problem.sinks.at<const float>(0, head) : -kInfinity<float>;
      TW_NO_UNROLL
      for (int row = rows.begin + lane; row < rows.end; row += cuda::kWarpSize)
        *problem.lse.at<float>(batch, head, row) = lse;
    }
    __syncwarp();
  }

  const ForwardArguments& arguments_;
  unsigned index_;
};

}  // namespace tw::sm90
