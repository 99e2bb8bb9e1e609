// The gradient of the bias, for every NVIDIA backend: see bias_tiling.hpp.
//
// A block recomputes S and dP for each source of its tile, on mma.sync. That takes two GEMMs more
// than the main kernel's five, and less time than fp32 atomics on every score would. The sum stays
// in registers and has a fixed order. Operands stream through shared memory in panels of 64
// columns, so one kernel serves every head size.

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
using Fragment = Accumulator<kSide / 16, kSide>;

struct Arguments {
  Backward pass;
  BiasTiling tiling;
};

template <class Element>
struct Shared {
  using Rows = SharedTile<Element, BiasTiling::kRows, kPanel>;
  using Keys = SharedTile<Element, BiasTiling::kKeys, kPanel>;

  Rows rows[2];  // Of Q, or of dO.
  Keys keys[2];  // Of K, or of V.
};

// The place of the index-th element in an array of this shape.
TW_DEVICE TileCoord unravel(std::int64_t index, ScoreShape shape) {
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
    const std::int64_t each = ceil_div<std::int64_t>(count, arguments.tiling.splits);
    left_ = smaller(each, count - split * each);
    if (done()) return;
    const TileCoord first = unravel(split * each, extents_);
    at_ = {tile.batch + first.batch, tile.head + first.head,
           tile.row + first.row * BiasTiling::kRows, tile.key + first.key * BiasTiling::kKeys};
    skip_hidden();
  }

  [[nodiscard]] TW_DEVICE bool done() const { return left_ <= 0; }
  [[nodiscard]] TW_DEVICE TileCoord at() const { return at_; }
  [[nodiscard]] TW_DEVICE Interval rows() const { return rows_; }  // Those that may be read.
  [[nodiscard]] TW_DEVICE Interval keys() const { return keys_; }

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
    for (; !done(); step()) {
      const Sequence sequence = Sequence::of(problem_, at_.batch);
      keys_ = sequence.keys;
      rows_ = sequence.rows_seeing_any(Interval{0, BiasTiling::kKeys} + at_.key)
                  .within(Interval{0, BiasTiling::kRows} + at_.row);
      if (!rows_.empty()) return;
    }
  }

  const Problem& problem_;
  const ScoreShape& extents_;
  TileCoord at_;
  Interval rows_;
  Interval keys_;
  std::int64_t left_;
};

template <class Element>
TW_DEVICE void store_entry(const Problem& problem, TileCoord at, float sum) {
  const View& view = problem.d.bias;
  if (problem.bias_type == DType::kFloat32) {
    view.at<float>(at.batch, at.head, at.row)[at.key * view.column_stride] = sum;
  } else {
    view.at<std::uint16_t>(at.batch, at.head, at.row)[at.key * view.column_stride] =
        static_cast<std::uint16_t>(ptx::pack<Element>(sum, 0));
  }
}

template <class Element>
class BiasBlock {
 public:
  TW_DEVICE BiasBlock(const Arguments& arguments, Shared<Element>& shared)
      : arguments_(arguments), problem_(arguments.pass.problem), shared_(shared) {}

