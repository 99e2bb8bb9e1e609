// The gradient of a bias is dS, summed along the axes on which the bias is broadcast.
//
// A workgroup of 64 lanes owns 32 x 32 of it, a row to a lane, and recomputes in turn each tile of
// scores that adds to them. So nothing is atomic, and the order is fixed. Operands come straight
// from global memory, which lets one kernel serve every head size.

#include "hip/platform.hpp"
#include "hip/row_terms.cuh"
#include "hip/rows.cuh"
#include "hip/stages.hpp"

namespace tw::hip {

constexpr int kBiasThreads = 64;
constexpr int kBiasTile = 32;

using BiasFragment = Accumulator<kBiasTile>;

struct BiasArguments {
  TypedProblem<float> problem;
  TermsTable terms;
  unsigned first_tile;
};

// One head's rows of a tensor. All but those `in_use` read as 0.
template <class Element>
struct HeadRows {
  const View& tensor;
  int batch;
  int head;
  Interval in_use;

  // A lane's part of a row, for the MMA step that begins at `first`.
  [[nodiscard]] TW_DEVICE Matrix::Operand operand(int row, int first, int columns) const {
    return Matrix::load_operand([&](int c) TW_LAMBDA {
      const int column = first + (Matrix::first_chunk() + c) * kChunkColumns;
      const bool wanted = in_use.contains({row, row + 1}) && column < columns;
      return isa::load_chunk(wanted ? tensor.at<const Element>(batch, head, row) + column
                                    : isa::zero_row<Element>());
    });
  }
};

// The dot products of the lane's row with a tile of keys.
template <class Element>
TW_DEVICE BiasFragment multiply_rows(const HeadRows<Element>& queries, int row,
                                     const HeadRows<Element>& keys, int first_key, int columns) {
  BiasFragment sums{};
  for (int first = 0; first < columns; first += kStepDepth) {
    const Matrix::Operand b = queries.operand(row, first, columns);
    TW_UNROLL
    for (int block = 0; block < BiasFragment::kBlocks; ++block) {
      const int key = first_key + block * Matrix::kSize + Matrix::a_row();
      Matrix::multiply<Element>(keys.operand(key, first, columns), b, sums.blocks[block]);
    }
  }
  return sums;
}

// Adds dS for a wave's rows and a tile of keys, which start at `tile`.
template <class Element>
TW_DEVICE void add_tile(BiasFragment& sums, const BiasArguments& arguments,
                        const Sequence& sequence, TileCoord tile) {
  const TypedProblem<float>& problem = arguments.problem;
  const TileCoord at{tile.batch, tile.head, tile.row + Matrix::b_row(),
                     tile.key + BiasFragment::first_column()};
  const CellMap& map = problem.cells;
  if (!map.seen_by(kCellRows, map.mask_of(at.batch, at.head), {tile.row, tile.row + 1})
           .sees(tile.key))
    return;
  const auto product = [&](const View& queries, const View& keys, int columns) TW_LAMBDA {
    return multiply_rows<Element>({queries, at.batch, at.head, {0, sequence.queries}}, at.row,
                                  {keys, at.batch, problem.kv_head_of(at.head), sequence.keys},
                                  tile.key, columns);
  };
  BiasFragment scores = product(problem.q, problem.k, problem.head_size);
  BiasFragment gradients = product(problem.d.out, problem.v, problem.value_size);

  LaneTerms row;
  if (at.row < sequence.queries) row.terms = *arguments.terms.at(at.batch, at.head, at.row);
  // What is hidden is left out by selection below, which drops any NaN with it.
  differentiate_scores<Element, kGeneral, GradientTarget::kBias>(
      scores, gradients, row, problem, sequence.q_offset, at,
      [&]() TW_LAMBDA { mask_by_cells(scores, map, at); }, []() TW_LAMBDA {});
  const Interval seen = row.sees_nothing() ? Interval{} : sequence.keys_seen_by(at.row);
  for_each_element(sums, [&](float& sum, int r, int c) TW_LAMBDA {
    const int key = at.key + BiasFragment::column_offset(c);
    sum += seen.contains({key, key + 1}) ? gradients(r, c) : 0;
  });
}

// Reduces the tile along the rows and keys on which the bias is broadcast, and writes what is left.
template <class Entry>
TW_DEVICE void store_tile(BiasFragment& sums, const Gradients& d, TileCoord tile) {
  if (d.bias_shape.keys == 1) {
    for_each_element(sums, [&](float sum, int, int c) TW_LAMBDA { sums(0, 0) += c > 0 ? sum : 0; });
    sums(0, 0) = BiasFragment::sum_across_row(sums(0, 0));
  }
  if (d.bias_shape.queries == 1) {
    for_each_element(sums,
                     [](float& sum, int, int) TW_LAMBDA { sum = Matrix::sum_across_half(sum); });
  }
  const int row = tile.row + Matrix::b_row();
  if (row >= d.bias_shape.queries) return;
  auto* entries = d.bias.at<Entry>(tile.batch, tile.head, row);
  for_each_element(sums, [&](float sum, int, int c) TW_LAMBDA {
    const int key = tile.key + BiasFragment::first_column() + BiasFragment::column_offset(c);
    if (key < d.bias_shape.keys) entries[key * d.bias.column_stride] = narrow<Entry>(sum);
  });
}

template <class Element>
TW_KERNEL(kBiasThreads, 2)
void bias_gradient_kernel(const BiasArguments arguments) {
  const TypedProblem<float>& problem = arguments.problem;
  const ScoreShape& shape = problem.d.bias_shape;

  unsigned index = arguments.first_tile + isa::workgroup_index();
  const auto next_digit = [&](unsigned base) TW_LAMBDA {
    const auto digit = static_cast<int>(index % base);
    index /= base;
    return digit;
  };
  TileCoord owned{};
  owned.key = next_digit(ceil_div(shape.keys, kBiasTile)) * kBiasTile;
  owned.row =
      next_digit(ceil_div(shape.queries, kBiasTile)) * kBiasTile + Matrix::index() * Matrix::kSize;
  owned.head = next_digit(shape.heads);
  owned.batch = static_cast<int>(index);
  if (owned.row >= shape.queries) return;

  // The part of an axis of the scores that adds to what is owned.
  const auto sources = [](int extent, int whole, int first, int count) TW_LAMBDA {
    return extent == 1 ? Interval{0, whole} : Interval{first, first + count};
  };
  const Interval batches = sources(shape.batch, problem.batch, owned.batch, 1);
  const Interval heads = sources(shape.heads, problem.heads, owned.head, 1);
  const Interval rows = sources(shape.queries, problem.queries, owned.row, Matrix::kSize);
  const Interval keys = sources(shape.keys, problem.keys, owned.key, kBiasTile);

  BiasFragment sums{};
  for (int batch = batches.begin; batch < batches.end; ++batch) {
    const Sequence sequence = Sequence::of(problem, batch);
    for (int row = rows.begin; row < rows.end; row += Matrix::kSize) {
      const Interval seen = keys.within(sequence.keys_seen_by_any({row, row + Matrix::kSize}));
      for (auto walk = TileWalk<kBiasTile>::over(seen, kBiasTile); !walk.done(); walk.advance()) {
        for (int head = heads.begin; head < heads.end; ++head) {
          add_tile<Element>(sums, arguments, sequence, {batch, head, row, walk.first()});
        }
      }
    }
  }

  if (problem.bias_type == DType::kFloat32) {
    store_tile<float>(sums, problem.d, owned);
  } else {
    store_tile<Element>(sums, problem.d, owned);
  }
}

namespace {

const void* bias_handle(DType type) {
  return type == DType::kFloat16 ? isa::handle_of<BiasArguments, bias_gradient_kernel<Half>>()
                                 : isa::handle_of<BiasArguments, bias_gradient_kernel<BFloat16>>();
}

std::int64_t count_tiles(const Problem& problem, const Launch& /*launch*/) {
  const ScoreShape& shape = problem.d.bias_shape;
  if (!problem.d.bias) return 0;
  return std::int64_t{shape.batch} * shape.heads * ceil_div(shape.queries, kBiasTile) *
         ceil_div(shape.keys, kBiasTile);
}

}  // namespace

const Stage* bias_gradient_stage() {
  static const Stage kStage{
      .name = "d_bias",
      .blocks = count_tiles,
      .enqueue =
          [](const Problem& problem, const Launch& launch, const LaunchContext& context) {
            BiasArguments arguments{TypedProblem<float>(problem), {problem, context.workspace}, 0};
            launch_in_slices(bias_handle(problem.type), &arguments, arguments.first_tile,
                             launch.blocks, kBiasThreads, context.device, context.stream);
          },
      .load =
          [] {
            load_function(bias_handle(DType::kFloat16));
            load_function(bias_handle(DType::kBFloat16));
          }};
  return &kStage;
}

}  // namespace tw::hip
