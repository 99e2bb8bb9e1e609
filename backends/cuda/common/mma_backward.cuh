// All that the sm75 and sm80 backward kernels share. Each adds the loop that moves its tiles.
//
// A block owns one tile of keys, and its warps split them. Scores are computed transposed, so P and
// dS go from their accumulators straight into the products for dV and dK. Only dQ sums across
// warps, and for that dS passes through shared memory.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/mma_product.cuh"
#include "cuda/common/mma_tiles.hpp"
#include "cuda/common/tile_source.cuh"
#include "cuda/ptx/atomic.cuh"

namespace tw::cuda {

template <class ElementType, class MmaType, const MmaBackwardTiles& kTiles>
struct MmaBackwardConfig {
  using Element = ElementType;
  using Mma = MmaType;
  using Shared = MmaBackwardShared<kTiles>;
  static constexpr bool kModified = kTiles.modified;
  static constexpr int kHeadSize = kTiles.head_size;
  static constexpr int kThreads = Shared::kThreads;
  static constexpr int kWarpKeys = kTiles.warp_keys;
  static constexpr int kSharers = kTiles.sharers;
  static constexpr int kRowTile = kTiles.row_tile;
  static constexpr int kKeyTile = Shared::kKeys;
  static constexpr int kBlocksPerProcessor = kTiles.blocks_per_processor;
  static constexpr int kTeraflops = kTiles.teraflops;
};

struct MmaBackwardArguments {
  Backward pass;
  KeySchedule<unsigned> schedule;
};

// A thread's share of the terms of a tile of rows, in the manner of tile_source.cuh.
template <class Terms>
struct TermSource {
  const float* tile;

  [[nodiscard]] TW_DEVICE static bool takes_part() {
    return threadIdx.x < Terms::kBytes / kChunkBytes;
  }
  [[nodiscard]] TW_DEVICE const void* chunk() const { return tile + 4 * threadIdx.x; }
  TW_DEVICE static std::uint32_t destination(const Terms& terms) {
    return ptx::shared_address(&terms) + threadIdx.x * kChunkBytes;
  }
};

// A thread's state, and the parts of a step.
template <class Config>
class MmaBackward {
 public:
  using Shared = typename Config::Shared;
  using KeySource = SingleTile<typename Shared::KeyTile, Config::kThreads>;
  using RowSource = SingleTile<typename Shared::RowTile, Config::kThreads>;
  using Job = decltype(Shared::job);
  static_assert(Shared::Terms::kBytes <= Config::kThreads * kChunkBytes);

  TW_DEVICE MmaBackward(const MmaBackwardArguments& arguments, Shared& shared)
      : problem_(arguments.pass.problem),
        workspace_(arguments.pass.workspace),
        shared_(shared),
        job_(take_job(arguments.schedule)),
        unmasked_(job_.sequence.rows_seeing_all(Interval{0, Config::kWarpKeys} + job_.first_key +
                                                warp_key())) {}

  [[nodiscard]] TW_DEVICE const Job& job() const { return job_; }

  [[nodiscard]] TW_DEVICE KeySource keys() const {
    return key_source(problem_.k, problem_.head_size);
  }
  [[nodiscard]] TW_DEVICE KeySource values() const {
    return key_source(problem_.v, problem_.value_size);
  }
  [[nodiscard]] TW_DEVICE RowSource queries(Step step) const {
    return row_source(problem_.q, step, problem_.head_size);
  }
  [[nodiscard]] TW_DEVICE RowSource d_out(Step step) const {
    return row_source(problem_.d.out, step, problem_.value_size);
  }
  [[nodiscard]] TW_DEVICE TermSource<typename Shared::Terms> terms(Step step) const {
    return {workspace_.terms(job_.place(step)).shifts};
  }

  // S, dP, P and dS; then dV += P dO and dK += dS Q. A barrier must follow before add_d_queries.
  TW_DEVICE void differentiate_keys(Step step, int stage) {
    Scores scores{};
    Scores gradients{};
    if (kRowSharers == kSharers || sharer() < kRowSharers) {
      differentiate(scores, gradients, step, stage);
      hand_over(shared_.handed[0], gradients);
      if constexpr (kSharers > 1) hand_over(shared_.handed[1], scores);
    }
    if constexpr (kSharers > 1) __syncthreads();  // P and dS are whole.
    Products::with_columns(d_values_, left_of(scores, 1), shared_.d_out[stage], first_column());
    Products::with_columns(d_keys_, left_of(gradients, 0), shared_.q[stage], first_column());
    if (TW_RARELY(problem_.deterministic) && threadIdx.x == 0)
      ptx::wait_for_count(workspace_.turn(job_.place(step)), job_.turn(step));
  }

