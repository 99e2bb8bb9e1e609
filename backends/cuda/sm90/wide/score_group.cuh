// The score warpgroup of the wide kernel: S = Q K with Q in registers, and the softmax. Between
// jobs its registers are free, so its first warp also takes the block's next job.
#pragma once

#include "core/cache.hpp"
#include "cuda/sm90/gemm.cuh"
#include "cuda/sm90/serving/job_source.cuh"
#include "cuda/sm90/wide/state.cuh"
#include "cuda/tile/epilogue.cuh"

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
      if (warp == 0) post(job, nth == 0);
      shared_.lockstep();  // The job is posted.
      if (cuda::uniform(job.batch) == ServingJob::kNone) break;
      Softmax softmax({-kInfinity<float>, 0});
      if (const int tiles = cuda::uniform(job.tiles); tiles != 0) main_loop(job, tiles, softmax);
      for_each_row<Scores>([&](int r) TW_LAMBDA { finish_row(job, softmax, r); });
      shared_.lockstep();  // The factors are posted.
    }
  }

 private:
  using Element = typename Config::Element;
  using Scores = typename Config::Scores;
  using Softmax = OnlineSoftmax<Scores, Element, Ceiling::kHigh>;
  using Queries = ptx::Matrices[Config::kHeldColumns / 16];

  // ---- The schedule ----

  // P(j) is released only once Q K(j+1) is done, which puts P V(j) under the next softmax.
  TW_DEVICE void main_loop(const WideJob& job, int tiles, Softmax& softmax) {
    Queries queries;
    load(queries, job);
    TW_NO_UNROLL
    for (int tile = 0; tile < tiles; ++tile, slot_.advance()) {
      Scores scores;
      shared_.keys_full[slot_.stage].wait(slot_.phase);
      ptx::fence_async_proxy();  // K was written through the generic proxy.
      issue_qk(scores, queries);
      const unsigned present = keys_present(job, tile);
      ptx::wgmma_wait<0>();
      ptx::pin(scores.blocks[0]);
      if (tile > 0) shared_.lockstep();  // The last P is stored, and the one before it is free.
      softmax_step(job, tile, present, scores, softmax);
    }
    shared_.lockstep();  // The last P is stored.
  }

  // ---- The parts of a step ----

  TW_DEVICE void issue_qk(Scores& scores, Queries& queries) const {
    const ptx::Descriptor keys = operand(shared_.stages[slot_.stage].k);
    const ptx::Descriptor tail = operand(shared_.q_tail).unhoisted();
    ptx::pin(queries);
    ptx::wgmma_fence();
    TW_UNROLL
    for (int column = 0; column < Config::kHeadSize; column += 16) {
      const std::uint64_t b = keys.at(Config::KeyTile::offset(0, column / 8));
      if (column < Config::kHeldColumns) {
        ptx::wgmma<Element, false>(scores.blocks[0], queries[column / 16], b, column > 0);
      } else {
        ptx::wgmma<Element, false>(
            scores.blocks[0], tail.at((column - Config::kHeldColumns) * sizeof(Element)), b, true);
      }
    }
    ptx::wgmma_commit();
  }

  // A bit for each of the tile's places that holds a key.
  [[nodiscard]] TW_DEVICE static unsigned keys_present(const WideJob& job, int tile) {
    static_assert(Config::kKeyTile == cuda::kWarpSize);
    const int place = job.keys.begin + tile * Config::kKeyTile + cuda::lane_index();
    return __ballot_sync(
        cuda::kWholeWarp,
        place < job.keys.end && (!job.list || job.list.key_at(place) != KeyList::kNone));
  }

  // S becomes P, in shared memory.
  TW_DEVICE void softmax_step(const WideJob& job, int tile, unsigned present, Scores& scores,
                              Softmax& softmax) {
    const ScoreScales<float> scales =
        Config::kModified
            ? problem_.scales
            : problem_.scales.with_modifiers(problem_.scales.modifiers & kSoftcapModifier);
    if constexpr (Config::kFp8) scores.scale(scale_of(problem_.k_scale, job.batch, job.kv_head));
    const int first_key = job.keys.begin + tile * Config::kKeyTile;
    const Tile span = Tile::of(Interval{0, Config::kKeyTile} + first_key, job.unmasked);
    if (TW_RARELY(scales.modifiers != 0 || span.needs_mask())) {
      for_each_row_apart(job, first_key, scores, [&](auto& row, TileCoord at) TW_LAMBDA {
        RowState<Element, cuda::RowOf<Scores>, true>::to_logits(row, problem_, scales, job.sequence,
                                                                span, at);
        if (!Config::kModified && problem_.tree_mask)
          mask_by_tree(row, problem_, job.sequence.q_offset, at);
      });
    }
    if (present != cuda::kWholeWarp) {
      present >>= cuda::lane_column();
      for_each_element(scores, [&](float& score, int, int c) TW_LAMBDA {
        if ((present >> Scores::column_offset(c) & 1) == 0) score = -kInfinity<float>;
      });
    }

    typename Softmax::Update update;
    softmax.update_max(scores, scales.softmax, update);
    for_each_row<Scores>([&](int r) TW_LAMBDA {
      if (cuda::lane_column() == 0)
        shared_.rescales[tile % 2][held_row(r)] = update.rescales ? update.rescale[r] : 1;
    });
    softmax.exponentiate(scores, scales.softmax, update);
    if (TW_RARELY(scales.modifiers & kDropoutModifier)) {
      for_each_row_apart(job, first_key, scores, [&](auto& row, TileCoord at) TW_LAMBDA {
        drop_weights(row, problem_.dropout, at);
      });
    }
    TW_UNROLL
    for (int step = 0; step < Scores::kSteps; ++step) {
      const int chunks = 2 * (tile % 2 * Scores::kSteps + step);
      ptx::store_matrices(Config::WeightTile::step(warp_block(shared_.p), 0, chunks),
                          scores.template packed<Element>(0, step));
    }
  }

  // A lane's two rows differ in head or token, so core sees each as a fragment of its own.
  template <class Visit>
  TW_DEVICE void for_each_row_apart(const WideJob& job, int first_key, Scores& scores,
                                    Visit visit) const {
    for_each_row<Scores>([&](int r) TW_LAMBDA {
      cuda::RowOf<Scores> row{scores, r};
      const auto [token, head] = job.row(arguments_, held_row(r));
      visit(row, TileCoord{job.batch, head, token, first_key + cuda::lane_column()});
    });
  }

  // ---- Jobs ----

  TW_DEVICE void post(WideJob& posted, bool is_first) {
    const JobSource<Config, /*kTakesTopK=*/true> source(arguments_);
    const auto blocks = static_cast<int>(gridDim.x);
    auto index = static_cast<int>(blockIdx.x);
    int jobs = 0;
    ScheduleEntry entry{};
    if (is_first) {
      entry = source.first_entry(index, jobs);
    } else if (!arguments_.schedule.is_one_wave) {
      index = blocks + cuda::uniform(cuda::lane_index() == 0 ? source.claim() : 0);
      entry = source.first_entry(index, jobs);
    }
    const ServingJob job = index < jobs ? source.describe(entry, index) : ServingJob{};
    if (!ptx::elect_one()) return;
    static_cast<ServingJob&>(posted) = job;
    if (index >= jobs) return;
    const Interval tokens = job.tokens_of(arguments_.group, {0, kGroupRows});
    posted.list = KeyList(problem_, job.batch, job.kv_head, tokens.begin);
    posted.tiles = ceil_div(job.keys.size(), Config::kKeyTile);
    posted.unmasked = job.sequence.keys_seen_by_all(tokens);
    if (problem_.tree_mask)
      posted.unmasked.end = smaller(posted.unmasked.end, job.sequence.q_offset);
  }

  // A quad loads 64 bytes of a row, and transposes them into two steps of the A operand.
  TW_DEVICE void load(Queries& queries, const WideJob& job) const {
    constexpr int kQuadColumns = 32;
    const int first = cuda::lane_index() % 4 * Config::KeyTile::kChunkColumns;
    const auto word = [&](int r, int column, int i) TW_LAMBDA -> std::uint32_t& {
      return queries[column / 16 + i / 2].pairs[i % 2 * 2 + r];
    };
    const auto put = [&](int r, int column, uint4 words) TW_LAMBDA {
      word(r, column, 0) = words.x;
      word(r, column, 1) = words.y;
      word(r, column, 2) = words.z;
      word(r, column, 3) = words.w;
    };
    for_each_row<Scores>([&](int r) TW_LAMBDA {
      const auto [token, head] = job.row(arguments_, held_row(r));
      const bool in_use = token < job.sequence.queries;
      const Element* row =
          problem_.q.at<const Element>(job.batch, head,
                                       job.sequence.query_rows.begin + (in_use ? token : 0)) +
          first;
      const int columns = in_use ? problem_.head_size - first : 0;
      TW_UNROLL
      for (int column = 0; column < Config::kHeldColumns; column += kQuadColumns)
        put(r, column, ptx::load_global(row + column, column < columns));
      TW_UNROLL
      for (int part = 0; part < Config::kHeadSize - Config::kHeldColumns; part += kQuadColumns) {
        // Neighbouring rows start at opposite halves, and so meet different banks.
        const int column = part ^ (held_row(r) % 2 * kQuadColumns);
        const int chunk = (column + first) / Config::KeyTile::kChunkColumns;
        ptx::copy_async(
            ptx::shared_address(&shared_.q_tail) + Config::QueryTail::offset(held_row(r), chunk),
            row + Config::kHeldColumns + column, Config::kHeldColumns + column < columns);
      }
    });
    for_each_row<Scores>([&](int r) TW_LAMBDA {
      TW_UNROLL
      for (int column = 0; column < Config::kHeldColumns; column += kQuadColumns) {
        std::uint32_t words[]{word(r, column, 0), word(r, column, 1), word(r, column, 2),
                              word(r, column, 3)};
        put(r, column, cuda::transpose_in_quad(words));
      }
    });
    if constexpr (Config::kHeadSize > Config::kHeldColumns) {
      ptx::commit_copies();
      ptx::wait_for_copies<0>();
      ptx::barrier_sync(2, kGroupThreads);  // The tail of Q has landed.
    }
  }

  // Writes the row's lse, or for a split its state, and leaves the output groups its factor.
  TW_DEVICE void finish_row(WideJob& job, const Softmax& softmax, int r) const {
    const GqaRow row = job.row(arguments_, held_row(r));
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
  PipelineState<Config::kStages> slot_;
};

}  // namespace tw::sm90
