// All that the sm75 and sm80 forward kernels share. Each adds the loop that moves its tiles.
//
// A block owns one query tile, and its warps split the rows, so they never exchange a score.
// Weights go from the first product's accumulator to the second's operand without leaving their
// registers.
#pragma once

#include <type_traits>

#include "core/forward.hpp"
#include "core/schedule.hpp"
#include "cuda/common/epilogue.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/mma_product.cuh"
#include "cuda/common/mma_tiles.hpp"
#include "cuda/common/prefetch.cuh"
#include "cuda/common/tile_source.cuh"

namespace tw::cuda {

template <class ElementType, class MmaType, const MmaTiles& kTiles, bool kSwizzled = true>
struct MmaConfig {
  using Element = ElementType;
  using Mma = MmaType;
  using Shared = MmaShared<kTiles, kSwizzled>;
  static constexpr bool kModified = kTiles.modified;
  static constexpr bool kPaged = kModified;  // The plain kernels have no registers to spare.
  static constexpr int kHeadSize = kTiles.head_size;
  static constexpr int kThreads = Shared::kThreads;
  static constexpr int kWarpRows = kTiles.warp_rows;
  static constexpr int kQueryTile = Shared::QueryTile::kRows;
  static constexpr int kKeyTile = kTiles.key_tile;
  static constexpr bool kQueryInRegisters = kTiles.query_in_registers;
  static constexpr int kBlocksPerProcessor = kTiles.blocks_per_processor;
  static constexpr int kTeraflops = kTiles.teraflops;
};

struct MmaArguments {
  TypedProblem<float> problem;
  Schedule<unsigned> schedule;
};

// A thread's state, and the steps of the algorithm. Key tiles are visited last to first.
template <class Config>
class MmaForward {
 public:
  using Shared = typename Config::Shared;
  using QueryTile = typename Shared::QueryTile;
  using KeyTile = typename Shared::KeyTile;
  using QuerySource = TileSeries<QueryTile, Config::kThreads>;
  using KeySource = std::conditional_t<Config::kPaged, CacheSeries<KeyTile, Config::kThreads>,
                                       TileSeries<KeyTile, Config::kThreads>>;

  TW_DEVICE MmaForward(const MmaArguments& arguments, Shared& shared)
      : problem_(arguments.problem),
        schedule_(arguments.schedule),
        shared_(shared),
        tile_(schedule_[blockIdx.x]),
        sequence_(Sequence::of(problem_, tile_.batch)),
        keys_(sequence_.keys_seen_by_any({tile_.first_row, tile_.first_row + Config::kQueryTile})),
        first_key_(keys_.begin + (key_tiles() - 1) * Config::kKeyTile) {}

  [[nodiscard]] TW_DEVICE bool is_idle() const { return tw::is_idle(problem_, tile_); }
  [[nodiscard]] TW_DEVICE int key_tiles() const { return ceil_div(keys_.size(), Config::kKeyTile); }

  [[nodiscard]] TW_DEVICE QuerySource queries() const {
    const Interval rows{tile_.first_row, sequence_.queries};
    return {problem_.q, tile_.batch, tile_.head, rows + sequence_.query_rows.begin,
            problem_.head_size};
  }
  [[nodiscard]] TW_DEVICE KeySource keys() const {
    return key_source(problem_.k, problem_.head_size);
  }
  [[nodiscard]] TW_DEVICE KeySource values() const {
    return key_source(problem_.v, problem_.value_size);
  }

  // Once the queries are in shared memory.
  TW_DEVICE void take_queries() {
    if constexpr (Config::kQueryInRegisters) {
      TW_UNROLL
      for (int step = 0; step < kHeadSteps; ++step) query_[step] = load_query(step);
    }
  }

  // S = Q K
  TW_DEVICE void multiply_keys() {
    scores_ = {};
    Products::with_rows(
        scores_,
        [&](int step) TW_LAMBDA {
          if constexpr (Config::kQueryInRegisters) {
            return query_[step];
          } else {
            return load_query(step);
          }
        },
        shared_.k);
  }

