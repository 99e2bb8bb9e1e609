// The gradient of the bias, for every NVIDIA backend.
//
// A warp owns a tile of d_bias, and recomputes dS for each tile of scores to which that is
// broadcast. So the sum has a fixed order and needs no atomics, and the main kernels know nothing
// of it. Operands come straight from global memory, for any head size.

#include "cuda/backward/stages.hpp"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/tile/accumulator.cuh"

namespace tw::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kSide = 32;
using Fragment = Accumulator<kSide / 16, kSide>;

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
TW_DEVICE Fragment multiply(int batch, const Rows& a, const Rows& b, int columns) {
  using Mma = std::conditional_t<std::is_same_v<Element, Half>, ptx::MmaK8, ptx::MmaK16>;
  Fragment result{};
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
      const int column_block = i / (kSide / 16);
      const uint4 upper = left[2 * block];
      const uint4 lower = left[2 * block + 1];
      float* d = &result.blocks[block][4 * column_block];
      Mma::template multiply<Element>(d, {{upper.x, lower.x, upper.y, lower.y}},
                                      right[column_block].x, right[column_block].y);
      Mma::template multiply<Element>(d, {{upper.z, lower.z, upper.w, lower.w}},
                                      right[column_block].z, right[column_block].w);
    }
  }
  return result;
}

// Adds dS of the tile of scores that starts at `tile`.
template <class Element>
TW_DEVICE void add_tile(Fragment& total, const Backward& pass, TileCoord tile) {
  const TypedProblem<float>& problem = pass.problem;
  const Sequence sequence = Sequence::of(problem, tile.batch);
  const Interval rows =
      sequence.rows_seeing_any({tile.key, tile.key + kSide}).within({tile.row, tile.row + kSide});
  if (rows.empty()) return;

  const int kv_head = problem.kv_head_of(tile.head);
  Fragment scores =
      multiply<Element>(tile.batch, {problem.q, tile.head, tile.row, rows},
                        {problem.k, kv_head, tile.key, sequence.keys}, problem.head_size);
  Fragment gradients =
      multiply<Element>(tile.batch, {problem.d.out, tile.head, tile.row, rows},
                        {problem.v, kv_head, tile.key, sequence.keys}, problem.value_size);

  const TileCoord at{tile.batch, tile.head, tile.row + lane_row(), tile.key + lane_column()};
  struct {
    PerRow<Fragment, TermsAt> of;
    TW_DEVICE float shift(int r) const { return *of[r].shifts; }
    TW_DEVICE float delta(int r) const { return *of[r].deltas; }
    TW_DEVICE std::uint64_t dropout_state(int r) const { return *of[r].dropout_states; }
  } terms;
  for_each_row<Fragment>([&](int r) TW_LAMBDA {
    const int row = clamped(at.row + Fragment::row_offset(r), rows.begin, rows.end - 1);
    terms.of[r] = pass.workspace.terms({at.batch, at.head, 0, row})
                      .from(row & (pass.workspace.tile_rows() - 1));
  });
  differentiate_scores<Element, true, GradientTarget::kBias>(
      scores, gradients, terms, problem, sequence.q_offset, at,
      [&]() TW_LAMBDA { mask_by_column(scores, sequence, at); }, []() TW_LAMBDA {});
  for_each_element(total, [&](float& sum, int r, int c) TW_LAMBDA { sum += gradients(r, c); });
}

// Where the bias has one row or one key, sums the tile into its first row or column.
TW_DEVICE void reduce_broadcast_axes(Fragment& total, ScoreShape shape) {
  if (shape.keys == 1) {
    for_each_element(total,
                     [&](float x, int r, int c) TW_LAMBDA { total(r, 0) += c == 0 ? 0 : x; });
    for_each_row<Fragment>([&](int r)
                               TW_LAMBDA { total(r, 0) = Fragment::sum_across_row(total(r, 0)); });
  }
  if (shape.queries == 1) {
    for_each_element(total,
                     [&](float x, int r, int c) TW_LAMBDA { total(0, c) += r == 0 ? 0 : x; });
    TW_UNROLL
    for (int c = 0; c < Fragment::columns(); ++c) {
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

  Fragment total{};
  for (int batch = batches.begin; batch < batches.end; ++batch) {
    for (int head = heads.begin; head < heads.end; ++head) {
      for (int row = rows.begin; row < rows.end; row += kSide) {
        for (int key = keys.begin; key < keys.end; key += kSide)
          add_tile<Element>(total, pass, {batch, head, row, key});
      }
    }
  }
  reduce_broadcast_axes(total, shape);

  const View& view = problem.d.bias;
  for_each_element(total, [&](float sum, int r, int c) TW_LAMBDA {
    const int row = rows.begin + lane_row() + Fragment::row_offset(r);
    const int key = keys.begin + lane_column() + Fragment::column_offset(c);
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

const Stage kBiasGradient{
    .name = "d_bias",
    .blocks =
        [](const Problem& problem, const Launch&) {
          return ceil_div<std::int64_t>(problem.d.bias ? count_tiles(problem.d.bias_shape) : 0,
                                        kWarps);
        },
    .enqueue =
        [](const Problem& problem, const Launch& launch, const LaunchContext& context) {
          launch_kernel(
              problem.type == DType::kBFloat16 ? bias_kernel<BFloat16> : bias_kernel<Half>,
              {problem, launch, context, DqReduction::kNone}, {launch.blocks, kWarps * kWarpSize},
              context.stream);
        },
    .load =
        [] {
          load_kernel(bias_kernel<Half>);
          load_kernel(bias_kernel<BFloat16>);
        }};

}  // namespace tw::cuda
