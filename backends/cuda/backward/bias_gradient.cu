// The gradient of the bias, for every NVIDIA backend: see bias_tiling.hpp.
//
// A block recomputes S and dP for each source of its tile, on mma.sync. That takes two GEMMs more
// than the main kernel's five, and less time than fp32 atomics on every score would. The sum stays
// in registers and has a fixed order. Operands stream through shared memory in panels of 64
// columns, so one kernel serves every head size. The bias itself is the same for every source.

#include "cuda/backward/stages.hpp"
#include "cuda/mma/gemm.cuh"
#include "cuda/mma/tile_source.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/runtime/launch.cuh"

namespace tw::cuda {
namespace {

constexpr int kThreads = BiasTiling::kThreads;
constexpr int kSide = BiasTiling::kWarpSide;
constexpr int kPanel = 64;
constexpr int kStages = 3;
using Fragment = Accumulator<kSide / 16, kSide>;
using Terms = HeldTerms<Fragment>;

struct Arguments {
  Backward pass;
  BiasTiling tiling;
};

template <class Element>
struct Shared {
  using Rows = SharedTile<Element, BiasTiling::kRows, kPanel>;
  using Keys = SharedTile<Element, BiasTiling::kKeys, kPanel>;

  Rows rows[kStages];  // Of Q, or of dO.
  Keys keys[kStages];  // Of K, or of V.
};

// The place of the index-th element in an array of this shape.
template <class Index>
TW_DEVICE TileCoord unravel(Index index, ScoreShape shape) {
  const auto take = [&](int extent) TW_LAMBDA {
    const auto place = static_cast<int>(index % extent);
    index /= extent;
    return place;
  };
  const int key = take(shape.keys);
  const int row = take(shape.queries);
  const int head = take(shape.heads);
  return {static_cast<int>(index), head, row, key};
}

// A cursor over those sources of a block's tile in which some row sees some key.
class Sources {
 public:
  TW_DEVICE Sources(const Arguments& arguments, TileCoord tile, int split)
      : problem_(arguments.pass.problem), extents_(arguments.tiling.sources), at_(tile) {
    const std::int64_t count = BiasTiling::size(extents_);
    const std::int64_t each = arguments.tiling.split_sources;
    left_ = smaller(each, count - split * each);
    if (done()) return;
    const TileCoord first = split == 0 ? TileCoord{} : unravel(split * each, extents_);
    at_ = {tile.batch + first.batch, tile.head + first.head,
           tile.row + first.row * BiasTiling::kRows, tile.key + first.key * BiasTiling::kKeys};
    sequence_ = Sequence::of(problem_, at_.batch);
    skip_hidden();
  }

  [[nodiscard]] TW_DEVICE bool done() const { return left_ <= 0; }
  [[nodiscard]] TW_DEVICE TileCoord at() const { return at_; }
  [[nodiscard]] TW_DEVICE Interval rows() const { return rows_; }  // Those that may be read.
  [[nodiscard]] TW_DEVICE const Sequence& sequence() const { return sequence_; }

  TW_DEVICE void advance() {
    step();
    skip_hidden();
  }

 private:
  // An axis with one source keeps the tile's own place.
  TW_DEVICE void step() {
    const auto wraps = [](int& place, int extent, int stride) TW_LAMBDA {
      if (extent == 1) return true;
      place = place == (extent - 1) * stride ? 0 : place + stride;
      return place == 0;
    };
    --left_;
    if (wraps(at_.key, extents_.keys, BiasTiling::kKeys) &&
        wraps(at_.row, extents_.queries, BiasTiling::kRows) && wraps(at_.head, extents_.heads, 1)) {
      ++at_.batch;
    }
  }

  TW_DEVICE void skip_hidden() {
    const bool differ =
        problem_.q_lengths || problem_.kv_starts || problem_.kv_lengths || problem_.q_offsets;
    for (; !done(); step()) {
      if (differ) sequence_ = Sequence::of(problem_, at_.batch);
      rows_ = sequence_.rows_seeing_any(Interval{0, BiasTiling::kKeys} + at_.key)
                  .within(Interval{0, BiasTiling::kRows} + at_.row);
      if (!rows_.empty()) return;
    }
  }

  const Problem& problem_;
  const ScoreShape& extents_;
  TileCoord at_;
  Interval rows_;
  Sequence sequence_;
  std::int64_t left_;
};

template <class T>
TW_DEVICE T rounded(float x) {
  if constexpr (std::is_same_v<T, float>) {
    return x;
  } else {
    return {static_cast<std::uint16_t>(ptx::pack<T>(x, 0))};
  }
}

template <class Element>
class BiasBlock {
 public:
  TW_DEVICE BiasBlock(const Arguments& arguments, Shared<Element>& shared)
      : arguments_(arguments), problem_(arguments.pass.problem), shared_(shared) {}

