// The steps of FlashAttention-2's backward pass on mma.sync, which the sm75 and sm80 kernels share
// with sm90's for short sequences. Each of those adds the main loop that moves its tiles.
//
// A block owns one key tile, and its warps split the keys. Scores are computed transposed, so P and
// dS go from their accumulators straight into the GEMMs for dV and dK. Only dQ sums across
// warps, and for that dS passes through shared memory. Blocks add to dQ's accumulator by atomics,
// unless each has all the keys of its sequence.
#pragma once

#include "cuda/backward/stages.hpp"
#include "cuda/key_mask/apply.cuh"
#include "cuda/mma/gemm.cuh"
#include "cuda/mma/policy.hpp"
#include "cuda/mma/tile_source.cuh"
#include "cuda/ptx/atomic.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/tile/epilogue.cuh"

namespace tw::cuda {

template <class ElementType, class MmaType, const MmaBackwardPolicy& kPolicy>
struct MmaBackwardConfig {
  using Element = ElementType;
  using Mma = MmaType;
  using Shared = MmaBackwardShared<Element, kPolicy>;
  static constexpr bool kModified = kPolicy.modified;
  static constexpr bool kHasAllKeys = kPolicy.has_all_keys;
  static constexpr int kHeadSize = kPolicy.head_size;
  static constexpr int kThreads = Shared::kThreads;
  static constexpr int kWarpKeys = kPolicy.warp_keys;
  static constexpr int kWarpsPerKey = kPolicy.warps_per_key;
  static constexpr int kQueryTile = kPolicy.query_tile;
  static constexpr int kKeyTile = Shared::kKeys;
  static constexpr int kBlocksPerSm = kPolicy.blocks_per_sm;
  static constexpr int kTeraflops = kPolicy.teraflops;
};

struct MmaBackwardArguments {
  Backward pass;
  KeyScheduler<unsigned> scheduler;
};

// A thread's part of the RowTerms of a query tile, in the manner of tile_source.cuh.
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

// A thread's state, and what it does for each query tile.
template <class Config>
class MmaBackward {
 public:
  using Shared = typename Config::Shared;
  using KeySource = SingleTile<typename Shared::KeyTile, Config::kThreads>;
  using RowSource = SingleTile<typename Shared::QueryTile, Config::kThreads>;
  using Job = decltype(Shared::job);
  static_assert(Shared::Terms::kBytes <= Config::kThreads * kChunkBytes);

  TW_DEVICE MmaBackward(const MmaBackwardArguments& arguments, Shared& shared)
      : problem_(arguments.pass.problem),
        workspace_(arguments.pass.workspace),
        shared_(shared),
        job_(take_job(arguments)),
        unmasked_(job_.unmasked_rows(warp_key(), Config::kWarpKeys)) {}

  [[nodiscard]] TW_DEVICE const Job& job() const { return job_; }

  [[nodiscard]] TW_DEVICE KeySource keys() const {
    return key_source(problem_.k, problem_.head_size);
  }
  [[nodiscard]] TW_DEVICE KeySource values() const {
    return key_source(problem_.v, problem_.value_size);
  }
  [[nodiscard]] TW_DEVICE RowSource queries(HeadTile at) const {
    return row_source(problem_.q, at, problem_.head_size);
  }
  [[nodiscard]] TW_DEVICE RowSource d_out(HeadTile at) const {
    return row_source(problem_.d.out, at, problem_.value_size);
  }
  [[nodiscard]] TW_DEVICE TermSource<typename Shared::Terms> terms(HeadTile at) const {
    return {workspace_.terms(job_.place(at)).shifts};
  }

  // S, dP, P and dS; then dV += P dO and dK += dS Q. A barrier must follow before dq_gemm.
  TW_DEVICE void dkdv_gemms(HeadTile at, int stage) {
    Scores scores{};
    Scores gradients{};
    score_gemms(scores, gradients, at, stage);
    if constexpr (kWarpsPerKey > 1) __syncthreads();  // Every warp has stored its P and dS.
    key_gradient_gemms(scores, gradients, stage);
    acquire_semaphore(at);
  }

