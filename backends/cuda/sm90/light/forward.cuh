// The light forward kernel: see tiles.cuh.
//
// Its rows are GQA-packed by strips, and a strip is 16 tokens of one head. Each warp takes one, so
// masks and modifiers see a single head, as they do in every other kernel. The strips that a group
// has in a tile of 64 tokens are numbered by token and then by head, and each block takes four:
//
//   group of 1   tokens 0-15, 16-31, 32-47 and 48-63 of one head
//   group of 4   tokens 0-15 of four heads; the next block has tokens 16-31, or ends at once
#pragma once

#include "core/forward.hpp"
#include "cuda/key_mask/apply.cuh"
#include "cuda/key_mask/kept_keys.hpp"
#include "cuda/mma/async_copies.cuh"
#include "cuda/mma/tile_source.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/sm90/light/policies.hpp"
#include "cuda/sm90/light/tiles.cuh"
#include "cuda/tile/empty_rows.cuh"
#include "cuda/tile/prefetch.cuh"

namespace tw::sm90 {

struct LightForwardArguments {
  TypedProblem<float> problem;
  QueryScheduler<unsigned> scheduler;
  cuda::KeptKeysTable kept_keys;
  Divisor group;
};

template <class Element, const LightForwardPolicy& kPolicy>
class LightForward {
 public:
  static constexpr int kBlocksPerSm = kPolicy.blocks_per_sm;
  using QueryTile = cuda::SharedTile<Element, kGroupRows, kPolicy.head_size>;
  using KeyTile = cuda::SharedTile<Element, kPolicy.key_tile, kPolicy.head_size>;
  using ValueTile = cuda::SharedTile<Element, kPolicy.key_tile, kPolicy.value_size>;

  struct Shared {
    QueryTile q;  // At the end, O passes through it.
    KeyTile k[kPolicy.stages];
    ValueTile v[kPolicy.stages];
  };

  TW_DEVICE LightForward(const LightForwardArguments& arguments, Shared& shared)
      : arguments_(arguments), problem_(arguments.problem), shared_(shared) {}

  TW_DEVICE void run(QueryBlock tile) {
    const auto [kv_head, part] = arguments_.group.divide(tile.head);
    const auto strip_of = [&, first = kGroupWarps * part, heads = tile.head - part](int warp)
                              TW_LAMBDA -> QueryBlock {
      const auto [nth, head] = arguments_.group.divide(first + warp);
      return {tile.batch, heads + head, tile.first_row + kStripRows * nth};
    };
    if (arguments_.scheduler.is_idle(problem_, strip_of(0))) return;
    strip_ = strip_of(cuda::uniform(warp_row() / kStripRows));
    sequence_ = arguments_.scheduler.sequence(problem_, tile.batch);
    // A tile that is all padding, unless it is the first: write_empty_rows needs over 64 rows.
    if (tile.first_row >= larger(sequence_.queries, kGroupRows)) {
      const Interval owned = sequence_.query_rows;
      const Interval rows = Interval{0, kStripRows} + (owned.begin + strip_.first_row);
      return cuda::write_empty_rows(problem_, strip_.batch, strip_.head, rows.within(owned));
    }
    holes_ = arguments_.kept_keys.trim(sequence_, tile.batch);

    const Interval keys = sequence_.keys_seen_by_any(
        {strip_of(0).first_row, strip_of(kGroupWarps - 1).first_row + kStripRows});
    if (!keys.empty()) main_loop(kv_head, keys);

    normalise(output_,
              state_.finish(problem_, scales(), sequence_, coord(0), cuda::lane_column() == 0));
    store_strip(
        shared_.q, warp_row(), output_, problem_.out_type,
        {problem_.out, strip_.batch, strip_.head, sequence_.query_rows, {0, problem_.value_size}},
        strip_.first_row);
  }

 private:
  static constexpr int kStages = kPolicy.stages;
  static constexpr bool kModified = !kPolicy.modifiers.is_plain();
  using Walk = TileWalk<kPolicy.key_tile, Order::kDescending>;
  using Scores = cuda::Accumulator<1, kPolicy.key_tile>;
  using State = RowState<Element, Scores, kModified, Ceiling::kHigh>;

