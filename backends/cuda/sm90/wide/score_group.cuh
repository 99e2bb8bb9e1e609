// The score warpgroup of the wide kernel: S = Q K with Q in registers, and the softmax. Between
// jobs its registers are free, so it also takes the block's next job.
#pragma once

#include "core/cache.hpp"
#include "cuda/sm90/gemm.cuh"
#include "cuda/sm90/wide/jobs.cuh"
#include "cuda/sm90/wide/queries.cuh"

namespace tw::sm90 {

template <class Config>
class ScoreGroup {
 public:
  TW_DEVICE ScoreGroup(const ServingArguments& arguments, WideShared<Config>& shared)
      : arguments_(arguments), problem_(arguments.problem), shared_(shared) {}

  TW_DEVICE void run(int warp) {
    ptx::wait_for_previous_grid();  // The scheduler's, if there is one.
    for (int nth = 0;; ++nth) {
      WideJob& job = shared_.jobs[nth % 2];
      if (warp == 0) post_job<Config>(job, arguments_, nth == 0);
      ptx::barrier_sync(kScoreGroup, kGroupThreads);  // The job is posted.
      const bool is_over = cuda::uniform(job.batch) == ServingJob::kNone;
      const int tiles = is_over ? 0 : cuda::uniform(job.tiles);
      // Waiting for a job's keys keeps this group from getting two jobs ahead of the others.
      if (tiles == 0) {
        ptx::barrier_sync_unaligned(kJobPosted, Config::kThreads);
      } else {
        ptx::barrier_arrive(kJobPosted, Config::kThreads);
      }
      if (is_over) break;
      Softmax softmax({-kInfinity<float>, 0});
      if (tiles != 0) main_loop(job, tiles, softmax);
      for_each_row<Scores>([&](int r) TW_LAMBDA { finish_row(job, softmax, r); });
      shared_.factors_posted.arrive();
    }
  }

 private:
  using Element = typename Config::Element;
  using Scores = typename Config::Scores;
  using Softmax = OnlineSoftmax<Scores, Element, Ceiling::kHigh>;
  using Queries = typename Config::Queries;
  using Position = PipelineState<Config::kStages>;

  // ---- The schedule ----

  // P(j) is released only as Q K(j+1) ends, which puts P V(j) under the next softmax.
  TW_DEVICE void main_loop(const WideJob& job, int tiles, Softmax& softmax) {
    Queries queries;
    int entry = entry_of(job, 0);
    load_queries<Config>(queries, shared_.q_tail, arguments_, job);
    const Interval plain_tiles = cuda::uniform(job.plain_tiles);
    Position last;
    TW_NO_UNROLL
    for (int tile = 0; tile < tiles; ++tile, last = slot_, slot_.advance()) {
      Scores scores;
      shared_.keys_full[slot_.stage].wait(slot_.phase);
      if (!Config::kLatent && tile > 0) shared_.values_full[last.stage].wait(last.phase);
      ptx::fence_async_proxy();  // K, V and the last P were written through the generic proxy.
      issue_qk(scores, queries, [&]() TW_LAMBDA {
        if (tile > 0) shared_.weights_full[last.stage].arrive();
      });
      unsigned listed = cuda::kWholeWarp;
      if (problem_.top_k) {
        listed = __ballot_sync(cuda::kWholeWarp, job.list.sees(entry));
        entry = entry_of(job, tile + 1);
      }
      const bool is_plain = plain_tiles.contains({tile, tile + 1}) & (listed == cuda::kWholeWarp);
      ptx::wgmma_wait<0>();
      ptx::pin(scores.blocks[0]);
      if constexpr (Config::kFp8) scores.scale(scale_of(problem_.k_scale, job.batch, job.kv_head));
      if (TW_RARELY(!is_plain)) to_logits(job, tile, listed, scores);
      softmax_step(job, tile, scores, softmax);
    }
    if constexpr (!Config::kLatent) shared_.values_full[last.stage].wait(last.phase);
    ptx::fence_async_proxy();
    shared_.weights_full[last.stage].arrive();
  }

  // ---- The parts of a step ----

  template <class NearEnd>
  TW_DEVICE void issue_qk(Scores& scores, Queries& queries, NearEnd near_end) const {
    constexpr int kNearEnd = 448;  // The rest of Q K covers the time that P V takes to start.
    const ptx::Descriptor keys = operand(shared_.stages[slot_.stage].k);
    const ptx::Descriptor tail = operand(shared_.q_tail).unhoisted();
    ptx::pin(queries);
    ptx::wgmma_fence();
    TW_UNROLL
    for (int column = 0; column < Config::kHeadSize; column += 16) {
      const std::uint64_t b = keys.at(Config::KeyTile::offset(0, column / 8));
      if (column == kNearEnd) {
        near_end();
        ptx::wgmma_fence();
      }
      if (column < Config::kHeldColumns) {
        ptx::wgmma<Element, false>(scores.blocks[0], queries[column / 16], b, column > 0);
      } else {
        ptx::wgmma<Element, false>(
            scores.blocks[0], tail.at((column - Config::kHeldColumns) * sizeof(Element)), b, true);
      }
    }
    ptx::wgmma_commit();
  }

