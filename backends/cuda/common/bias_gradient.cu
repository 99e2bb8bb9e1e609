// The gradient of the bias, for every NVIDIA backend.
//
// A warp owns a tile of it, and recomputes dS for each tile of scores to which that is broadcast.
// So the sum has a fixed order and needs no atomics, and the main kernels know nothing of it.
// Operands come straight from global memory, for any head size.

#include "cuda/common/accumulator.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/workspace.hpp"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"

namespace tw::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kSide = 32;
using Tile = Accumulator<kSide / 16, kSide>;

// kSide rows of one head, of which those in `used` are read.
struct Rows {
  const View& view;
  int head;
  int first;
  Interval used;

  [[nodiscard]] TW_DEVICE uint4 chunk(int batch, int row, int column, bool exists) const {
    row += first;
    return ptx::load_global(view.at<const std::uint16_t>(batch, head, row) + column,
                            exists && row >= used.begin && row < used.end);
  }
};

// A dot product takes its terms in any order. So a lane reads eight neighbouring columns, and both
// operands pretend that they are the ones that the instruction expects there.
template <class Element>
TW_DEVICE Tile multiply(int batch, const Rows& a, const Rows& b, int columns) {
  using Mma = std::conditional_t<std::is_same_v<Element, Half>, ptx::MmaK8, ptx::MmaK16>;
  Tile sums{};
  for (int first = 0; first < columns; first += 32) {
    const int column = first + 4 * lane_column();
    uint4 left[kSide / 8];
    uint4 right[kSide / 8];
    TW_UNROLL
    for (int i = 0; i < kSide / 8; ++i) {
      left[i] = a.chunk(batch, 8 * i + lane_row(), column, column < columns);
      right[i] = b.chunk(batch, 8 * i + lane_row(), column, column < columns);
    }
    TW_UNROLL
    for (int i = 0; i < kSide / 16 * kSide / 8; ++i) {
      const int block = i % (kSide / 16);
      const int piece = i / (kSide / 16);
      const uint4 upper = left[2 * block];
      const uint4 lower = left[2 * block + 1];
      float* d = &sums.blocks[block][4 * piece];
      Mma::template multiply<Element>(d, {{upper.x, lower.x, upper.y, lower.y}}, right[piece].x,
                                      right[piece].y);
      Mma::template multiply<Element>(d, {{upper.z, lower.z, upper.w, lower.w}}, right[piece].z,
                                      right[piece].w);
    }
  }
  return sums;
}

// Adds dS of the tile of scores that starts at `tile`.
template <class Element>
TW_DEVICE void add_tile(Tile& total, const Backward& pass, Corner tile) {
  const TypedProblem<float>& problem = pass.problem;
  const Sequence sequence = Sequence::of(problem, tile.batch);
  const Interval rows =
      sequence.rows_seeing_any({tile.key, tile.key + kSide}).within({tile.row, tile.row + kSide});
  if (rows.empty()) return;

  const int kv_head = problem.kv_head_of(tile.head);
  Tile scores = multiply<Element>(tile.batch, {problem.q, tile.head, tile.row, rows},
                                  {problem.k, kv_head, tile.key, sequence.keys}, problem.head_size);
  Tile gradients =
      multiply<Element>(tile.batch, {problem.d.out, tile.head, tile.row, rows},
                        {problem.v, kv_head, tile.key, sequence.keys}, problem.value_size);

  const Corner at{tile.batch, tile.head, tile.row + lane_row(), tile.key + lane_column()};
  struct {
    PerRow<Tile, TermsAt> of;
    TW_DEVICE float shift(int r) const { return *of[r].shifts; }
    TW_DEVICE float delta(int r) const { return *of[r].deltas; }
    TW_DEVICE std::uint64_t dropout_state(int r) const { return *of[r].dropout_states; }
  } terms;
  for_each_row<Tile>([&](int r) TW_LAMBDA {
    const int row = clamped(at.row + Tile::row_offset(r), rows.begin, rows.end - 1);
    terms.of[r] = pass.workspace.terms({at.batch, at.head, 0, row})
                      .from(row & (pass.workspace.tile_rows() - 1));
  });
  differentiate_scores<Element, true, Towards::kBias>(
      scores, gradients, terms, problem, sequence.q_offset, at,
      [&]() TW_LAMBDA { hide_unseeing(scores, sequence, at); }, []() TW_LAMBDA {});
  for_each_element(total, [&](float& sum, int r, int c) TW_LAMBDA { sum += gradients(r, c); });
}