  TW_DEVICE void run() {
    Sources sources(arguments_, tile_, split());
    Panels ahead{sources};
    for (int i = 1; i < kStages; ++i) request(ahead);
    read_bias();
    for (; !sources.done(); sources.advance()) {
      const Terms terms = terms_of(sources);
      Fragment scores{};
      Fragment gradients{};
      for (int column = 0; column < problem_.head_size; column += kPanel) multiply(scores, ahead);
      for (int column = 0; column < problem_.value_size; column += kPanel)
        multiply(gradients, ahead);
      add_ds(scores, gradients, terms, sources);
    }
    reduce_broadcast_axes();
    store();
  }

 private:
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
  static constexpr bool kIsTuring = true;
#else
  static constexpr bool kIsTuring = false;
#endif
  using Mma =
      std::conditional_t<kIsTuring && std::is_same_v<Element, Half>, ptx::MmaK8, ptx::MmaK16>;

  TW_DEVICE static int warp_down() {
    return static_cast<int>(threadIdx.x / kWarpSize % BiasTiling::kWarpsDown);
  }
  TW_DEVICE static int warp_across() {
    return static_cast<int>(threadIdx.x / kWarpSize / BiasTiling::kWarpsDown);
  }
  [[nodiscard]] TW_DEVICE int split() const { return static_cast<int>(blockIdx.x / tiles()); }
  [[nodiscard]] TW_DEVICE unsigned tiles() const {
    return BiasTiling::size(arguments_.tiling.tiles);
  }
  [[nodiscard]] TW_DEVICE TileCoord find_tile() const {
    const TileCoord at = unravel(blockIdx.x % tiles(), arguments_.tiling.tiles);
    return {at.batch, at.head, at.row * BiasTiling::kRows, at.key * BiasTiling::kKeys};
  }

  // A cursor over the panels of Q and K, and then of dO and V, of each source.
  struct Panels {
    Sources source;
    bool of_values = false;
    int column = 0;
    int stage = 0;
  };

  TW_DEVICE void request(Panels& next) {
    if (!next.source.done()) {
      const TileCoord at = next.source.at();
      const int columns = (next.of_values ? problem_.value_size : problem_.head_size) - next.column;
      const auto copy = [&](auto& to, View view, int head, int first, Interval used) TW_LAMBDA {
        view.data = static_cast<Element*>(view.data) + next.column;
        const SingleTile<std::remove_reference_t<decltype(to)>, kThreads> from(
            view, at.batch, head, 0, first, used, columns);
        from.take([&](int move, const void* chunk, bool exists) TW_LAMBDA {
          if constexpr (kIsTuring) {
            ptx::store_shared(from.destination(to, move), ptx::load_global(chunk, exists));
          } else {
            ptx::copy_async(from.destination(to, move), chunk, exists);
          }
        });
      };
      copy(shared_.rows[next.stage], next.of_values ? problem_.d.out : problem_.q, at.head, at.row,
           next.source.rows());
      copy(shared_.keys[next.stage], next.of_values ? problem_.v : problem_.k,
           problem_.kv_head_of(at.head), at.key, next.source.sequence().keys);
      next.column = columns > kPanel ? next.column + kPanel : 0;
      if (next.column == 0 && next.of_values) next.source.advance();
      if (next.column == 0) next.of_values = !next.of_values;
    }
    next.stage = (next.stage + 1) % kStages;
    if constexpr (!kIsTuring) ptx::commit_copies();
  }

  // Adds the product of the earliest panels, whose stage follows the one that is requested next.
  TW_DEVICE void multiply(Fragment& product, Panels& ahead) {
    if constexpr (!kIsTuring) ptx::wait_for_copies<kStages - 2>();
    __syncthreads();  // Those panels have landed, and no warp still reads the ones before.
    request(ahead);
    const auto own_rows = [&](int step) TW_LAMBDA {
      return Operand<kSide / 16>::load(shared_.rows[ahead.stage], warp_down() * kSide, step);
    };
    Gemm<Mma>::nt(product, own_rows, shared_.keys[ahead.stage], warp_across() * kSide);
  }

  TW_DEVICE static TileCoord lane_coord(TileCoord tile) {
    return {tile.batch, tile.head, tile.row + warp_down() * kSide + lane_row(),
            tile.key + warp_across() * kSide + lane_column()};
  }