  // Copies go K, V, K, V and so on, and a buffer is refilled at the first barrier after its GEMM.
  // Past the last tile they are empty groups, so that every wait has the same count.
  TW_DEVICE void main_loop(int kv_head, Interval keys) {
    Walk walk = cuda::uniform(Walk::over(keys));
    const Interval last = Interval{walk.first(), keys.end} + sequence_.key_rows.begin;
    cuda::TileSeries<KeyTile, kGroupThreads> k(problem_.k, strip_.batch, kv_head, last,
                                               problem_.head_size);
    cuda::TileSeries<ValueTile, kGroupThreads> v(problem_.v, strip_.batch, kv_head, last,
                                                 problem_.value_size);
    const auto start = [&](auto& buffer, auto& source, int tiles_ahead) TW_LAMBDA {
      if (tiles_ahead < walk.remaining()) return cuda::start_copy(buffer, source);
      ptx::commit_copies();
    };
    copy_strip(shared_.q, problem_.q, strip_, sequence_.query_rows.begin, {0, sequence_.queries},
               problem_.head_size);  // These copies join the first group of K.
    TW_NO_UNROLL
    for (int stage = 0; stage < kStages; ++stage) {
      start(shared_.k[stage], k, stage);
      start(shared_.v[stage], v, stage);
    }

    for (int step = 0; !walk.done(); ++step, walk.advance()) {
      const int stage = step % kStages;
      Scores scores;
      finish_operands<2 * kStages - 2>();  // K has landed, and no warp still reads the last V.
      issue_nt(scores, shared_.q, 0, shared_.k[stage]);
      if (step > 0) start(shared_.v[(step - 1) % kStages], v, kStages - 1);
      ptx::wgmma_wait<0>();
      ptx::pin(scores.blocks[0]);
      __syncthreads();  // No warp still reads K.
      start(shared_.k[stage], k, kStages);

      softmax_step(scores, walk);
      ptx::Matrices weights[Scores::kSteps];
      round_into<Element>(weights, scores);
      finish_operands<2 * kStages - 1>();  // V has landed.
      gemm_nn(output_, weights, shared_.v[stage]);
    }
  }

  // S becomes P, and O is rescaled if a row max has risen.
  TW_DEVICE void softmax_step(Scores& scores, Walk walk) {
    const TileCoord at = coord(walk.first());
    if (kModified && !walk.is_last()) cuda::prefetch_entries<Scores>(problem_, at);
    const Interval unmasked = cuda::clear_of(
        holes_, sequence_.keys_seen_by_all(Interval{0, kStripRows} + strip_.first_row));
    State::to_logits(scores, problem_, scales(), sequence_, Tile{}, at);
    cuda::mask_tile(scores, problem_, sequence_, holes_, walk.tile(unmasked), at);
    typename State::Update update;
    state_.update_max(scores, scales(), update);
    state_.exponentiate(scores, problem_, scales(), at, update);
    if (TW_RARELY(update.rescales)) scale_rows(output_, update.rescale);
  }

  [[nodiscard]] TW_DEVICE ScoreScales<float> scales() const {
    constexpr ModifierSet kCompiled = kPolicy.modifiers;
    return problem_.scales.within(kCompiled);
  }

  [[nodiscard]] TW_DEVICE TileCoord coord(int first_key) const {
    return {strip_.batch, strip_.head, strip_.first_row + cuda::lane_row(),
            first_key + cuda::lane_column()};
  }

  const LightForwardArguments& arguments_;
  const TypedProblem<float>& problem_;
  Shared& shared_;

  QueryBlock strip_{};
  Sequence sequence_;
  Interval holes_;
  State state_;
  cuda::Accumulator<1, kPolicy.value_size> output_{};
};

template <class Block>
__global__ void __launch_bounds__(kGroupThreads, Block::kBlocksPerSm)
    light_forward_kernel(const __grid_constant__ LightForwardArguments arguments) {
  const unsigned tiles = arguments.scheduler.size();
  if (TW_RARELY(blockIdx.x >= tiles)) {
    return UnownedRows<true>::clear_outputs(arguments.problem,
                                            ClearingBlocks::writer(blockIdx.x - tiles));
  }
  Block(arguments, ptx::shared_memory<typename Block::Shared>())
      .run(arguments.scheduler[blockIdx.x]);
}

template <class Block>
inline constexpr Stage kLightForward{
    .blocks = [](const Problem& problem,
                 const Launch& launch) { return launch.blocks + ClearingBlocks::of(problem); },
    .enqueue =
        [](const Problem& problem, const Launch& launch, const LaunchContext& context) {
          cuda::launch_kernel(light_forward_kernel<Block>,
                              {cuda::with_key_mask_apart(problem),
                               query_scheduler(problem, launch, kGroupRows),
                               {problem, context.workspace},
                               Divisor(problem.group_size())},
                              {launch.blocks, kGroupThreads, sizeof(typename Block::Shared)},
                              context.stream);
        },
    .load = [] { cuda::load_kernel(light_forward_kernel<Block>, sizeof(typename Block::Shared)); }};

template <class Element, const LightForwardPolicy& kPolicy>
constexpr Kernel forward(const char* name) {
  using Block = LightForward<Element, kPolicy>;
  return {.name = name,
          .type = kDTypeOf<Element>,
          .features = kPrefill | kLight | kKeyMasks | kSameTypeCache,
          .modifiers = kPolicy.modifiers,
          .head_size = kPolicy.head_size,
          .value_size = kPolicy.value_size,
          .query_tile = kGroupRows,
          .key_tile = kPolicy.key_tile,
          .shared_bytes = sizeof(typename Block::Shared),
          .blocks_per_sm = kPolicy.blocks_per_sm,
          .teraflops = kPolicy.teraflops,
          .overheads = kPolicy.overheads,
          .clears_unowned_rows = true,
          .stages = kStagesOf<cuda::kFindKeptKeys, kLightForward<Block>>,
          .workspace_bytes = [](const Problem& problem, const Launch&) {
            return cuda::KeptKeysTable::bytes(problem);
          }};
}

}  // namespace tw::sm90