  // dkdv_gemms and dq_gemm, with the fewest barriers. One must follow before release_semaphore.
  TW_DEVICE void five_gemms(HeadTile at, int stage) {
    if constexpr (kWarpsPerKey == 1) {
      dkdv_gemms(at, stage);
      __syncthreads();  // dS is stored, and this block holds the dQ semaphore.
      dq_gemm(at);
    } else {
      Scores scores{};
      Scores gradients{};
      score_gemms(scores, gradients, at, stage);
      acquire_semaphore(at);
      __syncthreads();  // P and dS are stored, and this block holds the dQ semaphore.
      dq_gemm(at);
      key_gradient_gemms(scores, gradients, stage);  // dQ's atomics run under these.
    }
  }

  // dQ += dS K. A barrier must follow before release_semaphore.
  TW_DEVICE void dq_gemm(HeadTile at) const {
    const int row = warp() % kRowWarps * kDqRows;
    const int column = warp() / kRowWarps * kDqColumns;
    const std::uint32_t first = ptx::shared_address(&shared_.exchange[0]) +
                                ScoreTile::block(0, row) +
                                ScoreTile::transposed_matrix_row(lane_index());
    Dq d_queries{};
    const auto transposed = [&](int keys) TW_LAMBDA {
      Operand<kDqBlocks> result;
      TW_UNROLL
      for (int b = 0; b < kDqBlocks; ++b) {
        result.blocks[b] =
            ptx::load_matrices_transposed(first + ScoreTile::block(16 * keys, 16 * b));
      }
      return result;
    };
    Gemm::nn(d_queries, transposed, shared_.k, column);

    at.first_row += row;
    if constexpr (Config::kHasAllKeys) {
      d_queries.scale(problem_.typed_scale);
      const Interval columns{column, smaller(column + kDqColumns, problem_.head_size)};
      store_rows<Element>(d_queries, problem_.d.type,
                          {problem_.d.q, job_.batch, at.head, job_.sequence.query_rows, columns},
                          at.first_row + lane_row());
    } else {
      add_to_dq(d_queries, at, column);
    }
  }

  TW_DEVICE void release_semaphore(HeadTile at) const {
    if (TW_RARELY(takes_turns()) && threadIdx.x == 0)
      ptx::raise_count(workspace_.semaphore(job_.place(at)), job_.turn(problem_, at).step);
  }

  TW_DEVICE void write_gradients() {
    finish_key_gradients<Config::kModified>(d_keys_, d_values_, problem_, job_, first_column(),
                                            [&](auto& gradient, const Destination& to) TW_LAMBDA {
                                              store_rows<Element>(
                                                  gradient, problem_.d.type, to,
                                                  job_.first_key + warp_key() + lane_row());
                                            });
  }

 private:
  using Element = typename Config::Element;
  using ScoreTile = typename Shared::ScoreTile;
  using Gemm = cuda::Gemm<typename Config::Mma>;
  static constexpr int kWarps = Config::kThreads / kWarpSize;
  static constexpr int kBlocks = Config::kWarpKeys / 16;
  static constexpr int kWarpsPerKey = Config::kWarpsPerKey;
  static constexpr int kRowSplit = smaller(kWarpsPerKey, Config::kQueryTile / 16);
  static constexpr int kWarpRows = Config::kQueryTile / kRowSplit;
  static constexpr int kWarpColumns = Config::kHeadSize / kWarpsPerKey;
  using Scores = Transposed<Accumulator<kBlocks, kWarpRows>>;
  using AOperand = Operand<kBlocks>;

  // A warp's part of dQ is 32 rows high if that leaves it 16 columns.
  static constexpr int kDqSize = Config::kQueryTile * Config::kHeadSize / kWarps;
  static constexpr int kDqRows = smaller(Config::kQueryTile, kDqSize >= 32 * 16 ? 32 : 16);
  static constexpr int kDqBlocks = kDqRows / 16;
  static constexpr int kDqColumns = kDqSize / kDqRows;
  static constexpr int kRowWarps = Config::kQueryTile / kDqRows;
  using Dq = Accumulator<kDqBlocks, kDqColumns>;