  // dQ += dS K. A barrier must follow before end_turn.
  TW_DEVICE void add_d_queries(Step step) const {
    const int row = warp() % kRowWarps * kShareRows;
    const int column = warp() / kRowWarps * kShareWidth;
    const std::uint32_t first = ptx::shared_address(&shared_.handed[0]) + ScoreTile::block(0, row) +
                                ScoreTile::matrix_row(lane_index());
    Accumulator<kShareBlocks, kShareWidth> share{};
    const auto transposed = [&](int keys) TW_LAMBDA {
      Operand<kShareBlocks> result;
      TW_UNROLL
      for (int b = 0; b < kShareBlocks; ++b) {
        const ptx::Matrices m =
            ptx::load_matrices_transposed(first + ScoreTile::block(16 * keys, 16 * b));
        result.blocks[b] = {{m.pairs[0], m.pairs[2], m.pairs[1], m.pairs[3]}};
      }
      return result;
    };
    Products::with_columns(share, transposed, shared_.k, column);

    step.first_row += row;
    float* sums = workspace_.sums(job_.place(step)) + column * kStripRows + lane_index();
    TW_UNROLL
    for (int b = 0; b < kShareBlocks; ++b) {
      if (step.first_row + 16 * b >= job_.rows.end) break;
      TW_UNROLL
      for (int i = 0; i < kShareWidth / 2; ++i)
        ptx::add_global(sums + b * kStripRows * Config::kHeadSize + i * kWarpSize,
                        share.blocks[b][i]);
    }
  }

  TW_DEVICE void end_turn(Step step) const {
    if (TW_RARELY(problem_.deterministic) && threadIdx.x == 0)
      ptx::raise_count(workspace_.turn(job_.place(step)));
  }

  TW_DEVICE void write_gradients() {
    store_key_gradients<Element, Config::kModified>(d_keys_, d_values_, problem_, job_, warp_key(),
                                                    first_column());
  }

 private:
  using Element = typename Config::Element;
  using ScoreTile = typename Shared::ScoreTile;
  using Products = Product<Element, typename Config::Mma>;
  static constexpr int kWarps = Config::kThreads / kWarpSize;
  static constexpr int kBlocks = Config::kWarpKeys / 16;
  static constexpr int kSharers = Config::kSharers;
  static constexpr int kRowSharers = smaller(kSharers, Config::kRowTile / 16);
  static constexpr int kWarpRows = Config::kRowTile / kRowSharers;
  static constexpr int kWarpColumns = Config::kHeadSize / kSharers;
  using Scores = Transposed<Accumulator<kBlocks, kWarpRows>>;
  using Left = Operand<kBlocks>;

  // A warp's share of dQ is 32 rows high if that leaves it 16 columns.
  static constexpr int kShareSize = Config::kRowTile * Config::kHeadSize / kWarps;
  static constexpr int kShareRows = smaller(Config::kRowTile, kShareSize >= 32 * 16 ? 32 : 16);
  static constexpr int kShareBlocks = kShareRows / 16;
  static constexpr int kShareWidth = kShareSize / kShareRows;
  static constexpr int kRowWarps = Config::kRowTile / kShareRows;

  TW_DEVICE static int warp() { return static_cast<int>(threadIdx.x / kWarpSize % kWarps); }
  TW_DEVICE static int warp_key() { return warp() % (kWarps / kSharers) * Config::kWarpKeys; }
  TW_DEVICE static int sharer() { return warp() / (kWarps / kSharers); }
  TW_DEVICE static int first_column() { return sharer() * kWarpColumns; }

  // The job stays in shared memory, as the sums leave it no registers. A block that waits for its
  // turn needs every earlier job to have started, which only claiming them guarantees.
  TW_DEVICE const Job& take_job(const KeySchedule<unsigned>& schedule) {
    if (threadIdx.x == 0) {
      const unsigned index =
          problem_.deterministic ? atomicAdd(workspace_.claimed(), 1U) : blockIdx.x;
      shared_.job = Job::of(problem_, schedule[index]);
    }
    __syncthreads();  // It is there.
    return shared_.job;
  }

  [[nodiscard]] TW_DEVICE KeySource key_source(const View& view, int columns) const {
    const Sequence& sequence = job_.sequence;
    return {view,           job_.batch,    job_.kv_head, sequence.key_rows.begin,
            job_.first_key, sequence.keys, columns};
  }