  TW_DEVICE void run() {
    Sources next(arguments_, tile(), split());
    if (!next.done()) request(next, /*of_values=*/false, 0);
    while (!next.done()) {
      const TileCoord source = next.at();
      const Interval rows = next.rows();
      Fragment scores{};
      Fragment gradients{};
      for (int column = kPanel;; column += kPanel) {
        const bool last = column >= problem_.head_size;
        multiply(scores, [&]() TW_LAMBDA { request(next, last, last ? 0 : column); });
        if (last) break;
      }
      for (int column = kPanel;; column += kPanel) {
        const bool last = column >= problem_.value_size;
        if (last) next.advance();
        multiply(gradients, [&]() TW_LAMBDA {
          if (!next.done()) request(next, !last, last ? 0 : column);
        });
        if (last) break;
      }
      add_ds(scores, gradients, source, rows);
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

  TW_DEVICE static int warp_down() { return threadIdx.x / kWarpSize % BiasTiling::kWarpsDown; }
  TW_DEVICE static int warp_across() { return threadIdx.x / kWarpSize / BiasTiling::kWarpsDown; }
  [[nodiscard]] TW_DEVICE int split() const {
    return static_cast<int>(blockIdx.x / BiasTiling::size(arguments_.tiling.tiles));
  }
  [[nodiscard]] TW_DEVICE TileCoord tile() const {
    const ScoreShape tiles = arguments_.tiling.tiles;
    const TileCoord at = unravel(blockIdx.x % BiasTiling::size(tiles), tiles);
    return {at.batch, at.head, at.row * BiasTiling::kRows, at.key * BiasTiling::kKeys};
  }

  // Starts copying a panel of Q and K, or of dO and V, into the buffers that are not in use.
  TW_DEVICE void request(const Sources& source, bool of_values, int column) {
    const TileCoord at = source.at();
    const int columns = (of_values ? problem_.value_size : problem_.head_size) - column;
    const auto copy = [&](auto& to, View view, int head, int first, Interval used) TW_LAMBDA {
      view.data = static_cast<Element*>(view.data) + column;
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
    stage_ ^= 1;
    copy(shared_.rows[stage_], of_values ? problem_.d.out : problem_.q, at.head, at.row,
         source.rows());
    copy(shared_.keys[stage_], of_values ? problem_.v : problem_.k, problem_.kv_head_of(at.head),
         at.key, source.keys());
    if constexpr (!kIsTuring) ptx::commit_copies();
  }

  // Adds the product of the panels that were requested last.
  template <class RequestNext>
  TW_DEVICE void multiply(Fragment& product, RequestNext request_next) {
    if constexpr (!kIsTuring) ptx::wait_for_copies<0>();
    __syncthreads();  // Those panels have landed, and no warp still reads the others.
    const auto& rows = shared_.rows[stage_];
    const auto& keys = shared_.keys[stage_];
    request_next();
    const auto own_rows = [&](int step) TW_LAMBDA {
      return Operand<kSide / 16>::load(rows, warp_down() * kSide, step);
    };
    Gemm<Mma>::nt(product, own_rows, keys, warp_across() * kSide);
  }

  TW_DEVICE static TileCoord lane_coord(TileCoord tile) {
    return {tile.batch, tile.head, tile.row + warp_down() * kSide + lane_row(),
            tile.key + warp_across() * kSide + lane_column()};
  }

  TW_DEVICE void add_ds(Fragment& scores, Fragment& gradients, TileCoord source, Interval rows) {
    const Workspace& workspace = arguments_.pass.workspace;
    const TileCoord at = lane_coord(source);
    const auto terms_of = [&](int r) TW_LAMBDA {
      const int row = clamped(at.row + Fragment::row_offset(r), rows.begin, rows.end - 1);
      return workspace.terms({at.batch, at.head, 0, row}).from(row & (workspace.tile_rows() - 1));
    };
    struct {
      decltype(terms_of) of;
      TW_DEVICE float shift(int r) const { return *of(r).shifts; }
      TW_DEVICE float delta(int r) const { return *of(r).deltas; }
      TW_DEVICE std::uint64_t dropout_state(int r) const { return *of(r).dropout_states; }
    } const terms{terms_of};
    const Sequence sequence = Sequence::of(problem_, at.batch);
    const auto mask = [&]() TW_LAMBDA {
      const Interval unmasked =
          sequence.rows_seeing_all(Interval{0, BiasTiling::kKeys} + source.key);
      if (TW_RARELY(!unmasked.contains(Interval{0, BiasTiling::kRows} + source.row)))
        mask_by_column(scores, sequence, at);
    };
    differentiate_scores<Element, kGeneral, GradientTarget::kBias>(
        scores, gradients, terms, problem_, sequence.q_offset, at, mask, []() TW_LAMBDA {});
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
    TileCoord first = lane_coord(tile());
    int part = split();
    if (shape.queries == 1) {
      part = part * BiasTiling::kWarpsDown + warp_down();
      first.row = lane_row();
    }
    if (shape.keys == 1) {
      part = part * BiasTiling::kWarpsAcross + warp_across();
      first.key = lane_column();
    }
    float* partials = arguments_.pass.workspace.bias_partials() + part * tiling.elements;
    const std::int64_t head = std::int64_t{first.batch} * shape.heads + first.head;
    for_each_element(total_, [&](float sum, int r, int c) TW_LAMBDA {
      const int row = first.row + Fragment::row_offset(r);
      const int key = first.key + Fragment::column_offset(c);
      if (row >= shape.queries || key >= shape.keys) return;
      if (tiling.parts == 1)
        return store_entry<Element>(problem_, {first.batch, first.head, row, key}, sum);
      partials[(head * shape.queries + row) * shape.keys + key] = sum;
    });
  }

  const Arguments& arguments_;
  const TypedProblem<float>& problem_;
  Shared<Element>& shared_;
  int stage_ = 0;  // Of the panels that were requested last.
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
  for (int part = lane_index() / per_warp; exists && part < tiling.parts; part += tiling.lanes)
    sum += arguments.pass.workspace.bias_partials()[part * tiling.elements + element];
  for (int bit = per_warp; bit < kWarpSize; bit *= 2) sum += __shfl_xor_sync(kWholeWarp, sum, bit);
  if (exists && lane_index() < per_warp)
    store_entry<Element>(problem, unravel(element, problem.d.bias_shape), sum);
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