  // S becomes P, and O is rescaled if need be.
  TW_DEVICE void weigh() {
    if (Config::kModified && first_key_ > keys_.begin) prefetch_entries<Scores>(problem_, corner());
    typename State::Rows rescale;
    // Counted from this tile, so that it takes no registers between tiles.
    const Interval unmasked = sequence_.from(corner().row, first_key_)
                                  .keys_seen_by_all(Interval{0, Config::kWarpRows} + -lane_row());
    const bool moved = state_.weigh(scores_, problem_, sequence_, {0, Config::kKeyTile}, unmasked,
                                    corner(), rescale);
    if (TW_RARELY(moved)) scale_rows(output_, rescale);
    first_key_ -= Config::kKeyTile;
  }

  // O += P V
  TW_DEVICE void accumulate_values() {
    Products::with_columns(
        output_, [&](int step) TW_LAMBDA { return Left::template round<Element>(scores_, step); },
        shared_.v);
  }

  TW_DEVICE void write_output() {
    // Worked out again, since the main loop has no registers to keep these in.
    const auto [batch, head, tile_row] = schedule_[blockIdx.x];
    const Sequence sequence = Sequence::of(problem_, batch);
    const Corner at{batch, head, tile_row + warp_row() + lane_row(), 0};
    normalise(output_, state_.finish(problem_, sequence, at, lane_column() == 0));
    store_rows<Element>(output_, problem_.out_type,
                        {problem_.out, batch, head, sequence.query_rows, {0, problem_.value_size}},
                        at.row);
  }

 private:
  using Element = typename Config::Element;
  static constexpr int kBlocks = Config::kWarpRows / 16;
  static constexpr int kHeadSteps = Config::kHeadSize / 16;
  using Scores = Accumulator<kBlocks, Config::kKeyTile>;
  using Output = Accumulator<kBlocks, Config::kHeadSize>;
  using State = RowState<Element, Scores, Config::kModified>;
  using Left = Operand<kBlocks>;
  using Products = Product<Element, typename Config::Mma>;

  TW_DEVICE static int warp_row() {
    return static_cast<int>(threadIdx.x / kWarpSize) * Config::kWarpRows;
  }
  [[nodiscard]] TW_DEVICE int first_row() const { return tile_.first_row + warp_row(); }

  [[nodiscard]] TW_DEVICE Corner corner() const {
    return {tile_.batch, tile_.head, first_row() + lane_row(), first_key_ + lane_column()};
  }

  [[nodiscard]] TW_DEVICE KeySource key_source(const View& view, int columns) const {
    const Interval keys = Interval{first_key_, keys_.end} + sequence_.key_rows.begin;
    const int head = problem_.kv_head_of(tile_.head);
    if constexpr (Config::kPaged) {
      return {problem_, view, tile_.batch, head, keys, columns};
    } else {
      return {view, tile_.batch, head, keys, columns};
    }
  }

  [[nodiscard]] TW_DEVICE Left load_query(int step) const {
    return Left::load(shared_.q, warp_row(), step);
  }

  const TypedProblem<float>& problem_;
  const Schedule<unsigned>& schedule_;
  Shared& shared_;
  const tw::QueryTile tile_;
  const Sequence sequence_;
  const Interval keys_;
  int first_key_;

  State state_;
  Left query_[Config::kQueryInRegisters ? kHeadSteps : 1];
  Scores scores_;
  Output output_{};
};

// The table entry of a kernel that takes MmaArguments.
template <class Config, void (*kFunction)(MmaArguments)>
constexpr Kernel mma_kernel(const char* name) {
  constexpr int kSharedBytes = sizeof(typename Config::Shared);
  return {.name = name,
          .type = kDTypeOf<typename Config::Element>,
          .modified = Config::kModified,
          .paged = Config::kPaged,
          .head_size = Config::kHeadSize,
          .value_size = Config::kHeadSize,
          .query_tile = Config::kQueryTile,
          .key_tile = Config::kKeyTile,
          .shared_bytes = kSharedBytes,
          .blocks_per_processor = Config::kBlocksPerProcessor,
          .teraflops = Config::kTeraflops,
          .load = [] { load_kernel(kFunction, kSharedBytes); },
          .launch =
              [](const Problem& problem, const Plan& plan, const Launch& launch) {
                const int resident = launch.device.processors * Config::kBlocksPerProcessor;
                launch_kernel(
                    kFunction,
                    {TypedProblem<float>(problem), {problem, Config::kQueryTile, resident}},
                    {plan.blocks, Config::kThreads, kSharedBytes}, launch.stream);
              }};
}

}  // namespace tw::cuda