  [[nodiscard]] TW_DEVICE RowSource row_source(const View& view, Step step, int columns) const {
    return {view,           job_.batch, step.head, job_.sequence.query_rows.begin,
            step.first_row, job_.rows,  columns};
  }

  TW_DEVICE void differentiate(Scores& scores, Scores& gradients, Step step, int stage) {
    const int row = sharer() * kWarpRows;
    const auto own_rows_of = [](const typename Shared::KeyTile& tile) TW_LAMBDA {
      return [&tile](int columns) TW_LAMBDA { return Left::load(tile, warp_key(), columns); };
    };
    Products::with_rows(scores.held, own_rows_of(shared_.k), shared_.q[stage], row);
    Products::with_rows(gradients.held, own_rows_of(shared_.v), shared_.d_out[stage], row);

    const Interval rows = Interval{row, row + kWarpRows} + step.first_row;
    const Corner at{job_.batch, step.head, rows.begin + lane_column(),
                    job_.first_key + warp_key() + lane_row()};
    const TermsOf<Scores> row_terms{shared_.terms[stage].from(row + lane_column())};
    const auto hide = [&]() TW_LAMBDA {
      if (TW_RARELY(!unmasked_.contains(rows))) hide_unseeing(scores, job_.sequence, at);
    };
    differentiate_scores<Element, Config::kModified>(scores, gradients, row_terms, problem_,
                                                     job_.sequence.q_offset, at, hide,
                                                     []() TW_LAMBDA {});
  }

  TW_DEVICE static void hand_over(ScoreTile& tile, const Scores& scores) {
    const std::uint32_t first =
        ptx::shared_address(&tile) + ScoreTile::block(warp_key(), sharer() * kWarpRows);
    TW_UNROLL
    for (int rows = 0; rows < kWarpRows / 16; ++rows) {
      const Left rounded = Left::template round<Element>(scores.held, rows);
      TW_UNROLL
      for (int i = 0; i < 4 * kBlocks; ++i) {
        ptx::store_shared(
            first + ScoreTile::block(i / 4 * 16, 16 * rows) + ScoreTile::word(i % 4, lane_index()),
            rounded.blocks[i / 4].pairs[i % 4]);
      }
    }
  }

  // P or dS of this warp's keys as an operand: its own, or what the sharers handed over.
  [[nodiscard]] TW_DEVICE auto left_of(const Scores& own, int handed) const {
    return [this, &own, handed](int rows) TW_LAMBDA {
      if constexpr (kSharers == 1) {
        return Left::template round<Element>(own.held, rows);
      } else {
        const std::uint32_t first = ptx::shared_address(&shared_.handed[handed]) +
                                    ScoreTile::block(warp_key(), 0) +
                                    ScoreTile::matrix_row(lane_index());
        Left result;
        TW_UNROLL
        for (int b = 0; b < kBlocks; ++b)
          result.blocks[b] = ptx::load_matrices(first + ScoreTile::block(16 * b, 16 * rows));
        return result;
      }
    };
  }

  const TypedProblem<float>& problem_;
  const Workspace& workspace_;
  Shared& shared_;
  const Job& job_;
  const Interval unmasked_;

  Accumulator<kBlocks, kWarpColumns> d_keys_{};
  Accumulator<kBlocks, kWarpColumns> d_values_{};
};

// The table entry of a kernel that takes MmaBackwardArguments.
template <class Config, void (*kFunction)(MmaBackwardArguments)>
constexpr Kernel mma_backward_kernel(const char* name) {
  constexpr int kSharedBytes = sizeof(typename Config::Shared);
  return {.name = name,
          .pass = Pass::kBackward,
          .type = kDTypeOf<typename Config::Element>,
          .modified = Config::kModified,
          .clears_unowned = true,
          .head_size = Config::kHeadSize,
          .value_size = Config::kHeadSize,
          .query_tile = Config::kRowTile,
          .key_tile = Config::kKeyTile,
          .shared_bytes = kSharedBytes,
          .blocks_per_processor = Config::kBlocksPerProcessor,
          .teraflops = Config::kTeraflops,
          .load = [] { load_kernel(kFunction, kSharedBytes); },
          .launch =
              [](const Problem& problem, const Plan& plan, const Launch& launch) {
                const int resident = launch.device.processors * Config::kBlocksPerProcessor;
                const Backward pass(problem, *plan.kernel, launch.workspace, Summing::kAtomic);
                open_backward(pass, launch.stream);
                launch_kernel(kFunction, {pass, {problem, Config::kKeyTile, resident}},
                              {plan.blocks, Config::kThreads, kSharedBytes}, launch.stream);
                close_backward(pass, launch.stream);
              }};
}

}  // namespace tw::cuda
