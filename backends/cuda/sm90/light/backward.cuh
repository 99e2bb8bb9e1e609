// The light backward kernel: see tiles.cuh. One grid has two kinds of block, which mirror each
// other and never wait for one another:
//
//                 holds      walks over    sums
//   key block     K and V    Q and dO      dK += dS Q, dV += P dO
//   query block   Q and dO   K and V       dQ += dS K
//
// Both compute S, dP and the rows' terms for themselves. That makes seven GEMMs for five, but there
// is no preprocess, no accumulator for dQ and no semaphore, and the result is deterministic.
#pragma once

#include "cuda/backward/key_job.hpp"
#include "cuda/backward/stages.hpp"
#include "cuda/key_mask/apply.cuh"
#include "cuda/mma/gemm.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/sm90/light/policies.hpp"
#include "cuda/sm90/light/tiles.cuh"

namespace tw::sm90 {

struct LightBackwardArguments {
  cuda::Backward pass;  // As the key blocks write it: under split-Q, its dK and dV are partial.
  Gradients results;
  KeyScheduler<unsigned> key_tiles;
  QueryScheduler<unsigned> query_tiles;
};

template <class Element, const LightBackwardPolicy& kPolicy>
class LightBackward {
  static constexpr ModifierSet kModifiers = kPolicy.modifiers;
  static constexpr bool kMayDrop = kModifiers.may_have(kDropoutModifier);
  using OperandTile = cuda::SharedTile<Element, kGroupRows, kPolicy.head_size>;

  struct Operands {
    OperandTile of_scores;     // Q or K.
    OperandTile of_gradients;  // dO or V.
  };

 public:
  static constexpr int kBlocksPerSm = kPolicy.blocks_per_sm;

  struct Shared {
    Operands held;
    Operands passing[2];
    OperandTile out;  // At the end, the gradients pass through it.
    cuda::TermTile<kGroupRows, kMayDrop> terms;
  };

  TW_DEVICE LightBackward(const LightBackwardArguments& arguments, Shared& shared)
      : pass_(arguments.pass),
        problem_(arguments.pass.problem),
        results_(arguments.results),
        shared_(shared) {}

  TW_DEVICE void sum_key_gradients(KeyBlock block) {
    const Job job = Job::of(pass_, block);
    if (job.first_key >= job.sequence.key_rows.size()) return;
    Gradient d_keys{};
    Gradient d_values{};
    if (const int tiles = cuda::uniform(job.walk.count()); tiles > 0) {
      HeadTile at = job.walk.first();
      const auto rows = [&](HeadTile tile) TW_LAMBDA {
        return Rows{{job.batch, tile.head, tile.first_row}, job.sequence, job.walk.rows};
      };
      start_keys(shared_.held, block, job.sequence);
      start_rows(shared_.passing[tiles % 2], rows(at));
      start_out(rows(at));
      for (int left = tiles; left > 0; --left) {
        const Operands& passing = shared_.passing[left % 2];
        const HeadTile next = job.walk.after(at);
        cuda::Transposed<Scores> scores;
        cuda::Transposed<Scores> gradients;
        finish_operands<0>();  // These rows have landed, and no warp still reads the last ones.
        const float dot = dot_rows(passing.of_gradients);
        issue_s_and_dp(scores.tile, gradients.tile, passing);
        if (left > 1) start_rows(shared_.passing[(left - 1) % 2], rows(next));
        store_terms(rows(at), dot);
        __syncthreads();  // The terms are stored, and no warp still reads O.
        if (left > 1) start_out(rows(next));

        const TileCoord coord{job.batch, at.head, at.first_row + cuda::lane_column(),
                              job.first_key + warp_row() + cuda::lane_row()};
        differentiate(scores, gradients, cuda::lane_column(), job.sequence, coord, [&]() TW_LAMBDA {
          const Interval unmasked = job.unmasked_rows(warp_row(), kStripRows);
          if (unmasked.contains(Interval{0, kGroupRows} + at.first_row)) return;
          mask_by_column(scores, job.sequence, coord);
          if (TW_RARELY(!job.holes.empty())) cuda::apply_key_mask(scores, problem_, coord);
        });
        add_key_gradients(d_keys, d_values, scores.tile, gradients.tile, passing);
        at = next;
      }
    }
    cuda::finish_key_gradients<kMayDrop>(
        d_keys, d_values, problem_, job, 0,
        [&](Gradient& gradient, const cuda::Destination& to) TW_LAMBDA {
          store_strip(shared_.out, warp_row(), gradient, problem_.d.type, to,
                      job.first_key + warp_row());
        });
  }