  TW_DEVICE void read_bias() {
    if (problem_.batch == 0 || problem_.queries == 0 || problem_.keys == 0) return;
    if (problem_.bias_type == DType::kFloat32)
      return add_bias<float>(bias_, problem_, 0, lane_coord(tile_));
    add_bias<Element>(bias_, problem_, 0, lane_coord(tile_));
  }

  [[nodiscard]] TW_DEVICE Terms terms_of(const Sources& source) const {
    const Workspace& workspace = arguments_.pass.workspace;
    const TileCoord at = lane_coord(source.at());
    Terms terms{};
    for_each_row<Fragment>([&](int r) TW_LAMBDA {
      const int row =
          clamped(at.row + Fragment::row_offset(r), source.rows().begin, source.rows().end - 1);
      terms.read(
          r, workspace.terms({at.batch, at.head, 0, row}).from(row & (workspace.tile_rows() - 1)),
          problem_.dropout.threshold != 0);
    });
    return terms;
  }

  TW_DEVICE void add_ds(Fragment& scores, Fragment& gradients, const Terms& terms,
                        const Sources& source) {
    constexpr ModifierSet kModifiers{.always = kBiasModifier,
                                     .optional = kGeneral.optional & ~kBiasModifier,
                                     .stages_bias = true};
    const TileCoord at = lane_coord(source.at());
    const Sequence& sequence = source.sequence();
    // A warp's fragment lies in one cell. The keys of an empty one may hold anything.
    const CellMap& map = problem_.cells;
    const int cell = map.has_patterns()
                         ? map.cell_at(map.mask_of(at.batch, at.head), at.row, at.key)
                         : kFullCell;
    if (cell == kEmptyCell) return;
    const auto add_bias_and_mask = [&]() TW_LAMBDA {
      for_each_element(scores, [&](float& score, int r, int c) TW_LAMBDA {
        score = biased<ptx::Math>(score, problem_.scales.unit, bias_(r, c));
      });
      const Interval unmasked =
          sequence.rows_seeing_all(Interval{0, BiasTiling::kKeys} + source.at().key);
      if (TW_RARELY(!unmasked.contains(Interval{0, BiasTiling::kRows} + source.at().row)))
        mask_by_column(scores, sequence, at);
      if (TW_RARELY(cell != kFullCell)) mask_by_cell(scores, map, cell, at);
    };
    differentiate_scores<Element, kModifiers, GradientTarget::kBias>(
        scores, gradients, terms, problem_, sequence.q_offset, at, add_bias_and_mask,
        []() TW_LAMBDA {});
    for_each_element(total_, [&](float& sum, int r, int c) TW_LAMBDA { sum += gradients(r, c); });
  }

  // Where the bias has one row or one key, sums the warp's fragment into its first row or column.
  TW_DEVICE void reduce_broadcast_axes() {
    const ScoreShape shape = problem_.d.bias_shape;
    if (shape.keys == 1) {
      for_each_element(total_,
                       [&](float x, int r, int c) TW_LAMBDA { total_(r, 0) += c == 0 ? 0 : x; });
      for_each_row<Fragment>(
          [&](int r) TW_LAMBDA { total_(r, 0) = Fragment::sum_across_row(total_(r, 0)); });
    }
    if (shape.queries == 1) {
      for_each_element(total_,
                       [&](float x, int r, int c) TW_LAMBDA { total_(0, c) += r == 0 ? 0 : x; });
      TW_UNROLL
      for (int c = 0; c < Fragment::columns(); ++c) {
        TW_UNROLL
        for (int bit = 4; bit < kWarpSize; bit *= 2)
          total_(0, c) += __shfl_xor_sync(kWholeWarp, total_(0, c), bit);
      }
    }
  }

  TW_DEVICE void store() {
    const BiasTiling& tiling = arguments_.tiling;
    const ScoreShape shape = problem_.d.bias_shape;
    TileCoord first = lane_coord(tile_);
    int part = split();
    if (shape.queries == 1) {
      part = part * BiasTiling::kWarpsDown + warp_down();
      first.row = lane_row();
    }
    if (shape.keys == 1) {
      part = part * BiasTiling::kWarpsAcross + warp_across();
      first.key = lane_column();
    }
    const std::int64_t head =
        (std::int64_t{part} * shape.batch + first.batch) * shape.heads + first.head;
    const View partials{
        arguments_.pass.workspace.bias_partials() + head * shape.queries * shape.keys, 0, 0,
        shape.keys, 1};
    if (tiling.has_parts()) return store_to<float>(partials, first);
    if (problem_.bias_type == DType::kFloat32) return store_to<float>(problem_.d.bias, first);
    store_to<Element>(problem_.d.bias, first);
  }