  // Each lane reads one of a tile's entries in the top-k list. Past the job's end, it is the last.
  [[nodiscard]] TW_DEVICE int entry_of(const WideJob& job, int tile) const {
    static_assert(Config::kKeyTile == cuda::kWarpSize);
    if (!problem_.top_k) return 0;
    return *job.list.entry(smaller(first_key(job, tile) + cuda::lane_index(), job.keys.end - 1));
  }

  TW_DEVICE static int first_key(const WideJob& job, int tile) {
    return job.keys.begin + tile * Config::kKeyTile;
  }

  // Modifies and masks the scores. `listed` has a bit for each place that top-k leaves a key.
  TW_DEVICE void to_logits(const WideJob& job, int tile, unsigned listed, Scores& scores) const {
    const Tile span = Tile::of(Interval{0, Config::kKeyTile} + first_key(job, tile), job.unmasked);
    for_each_row_apart(job, tile, scores, [&](auto& row, TileCoord at) TW_LAMBDA {
      RowState<Element, cuda::RowOf<Scores>, true>::to_logits(
          row, problem_, Config::scales_of(problem_), job.sequence, span, at);
      if (!Config::kModified && problem_.tree_mask)
        mask_by_tree(row, problem_, job.sequence.q_offset, at);
    });
    listed >>= cuda::lane_column();
    for_each_element(scores, [&](float& score, int, int c) TW_LAMBDA {
      if ((listed >> Scores::column_offset(c) & 1) == 0) score = -kInfinity<float>;
    });
  }

  // S becomes P, in shared memory. The next Q K waits for this, so it skips the row max.
  TW_DEVICE void softmax_step(const WideJob& job, int tile, Scores& scores, Softmax& softmax) {
    const unsigned stage = slot_.stage;
    const std::uint32_t block = ptx::shared_address(&shared_.weights[stage / 2]) + own_block_;
    typename Softmax::Update update;
    softmax.speculate(scores, problem_.scales.softmax, update, [&](Scores& weights) TW_LAMBDA {
      if (TW_RARELY(Config::scales_of(problem_).modifiers & kDropoutModifier)) {
        for_each_row_apart(job, tile, weights, [&](auto& row, TileCoord at) TW_LAMBDA {
          drop_weights(row, problem_.dropout, at);
        });
      }
      TW_UNROLL
      for (int step = 0; step < Scores::kSteps; ++step) {
        const auto chunks = static_cast<int>(2 * (stage % 2 * Scores::kSteps + step));
        ptx::store_matrices(Config::WeightTile::step(block, 0, chunks),
                            weights.template packed<Element>(0, step));
      }
    });
    shared_.rescales[stage][threadIdx.x] =
        update.rescales ? float2{update.rescale[0], update.rescale[1]} : float2{1, 1};
  }

  // A lane's two rows differ in head or token, so core sees each as a fragment of its own.
  template <class Visit>
  TW_DEVICE void for_each_row_apart(const WideJob& job, int tile, Scores& scores,
                                    Visit visit) const {
    for_each_row<Scores>([&](int r) TW_LAMBDA {
      cuda::RowOf<Scores> row{scores, r};
      const auto [token, head] = row_of(arguments_, job, held_row(r));
      visit(row, TileCoord{job.batch, head, token, first_key(job, tile) + cuda::lane_column()});
    });
  }

  // ---- The end of a job ----

  // Writes the row's lse, or for a split its state, and leaves the output groups its factor.
  TW_DEVICE void finish_row(WideJob& job, const Softmax& softmax, int r) const {
    const GqaRow row = row_of(arguments_, job, held_row(r));
    const PartialState<float> state = softmax.partial_state(r);
    const bool writes = cuda::lane_column() == 0;
    float factor = softmax.rounding_gain(r) *
                   (Config::kFp8 ? scale_of(problem_.v_scale, job.batch, job.kv_head) : 1);
    bool is_empty = false;
    if (cuda::uniform(job.splits) == 1) {
      const auto scales =
          finish_combined<ptx::Math>(state, problem_, job.sequence, job.batch, row, writes);
      factor *= scales.factor[0];
      is_empty = scales.empty[0];
    } else if (writes && row.token < job.sequence.query_rows.size()) {
      arguments_.schedule.partials(job.first_partial, job.splits, row).state(job.split) = state;
    }
    if (!writes) return;
    job.factors[held_row(r)] = factor;
    job.empty[held_row(r)] = is_empty;
  }

  const ServingArguments& arguments_;
  const TypedProblem<float>& problem_;
  WideShared<Config>& shared_;
  // Where this lane points stmatrix.
  const std::uint32_t own_block_ =
      Config::WeightTile::column_major_block(cuda::uniform(warp_row()), cuda::lane_index());
  Position slot_;
};

}  // namespace tw::sm90