  TW_DEVICE static int warp() { return static_cast<int>(threadIdx.x / kWarpSize % kWarps); }
  TW_DEVICE static int warp_key() { return warp() % (kWarps / kWarpsPerKey) * Config::kWarpKeys; }
  TW_DEVICE static int split_index() { return warp() / (kWarps / kWarpsPerKey); }
  TW_DEVICE static int first_column() { return split_index() * kWarpColumns; }

  [[nodiscard]] TW_DEVICE bool takes_turns() const {
    return !Config::kHasAllKeys && problem_.deterministic;
  }

  // The job stays in shared memory, as the accumulators leave it no registers. A block that waits
  // on the dQ semaphore needs every earlier job to have started, which only an atomic counter
  // guarantees.
  TW_DEVICE const Job& take_job(const MmaBackwardArguments& arguments) {
    if (threadIdx.x == 0) {
      const unsigned index =
          takes_turns() ? atomicAdd(workspace_.next_key_block(), 1U) : blockIdx.x;
      shared_.job = Job::of(arguments.pass, arguments.scheduler[index]);
    }
    __syncthreads();  // The job is in shared memory.
    return shared_.job;
  }

  [[nodiscard]] TW_DEVICE KeySource key_source(const View& view, int columns) const {
    const Sequence& sequence = job_.sequence;
    return {view,           job_.batch,
            job_.kv_head,   sequence.key_rows.begin,
            job_.first_key, job_.live_keys(problem_),
            columns};
  }

  [[nodiscard]] TW_DEVICE RowSource row_source(const View& view, HeadTile at, int columns) const {
    return {view,         job_.batch,     at.head, job_.sequence.query_rows.begin,
            at.first_row, job_.walk.rows, columns};
  }

  TW_DEVICE void score_gemms(Scores& scores, Scores& gradients, HeadTile at, int stage) {
    if (kRowSplit < kWarpsPerKey && split_index() >= kRowSplit) return;
    differentiate(scores, gradients, at, stage);
    store_for_exchange(shared_.exchange[0], gradients);
    if constexpr (kWarpsPerKey > 1) store_for_exchange(shared_.exchange[1], scores);
  }

  TW_DEVICE void key_gradient_gemms(const Scores& scores, const Scores& gradients, int stage) {
    Gemm::nn(d_values_, operand_of(scores, 1), shared_.d_out[stage], first_column());
    Gemm::nn(d_keys_, operand_of(gradients, 0), shared_.q[stage], first_column());
  }

  TW_DEVICE void add_to_dq(const Dq& d_queries, HeadTile at, int column) const {
    float* accumulator =
        workspace_.dq_accumulator(job_.place(at)) + column * kStripRows + lane_index();
    TW_UNROLL
    for (int b = 0; b < kDqBlocks; ++b) {
      if (at.first_row + 16 * b >= job_.walk.rows.end) break;
      TW_UNROLL
      for (int i = 0; i < kDqColumns / 2; ++i)
        ptx::add_global(accumulator + b * kStripRows * Config::kHeadSize + i * kWarpSize,
                        d_queries.blocks[b][i]);
    }
  }

  TW_DEVICE void acquire_semaphore(HeadTile at) const {
    if (TW_RARELY(takes_turns()) && threadIdx.x == 0)
      ptx::wait_for_count(workspace_.semaphore(job_.place(at)), job_.turn(problem_, at).after);
  }

  TW_DEVICE void differentiate(Scores& scores, Scores& gradients, HeadTile at, int stage) {
    const int row = split_index() * kWarpRows;
    const auto own_rows_of = [](const typename Shared::KeyTile& tile) TW_LAMBDA {
      return [&tile](int columns) TW_LAMBDA { return AOperand::load(tile, warp_key(), columns); };
    };
    Gemm::nt(scores.tile, own_rows_of(shared_.k), shared_.q[stage], row);
    Gemm::nt(gradients.tile, own_rows_of(shared_.v), shared_.d_out[stage], row);

    const Interval rows = Interval{row, row + kWarpRows} + at.first_row;
    const TileCoord coord{job_.batch, at.head, rows.begin + lane_column(),
                          job_.first_key + warp_key() + lane_row()};
    const TermsOf<Scores> row_terms{shared_.terms[stage].from(row + lane_column())};
    const auto mask = [&]() TW_LAMBDA {
      if (Config::kHasAllKeys || TW_RARELY(!unmasked_.contains(rows))) {
        mask_by_column(scores, job_.sequence, coord);
        if (!job_.holes.empty()) apply_key_mask(scores, problem_, coord);
      }
      if constexpr (Config::kModified) mask_by_cells(scores, problem_.cells, coord);
    };
    differentiate_scores<Element, general_if(Config::kModified)>(scores, gradients, row_terms,
                                                                 problem_, job_.sequence.q_offset,
                                                                 coord, mask, []() TW_LAMBDA {});
  }