  // A lane's two neighbouring columns go in one store where they can.
  template <class T>
  TW_DEVICE void store_to(const View& view, TileCoord first) {
    struct alignas(2 * sizeof(T)) Pair {
      T low, high;
    };
    const ScoreShape shape = problem_.d.bias_shape;
    for_each_row<Fragment>([&](int r) TW_LAMBDA {
      const int row = first.row + Fragment::row_offset(r);
      const int keys = row < shape.queries ? shape.keys - first.key : 0;
      T* to = view.at<T>(first.batch, first.head, row) + first.key * view.column_stride;
      const bool pairs =
          view.column_stride == 1 && reinterpret_cast<std::uintptr_t>(to) % sizeof(Pair) == 0;
      TW_UNROLL
      for (int c = 0; c < Fragment::columns(); c += 2) {
        const int key = Fragment::column_offset(c);
        const Pair pair{rounded<T>(total_(r, c)), rounded<T>(total_(r, c + 1))};
        if (pairs && key + 1 < keys) {
          *reinterpret_cast<Pair*>(to + key) = pair;
        } else {
          if (key < keys) to[key * view.column_stride] = pair.low;
          if (key + 1 < keys) to[(key + 1) * view.column_stride] = pair.high;
        }
      }
    });
  }

  const Arguments& arguments_;
  const TypedProblem<float>& problem_;
  Shared<Element>& shared_;
  const TileCoord tile_ = find_tile();
  Fragment bias_{};  // A hidden key has -inf.
  Fragment total_{};
};

template <class Element>
__global__ void __launch_bounds__(kThreads, 2)
    bias_kernel(const __grid_constant__ Arguments arguments) {
  BiasBlock<Element>(arguments, ptx::shared_memory<Shared<Element>>()).run();
}

template <class Element>
__global__ void __launch_bounds__(kThreads)
    sum_kernel(const __grid_constant__ Arguments arguments) {
  const BiasTiling& tiling = arguments.tiling;
  const Problem& problem = arguments.pass.problem;
  const int per_warp = kWarpSize / tiling.lanes;
  const std::int64_t warp =
      std::int64_t{blockIdx.x} * (kThreads / kWarpSize) + threadIdx.x / kWarpSize;
  const std::int64_t element = warp * per_warp + lane_index() % per_warp;
  const bool exists = element < tiling.elements;
  float sum = 0;
  TW_KEEP_LOOP
  for (int part = lane_index() / per_warp; exists && part < tiling.parts; part += tiling.lanes)
    sum += arguments.pass.workspace.bias_partials()[part * tiling.elements + element];
  for (int bit = per_warp; bit < kWarpSize; bit *= 2) sum += __shfl_xor_sync(kWholeWarp, sum, bit);
  if (!exists || lane_index() >= per_warp) return;
  const auto [batch, head, row, key] = unravel(element, problem.d.bias_shape);
  const View& view = problem.d.bias;
  if (problem.bias_type == DType::kFloat32) {
    view.at<float>(batch, head, row)[key * view.column_stride] = sum;
  } else {
    view.at<Element>(batch, head, row)[key * view.column_stride] = rounded<Element>(sum);
  }
}

}  // namespace

void launch_bias_gradient(const Backward& pass, const BiasTiling& tiling, void* stream) {
  Arguments arguments{pass, tiling};
  arguments.pass.problem.scales = ScoreScales<float>(pass.problem);  // With any key mask.
  launch_kernel(pass.problem.type == DType::kBFloat16 ? bias_kernel<BFloat16> : bias_kernel<Half>,
                arguments, {tiling.blocks(), kThreads, sizeof(Shared<Half>)}, stream);
}

void launch_bias_sum(const Backward& pass, const BiasTiling& tiling, void* stream) {
  launch_kernel(pass.problem.type == DType::kBFloat16 ? sum_kernel<BFloat16> : sum_kernel<Half>,
                {pass, tiling}, {tiling.summing_blocks(), kThreads}, stream);
}

void load_bias_gradient() {
  load_kernel(bias_kernel<Half>, sizeof(Shared<Half>));
  load_kernel(bias_kernel<BFloat16>, sizeof(Shared<BFloat16>));
}

void load_bias_sum() {
  load_kernel(sum_kernel<Half>);
  load_kernel(sum_kernel<BFloat16>);
}

}  // namespace tw::cuda