  TW_DEVICE void sum_query_gradients(QueryBlock block, int kv_head) {
    Sequence sequence = pass_.sequence(block.batch);
    if (block.first_row >= sequence.query_rows.size()) return;
    const Interval holes = pass_.workspace.kept_keys().trim(sequence, block.batch);
    const int first_row = block.first_row + warp_row();
    Gradient d_queries{};
    auto walk =
        cuda::uniform(key_tiles<kGroupRows>(sequence, Interval{0, kGroupRows} + block.first_row));
    if (!walk.done()) {
      const auto start_passing = [&](int first_key, int left) TW_LAMBDA {
        start_keys(shared_.passing[left % 2], {block.batch, kv_head, first_key}, sequence);
      };
      const Rows rows{block, sequence, sequence.rows_seeing_any(sequence.keys)};
      start_rows(shared_.held, rows);
      start_out(rows);
      start_passing(walk.first(), walk.remaining());
      finish_operands<1>();  // The rows have landed.
      store_terms(rows, dot_rows(shared_.held.of_gradients));

      const Interval unmasked =
          cuda::clear_of(holes, sequence.keys_seen_by_all(Interval{0, kStripRows} + first_row));
      for (; !walk.done(); walk.advance()) {
        const Operands& passing = shared_.passing[walk.remaining() % 2];
        Scores scores;
        Scores gradients;
        finish_operands<0>();  // These keys have landed, and no warp still reads the last ones.
        issue_s_and_dp(scores, gradients, passing);
        if (!walk.is_last()) start_passing(walk.span().end, walk.remaining() - 1);

        const TileCoord coord{block.batch, block.head, first_row + cuda::lane_row(),
                              walk.first() + cuda::lane_column()};
        differentiate(
            scores, gradients, warp_row() + cuda::lane_row(), sequence, coord, [&]() TW_LAMBDA {
              cuda::mask_tile(scores, problem_, sequence, holes, walk.tile(unmasked), coord);
            });
        Operand d_scores;
        round_into<Element>(d_scores, gradients);
        gemm_nn(d_queries, d_scores, passing.of_scores);
      }
    }
    d_queries.scale(problem_.typed_scale);
    store_strip(shared_.out, warp_row(), d_queries, results_.type,
                {results_.q, block.batch, block.head, sequence.query_rows, {0, problem_.head_size}},
                first_row);
  }

 private:
  using Job = cuda::KeyJob<kGroupRows, kGroupRows, /*kSparse=*/false>;
  using Scores = cuda::Accumulator<1, kGroupRows>;
  using Operand = ptx::Matrices[Scores::kSteps];
  using Gradient = cuda::Accumulator<1, kPolicy.head_size>;

  // A query tile, of which only the `live` rows may be read.
  struct Rows : QueryBlock {
    const Sequence& sequence;
    Interval live;
  };

  // ---- Copies, each of which is one group ----

  TW_DEVICE void start_keys(Operands& to, KeyBlock block, const Sequence& sequence) const {
    const QueryBlock strip{block.batch, block.kv_head, block.first_key + warp_row()};
    const int origin = sequence.key_rows.begin;
    copy_strip(to.of_scores, problem_.k, strip, origin, sequence.keys, problem_.head_size);
    copy_strip(to.of_gradients, problem_.v, strip, origin, sequence.keys, problem_.value_size);
    ptx::commit_copies();
  }