  TW_DEVICE static void store_for_exchange(ScoreTile& tile, const Scores& scores) {
    const std::uint32_t first =
        ptx::shared_address(&tile) + ScoreTile::block(warp_key(), split_index() * kWarpRows);
    TW_UNROLL
    for (int rows = 0; rows < kWarpRows / 16; ++rows) {
      const AOperand rounded = AOperand::template round<Element>(scores.tile, rows);
      TW_UNROLL
      for (int i = 0; i < 4 * kBlocks; ++i) {
        ptx::store_shared(
            first + ScoreTile::block(i / 4 * 16, 16 * rows) + ScoreTile::word(i % 4, lane_index()),
            rounded.blocks[i / 4].pairs[i % 4]);
      }
    }
  }

  // P or dS of this warp's keys as an A operand: from its registers, or from the warps that
  // share those keys.
  [[nodiscard]] TW_DEVICE auto operand_of(const Scores& own, int index) const {
    return [this, &own, index](int rows) TW_LAMBDA {
      if constexpr (kWarpsPerKey == 1) {
        return AOperand::template round<Element>(own.tile, rows);
      } else {
        const std::uint32_t first = ptx::shared_address(&shared_.exchange[index]) +
                                    ScoreTile::block(warp_key(), 0) +
                                    ScoreTile::matrix_row(lane_index());
        AOperand result;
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

template <class Config, void (*kFunction)(MmaBackwardArguments)>
inline constexpr Stage kMmaBackward{
    .enqueue =
        [](const Problem& problem, const Launch& launch, const LaunchContext& context) {
          constexpr auto kReduction =
              Config::kHasAllKeys ? DqReduction::kNone : DqReduction::kAtomic;
          launch_kernel(kFunction,
                        {Backward(problem, launch, context, kReduction).writing_partials(),
                         key_scheduler(problem, launch, Config::kKeyTile)},
                        {launch.blocks, Config::kThreads, sizeof(typename Config::Shared)},
                        context.stream);
        },
    .load = [] { load_kernel(kFunction, sizeof(typename Config::Shared)); }};

// The part of a table entry that does not depend on how dQ is summed.
template <class Config>
constexpr Kernel describe_mma_backward(const char* name) {
  return {.name = name,
          .pass = Pass::kBackward,
          .type = kDTypeOf<typename Config::Element>,
          .features = kPrefill | kKeyMasks | kSameTypeCache,
          .modifiers = general_if(Config::kModified),
          .head_size = Config::kHeadSize,
          .value_size = Config::kHeadSize,
          .query_tile = Config::kQueryTile,
          .key_tile = Config::kKeyTile,
          .shared_bytes = sizeof(typename Config::Shared),
          .blocks_per_sm = Config::kBlocksPerSm,
          .teraflops = Config::kTeraflops,
          .stages = {}};
}

// The table entry of a kernel that sums dQ by atomics.
template <class Config, void (*kFunction)(MmaBackwardArguments)>
constexpr Kernel mma_backward_kernel(const char* name) {
  Kernel kernel = describe_mma_backward<Config>(name);
  kernel.features |= kSplitQ | (Config::kModified ? kBlockMasks : 0);
  kernel.clears_unowned_rows = true;
  kernel.stages = kBackwardStages<DqReduction::kAtomic, kMmaBackward<Config, kFunction>>;
  kernel.workspace_bytes = backward_workspace_bytes<DqReduction::kAtomic>;
  return kernel;
}

}  // namespace tw::cuda
