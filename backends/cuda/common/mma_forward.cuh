// All that the sm75 and sm80 forward kernels share. Each adds the loop that moves its tiles.
//
// A block owns one query tile, and its warps split the rows, so they never exchange a score.
// Weights go from the first product's accumulator to the second's operand without leaving their
// registers.
#pragma once

#include "core/forward.hpp"
#include "core/schedule.hpp"
#include "cuda/common/epilogue.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/mma_tiles.hpp"
#include "cuda/common/prefetch.cuh"
#include "cuda/ptx/mma.cuh"

namespace tw::cuda {

template <class ElementType, class MmaType, const MmaTiles& kTiles, bool kSwizzled = true>
struct MmaConfig {
  using Element = ElementType;
  using Mma = MmaType;
  using Shared = MmaShared<kTiles, kSwizzled>;
  static constexpr bool kModified = kTiles.modified;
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

// One thread's share of a tile in global memory. What lies past the rows in use, or past the head
// size, reads as zeros; so a stray NaN never reaches a product.
template <class Tile, int kThreads>
class TileSource {
 public:
  using Pattern = CopyPattern<Tile, kThreads>;

  TW_DEVICE TileSource(const View& view, int batch, int head, Interval rows, int columns)
      : stride_(view.row_stride),
        first_(view.at<const std::uint16_t>(batch, head, rows.begin + row()) + column()),
        rows_left_(rows.end - rows.begin - row()),
        columns_left_(columns - column()) {}

  // Calls visit(move, source, exists) for each of this thread's chunks, then steps one tile back.
  template <class Visit>
  TW_DEVICE void take(Visit visit) {
    TW_UNROLL
    for (int move = 0; move < Pattern::kMoves; ++move) {
      const int rows = Pattern::rows(move);
      const int columns = Pattern::chunks(move) * kChunkColumns;
      visit(move, first_ + rows * stride_ + columns, rows < rows_left_ && columns < columns_left_);
    }
    first_ -= Tile::kRows * stride_;
    rows_left_ = Tile::kRows;  // Only the last tile can be short, so main loops test no row.
  }

  TW_DEVICE static std::uint32_t destination(const Tile& tile, int move) {
    return ptx::shared_address(&tile) + Pattern::offset(thread(), move);
  }

 private:
  TW_DEVICE static int thread() { return static_cast<int>(threadIdx.x % kThreads); }
  TW_DEVICE static int row() { return Pattern::first_row(thread()); }
  TW_DEVICE static int column() { return Pattern::first_chunk(thread()) * kChunkColumns; }

  std::int64_t stride_;
  const std::uint16_t* first_;
  int rows_left_;
  int columns_left_;
};

// A thread's state, and the steps of the algorithm. Key tiles are visited last to first.
template <class Config>
class MmaForward {
 public:
  using Shared = typename Config::Shared;
  using QueryTile = typename Shared::QueryTile;
  using KeyTile = typename Shared::KeyTile;
  using QuerySource = TileSource<QueryTile, Config::kThreads>;
  using KeySource = TileSource<KeyTile, Config::kThreads>;

  TW_DEVICE MmaForward(const MmaArguments& arguments, Shared& shared)
      : problem_(arguments.problem),
        schedule_(arguments.schedule),
        shared_(shared),
        tile_(schedule_[blockIdx.x]),
        sequence_(Sequence::of(problem_, tile_.batch)),
        keys_(sequence_.keys_seen_by_any({tile_.first_row, tile_.first_row + Config::kQueryTile})),
        first_key_(keys_.begin + (key_tiles() - 1) * Config::kKeyTile),
        unmasked_(sequence_.keys_seen_by_all({first_row(), first_row() + Config::kWarpRows})) {}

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
      for (int step = 0; step < kHeadSteps; ++step) load_query(query_[step], step);
    }
  }