  TW_DEVICE static void copy_rows(OperandTile& to, const View& view, const Rows& rows,
                                  int columns) {
    copy_strip(to, view, {rows.batch, rows.head, rows.first_row + warp_row()},
               rows.sequence.query_rows.begin, rows.live, columns);
  }

  TW_DEVICE void start_rows(Operands& to, const Rows& rows) const {
    copy_rows(to.of_scores, problem_.q, rows, problem_.head_size);
    copy_rows(to.of_gradients, problem_.d.out, rows, problem_.value_size);
    ptx::commit_copies();
  }

  // O and the LSE, which only the terms need.
  TW_DEVICE void start_out(const Rows& rows) const {
    copy_rows(shared_.out, problem_.out, rows, problem_.value_size);
    ptx::commit_copies();
    const Interval owned = rows.sequence.query_rows;
    const int row = smaller(owned.begin + rows.first_row + term_row(), owned.end - 1);
    ptx::prefetch_to_l1(problem_.lse.at<const float>(rows.batch, rows.head, row));
  }

  // ---- The rows' terms ----

  // The row of the tile whose terms this lane computes. Two lanes have each.
  TW_DEVICE static int term_row() { return warp_row() + cuda::lane_index() % kStripRows; }

  // dO.O for term_row(). A strip's 16 are the diagonal of O dO^T, which takes mma.sync fewer
  // instructions than it would take multiply-adds.
  [[nodiscard]] TW_DEVICE float dot_rows(const OperandTile& d_out) const {
    cuda::Accumulator<1, kStripRows> products{};
    const auto out = [&](int step) TW_LAMBDA {
      return cuda::Operand<1>::load(shared_.out, warp_row(), step);
    };
    cuda::Gemm<ptx::MmaK16>::nt(products, out, d_out, warp_row());
    const int row = cuda::lane_index() % 8;
    const auto diagonal = [&](int half) TW_LAMBDA {
      const float own = products(half, 2 * half + 1);
      const float held = cuda::lane_row() % 2 == 0 ? products(half, 2 * half) : own;
      return __shfl_sync(cuda::kWholeWarp, held, 4 * row + row / 2);
    };
    const float upper = diagonal(0);
    const float lower = diagonal(1);
    return cuda::lane_index() % kStripRows < 8 ? upper : lower;
  }

  TW_DEVICE void store_terms(const Rows& rows, float dot) const {
    if (cuda::lane_index() >= kStripRows) return;
    const auto terms =
        RowTerms<float>::of<ptx::Math>(problem_, rows.sequence, rows.batch, rows.head,
                                       rows.first_row + term_row(), dot, pass_.may_have_bias);
    shared_.terms.from(term_row()).store(terms, kMayDrop);
  }

  // ---- GEMMs ----

  // A key block gets both transposed.
  TW_DEVICE void issue_s_and_dp(Scores& scores, Scores& gradients, const Operands& passing) const {
    issue_nt(scores, shared_.held.of_scores, 0, passing.of_scores);
    issue_nt(gradients, shared_.held.of_gradients, 0, passing.of_gradients);
  }

  // Waits for S and dP, and turns them into P and dS. The lane's first row is the tile's `row`.
  template <class Fragment, class Mask>
  TW_DEVICE void differentiate(Fragment& scores, Fragment& gradients, int row,
                               const Sequence& sequence, TileCoord at, Mask mask) const {
    ptx::wgmma_wait<1>();
    pin(scores);
    differentiate_scores<Element, kModifiers>(
        scores, gradients, cuda::TermsOf<Fragment>{shared_.terms.from(row)}, problem_,
        sequence.q_offset, at,
        [&]() TW_LAMBDA {
          if constexpr (kModifiers.may_have(kSoftcapModifier)) pin(gradients);
          mask();
        },
        [&]() TW_LAMBDA {
          pin(scores);
          ptx::wgmma_wait<0>();
          pin(gradients);
        });
  }

  TW_DEVICE static void pin(Scores& scores) { ptx::pin(scores.blocks[0]); }
  TW_DEVICE static void pin(cuda::Transposed<Scores>& scores) { pin(scores.tile); }