// Where the bias has one row or one key, sums the tile into its first.
TW_DEVICE void fold(Tile& total, ScoreShape shape) {
  if (shape.keys == 1) {
    for_each_element(total,
                     [&](float x, int r, int c) TW_LAMBDA { total(r, 0) += c == 0 ? 0 : x; });
    for_each_row<Tile>([&](int r) TW_LAMBDA { total(r, 0) = Tile::sum_across_row(total(r, 0)); });
  }
  if (shape.queries == 1) {
    for_each_element(total,
                     [&](float x, int r, int c) TW_LAMBDA { total(0, c) += r == 0 ? 0 : x; });
    TW_UNROLL
    for (int c = 0; c < Tile::columns(); ++c) {
      TW_UNROLL
      for (int bit = 4; bit < kWarpSize; bit *= 2)
        total(0, c) += __shfl_xor_sync(kWholeWarp, total(0, c), bit);
    }
  }
}

TW_INLINE std::int64_t count_tiles(ScoreShape shape) {
  return std::int64_t{shape.batch} * shape.heads * ceil_div(shape.queries, kSide) *
         ceil_div(shape.keys, kSide);
}

template <class Element>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    bias_kernel(const __grid_constant__ Backward pass) {
  const Problem& problem = pass.problem;
  const ScoreShape shape = problem.d.bias_shape;
  std::int64_t index = std::int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  if (index >= count_tiles(shape)) return;

  // Takes one axis off the index: what this warp covers of the scores along it.
  const auto covered = [&](int bias_extent, int extent, int step) TW_LAMBDA {
    const int tiles = ceil_div(bias_extent, step);
    const int first = static_cast<int>(index % tiles) * step;
    index /= tiles;
    return bias_extent == 1 ? Interval{0, extent} : Interval{first, first + 1};
  };
  const Interval keys = covered(shape.keys, problem.keys, kSide);
  const Interval rows = covered(shape.queries, problem.queries, kSide);
  const Interval heads = covered(shape.heads, problem.heads, 1);
  const Interval batches = covered(shape.batch, problem.batch, 1);

  Tile total{};
  for (int batch = batches.begin; batch < batches.end; ++batch) {
    for (int head = heads.begin; head < heads.end; ++head) {
      for (int row = rows.begin; row < rows.end; row += kSide) {
        for (int key = keys.begin; key < keys.end; key += kSide)
          add_tile<Element>(total, pass, {batch, head, row, key});
      }
    }
  }
  fold(total, shape);

  const View& view = problem.d.bias;
  for_each_element(total, [&](float sum, int r, int c) TW_LAMBDA {
    const int row = rows.begin + lane_row() + Tile::row_offset(r);
    const int key = keys.begin + lane_column() + Tile::column_offset(c);
    if (row >= shape.queries || key >= shape.keys) return;
    if (problem.bias_type == DType::kFloat32) {
      view.at<float>(batches.begin, heads.begin, row)[key * view.column_stride] = sum;
    } else {
      view.at<std::uint16_t>(batches.begin, heads.begin, row)[key * view.column_stride] =
          static_cast<std::uint16_t>(ptx::pack<Element>(sum, 0));
    }
  });
}

}  // namespace

void differentiate_bias(const Backward& pass, void* stream) {
  const std::int64_t tiles = count_tiles(pass.problem.d.bias_shape);
  launch_kernel(pass.problem.type == DType::kBFloat16 ? bias_kernel<BFloat16> : bias_kernel<Half>,
                pass, {ceil_div<std::int64_t>(tiles, kWarps), kWarps * kWarpSize}, stream);
}

void load_bias_kernels() {
  load_kernel(bias_kernel<Half>);
  load_kernel(bias_kernel<BFloat16>);
}

}  // namespace tw::cuda