  // S = Q K
  TW_DEVICE void multiply_keys() {
    const std::uint32_t block = KeyTile::row_major_block(0, lane_index());
    scores_ = {};
    TW_UNROLL
    for (int step = 0; step < kHeadSteps; ++step) {
      Operand& query = query_[Config::kQueryInRegisters ? step : 0];
      if constexpr (!Config::kQueryInRegisters) load_query(query, step);
      TW_UNROLL
      for (int keys = 0; keys < Scores::kSteps; ++keys) {
        const std::uint32_t offset = KeyTile::step(block, 16 * keys, 2 * step);
        multiply(scores_, keys, query,
                 ptx::load_matrices(ptx::shared_address(&shared_.k) + offset));
      }
    }
  }

  // S becomes P, and O is rescaled if need be.
  TW_DEVICE void weigh() {
    if (Config::kModified && first_key_ > keys_.begin) prefetch_entries<Scores>(problem_, corner());
    typename State::Rows rescale;
    const bool moved =
        state_.weigh(scores_, problem_, sequence_, {first_key_, first_key_ + Config::kKeyTile},
                     unmasked_, corner(), rescale);
    if (TW_RARELY(moved)) scale_rows(output_, rescale);
    first_key_ -= Config::kKeyTile;
  }

  // O += P V
  TW_DEVICE void accumulate_values() {
    const std::uint32_t block = KeyTile::column_major_block(0, lane_index());
    TW_UNROLL
    for (int step = 0; step < Scores::kSteps; ++step) {
      Operand weights;
      TW_UNROLL
      for (int b = 0; b < kBlocks; ++b) weights[b] = scores_.template packed<Element>(b, step);
      TW_UNROLL
      for (int columns = 0; columns < kHeadSteps; ++columns) {
        const std::uint32_t offset = KeyTile::step(block, 16 * step, 2 * columns);
        multiply(output_, columns, weights,
                 ptx::load_matrices_transposed(ptx::shared_address(&shared_.v) + offset));
      }
    }
  }

  TW_DEVICE void write_output() {
    // Worked out again, since the main loop has no registers to keep these in.
    const auto [batch, head, tile_row] = schedule_[ptx::block_index_afresh()];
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
  using Operand = ptx::Matrices[kBlocks];  // 16 columns of all the warp's rows.

  TW_DEVICE static int warp_row() {
    return static_cast<int>(threadIdx.x / kWarpSize) * Config::kWarpRows;
  }
  [[nodiscard]] TW_DEVICE int first_row() const { return tile_.first_row + warp_row(); }

  [[nodiscard]] TW_DEVICE Corner corner() const {
    return {tile_.batch, tile_.head, first_row() + lane_row(), first_key_ + lane_column()};
  }

  [[nodiscard]] TW_DEVICE KeySource key_source(const View& view, int columns) const {
    const Interval keys = Interval{first_key_, keys_.end} + sequence_.key_rows.begin;
    return {view, tile_.batch, problem_.kv_head_of(tile_.head), keys, columns};
  }

  TW_DEVICE void load_query(Operand& query, int step) const {
    const std::uint32_t block = QueryTile::column_major_block(warp_row(), lane_index());
    TW_UNROLL
    for (int b = 0; b < kBlocks; ++b) {
      query[b] = ptx::load_matrices(ptx::shared_address(&shared_.q) +
                                    QueryTile::step(block, 16 * b, 2 * step));
    }
  }

  // Adds a * b to columns 16 step to 16 step + 15.
  template <class Sum>
  TW_DEVICE static void multiply(Sum& sum, int step, const Operand& a, const ptx::Matrices& b) {
    TW_UNROLL
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const int block = i / 2;
      const int half = i % 2;
      Config::Mma::template multiply<Element>(&sum.blocks[block][8 * step + 4 * half], a[block],
                                              b.pairs[2 * half], b.pairs[2 * half + 1]);
    }
  }

  const TypedProblem<float>& problem_;
  const Schedule<unsigned>& schedule_;
  Shared& shared_;
  const tw::QueryTile tile_;
  const Sequence sequence_;
  const Interval keys_;
  int first_key_;
  const Interval unmasked_;

  State state_;
  Operand query_[Config::kQueryInRegisters ? kHeadSteps : 1];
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