  TW_DEVICE static void add_key_gradients(Gradient& d_keys, Gradient& d_values,
                                          const Scores& weights, const Scores& d_scores,
                                          const Operands& rows) {
    Operand p;
    Operand ds;
    round_into<Element>(p, weights);
    round_into<Element>(ds, d_scores);
    issue_two_nn(d_values, p, rows.of_gradients, d_keys, ds, rows.of_scores);
    ptx::wgmma_wait<0>();
    ptx::pin(d_values.blocks[0]);
    ptx::pin(d_keys.blocks[0]);
  }

  const cuda::Backward& pass_;
  const TypedProblem<float>& problem_;
  const Gradients& results_;
  Shared& shared_;
};

// Key blocks take longest, and so come first.
template <class Block>
__global__ void __launch_bounds__(kGroupThreads, Block::kBlocksPerSm)
    light_backward_kernel(const __grid_constant__ LightBackwardArguments arguments) {
  Block block(arguments, ptx::shared_memory<typename Block::Shared>());
  ptx::start_next_grid();  // The sum of split-Q, if there is one.
  unsigned index = blockIdx.x;
  if (index < arguments.key_tiles.size())
    return block.sum_key_gradients(arguments.key_tiles[index]);
  index -= arguments.key_tiles.size();
  if (index < arguments.query_tiles.size()) {
    const QueryBlock tile = arguments.query_tiles[index];
    return block.sum_query_gradients(tile, arguments.query_tiles.kv_head_of(tile.head));
  }
  UnownedRows<true>::clear_gradients(arguments.pass.problem, arguments.results,
                                     ClearingBlocks::writer(index - arguments.query_tiles.size()));
}

template <class Block>
inline constexpr Stage kLightBackward{
    .blocks =
        [](const Problem& problem, const Launch& launch) {
          return launch.blocks + QueryScheduler<unsigned>::count(problem, kGroupRows) +
                 ClearingBlocks::of(problem);
        },
    .enqueue =
        [](const Problem& problem, const Launch& launch, const LaunchContext& context) {
          cuda::launch_kernel(light_backward_kernel<Block>,
                              {cuda::Backward(problem, launch, context, cuda::DqReduction::kNone)
                                   .writing_partials(),
                               problem.d, key_scheduler(problem, launch, kGroupRows),
                               query_scheduler(problem, launch, kGroupRows)},
                              {launch.blocks, kGroupThreads, sizeof(typename Block::Shared)},
                              context.stream);
        },
    .load =
        [] { cuda::load_kernel(light_backward_kernel<Block>, sizeof(typename Block::Shared)); }};

inline std::size_t light_backward_bytes(const Problem& problem, const Launch& launch) {
  return launch.query_splits.count() == 1
             ? cuda::KeptKeysTable::bytes(problem)
             : cuda::backward_workspace_bytes<cuda::DqReduction::kNone>(problem, launch);
}

template <class Element, const LightBackwardPolicy& kPolicy>
constexpr Kernel backward(const char* name) {
  using Block = LightBackward<Element, kPolicy>;
  return {.name = name,
          .pass = Pass::kBackward,
          .type = kDTypeOf<Element>,
          .features = kPrefill | kLight | kSplitQ | kKeyMasks | kSameTypeCache,
          .modifiers = kPolicy.modifiers,
          .head_size = kPolicy.head_size,
          .value_size = kPolicy.head_size,
          .query_tile = kGroupRows,
          .key_tile = kGroupRows,
          .shared_bytes = sizeof(typename Block::Shared),
          .blocks_per_sm = kPolicy.blocks_per_sm,
          .teraflops = kPolicy.teraflops,
          .overheads = kPolicy.overheads,
          .clears_unowned_rows = true,
          .stages = kStagesOf<cuda::kFindKeptKeys, kLightBackward<Block>,
                              cuda::kPostprocess<cuda::DqReduction::kNone>>,
          .workspace_bytes = light_backward_bytes};
}

}  // namespace tw::sm90
