// A consumer warpgroup of the serving kernel: 64 GQA-packed rows, from scores to output.
//
// Its main loop is the forward kernel's. Each step issues two GEMMs, and takes the softmax of the
// first while the second runs:
//
//   tensor cores   S = Q K(j)   O += P(j-1) V(j-1)
//   other units                 softmax of S          rescale O, round S to P(j)
//
// The consumers that have rows are in ping-pong, and the others only hand the stages back. In a
// decoding step the first has all the rows, and keeps pace with memory by itself.
#pragma once

#include "core/tasks/unowned.hpp"
#include "cuda/sm90/serving/queries.cuh"
#include "cuda/tile/epilogue.cuh"
#include "cuda/tile/prefetch.cuh"

namespace tw::sm90 {

template <class Config>
class ServingConsumer {
 public:
  TW_DEVICE ServingConsumer(const ServingArguments& arguments, ServingShared<Config>& shared,
                            int group)
      : arguments_(arguments),
        problem_(arguments.problem),
        shared_(shared),
        ping_pong_{group},
        queries_(arguments, shared, group) {}

  TW_DEVICE void run() {
    clear_unowned_rows();
    ping_pong_.start();
    request_queries(job_slot_);
    for (; cuda::uniform(job().batch) != ServingJob::kNone; job_slot_.advance()) {
      walk_ = Walk::over(cuda::uniform(job().keys));
      const bool works = has_rows(job(), ping_pong_.group);
      if (works) {
        start_job();
        if (!walk_.done()) attend();
      } else {
        pass_stages_on();
      }
      JobSlot next = job_slot_;
      next.advance();
      request_queries(next);
      if (works) for_each_row<Scores>([&](int r) TW_LAMBDA { write_row(r); });
      __syncwarp();
      shared_.job_pipeline.release(job_slot_);
    }
  }

 private:
  using Element = typename Config::Element;
  using Operand = typename Config::Operand;
  using Scores = typename Config::Scores;
  using Output = typename Config::Output;
  using Softmax = OnlineSoftmax<Scores, Operand,
                                std::is_same_v<Element, Operand> ? Ceiling::kHigh : Ceiling::kLow>;
  using Update = typename Softmax::Update;
  using Walk = TileWalk<Config::kKeyTile>;
  using JobSlot = PipelineState<kServingJobStages>;

  // P reaches 2^8. Where fp16 stands in for bf16, P is 2^7 times larger, so that it uses all of
  // fp16's range and vanishes only below 2^-32.
  static constexpr int kGainLog2 = std::is_same_v<Element, Operand> ? 0 : 7;
  static constexpr float kGain = 1 << kGainLog2;

  // ---- The schedule ----

  // A step is short enough for skipped branches to matter, so plain scores and a softcap each have
  // a loop with no code for other modifiers.
  TW_DEVICE void attend() {
    const ScoreScales<float>& scales = problem_.scales;
    if constexpr (Config::kModified) {
      main_loop(scales);
    } else if (TW_RARELY(scales.modifiers & kSoftcapModifier)) {
      main_loop(scales.with_modifiers(kSoftcapModifier));
    } else {
      main_loop(scales.with_modifiers(0));
    }
    last_step();
  }

  TW_DEVICE void main_loop(const ScoreScales<float>& scales) {
    shared_.k_pipeline.wait(k_slot_);
    ptx::fence_async_proxy();
    if (peers_ > 1) ping_pong_.wait();
    queries_.issue(scores_, shared_.k[k_slot_.stage]);
    if (peers_ > 1) ping_pong_.pass(Config::kConsumers == 2 ? 2 : peers_);
    collect_scores<0>();
    softmax_step</*kFirstTile=*/true>(scales, walk_.tile(unmasked_));
    while (!walk_.done()) {
      issue_both_gemms();
      softmax_step</*kFirstTile=*/false>(scales, walk_.tile(unmasked_));
    }
  }

  TW_DEVICE void last_step() {
    shared_.v_pipeline.wait(v_slot_);
    ptx::fence_async_proxy();
    issue_pv();
    collect_output();
  }

  TW_DEVICE void pass_stages_on() {
    for (; !walk_.done(); walk_.advance(), k_slot_.advance(), v_slot_.advance()) {
      shared_.k_pipeline.wait(k_slot_);
      shared_.k_pipeline.release(k_slot_);
      shared_.v_pipeline.wait(v_slot_);
      shared_.v_pipeline.release(v_slot_);
    }
  }

  // ---- The parts of a step ----

  TW_DEVICE void issue_both_gemms() {
    shared_.v_pipeline.wait(v_slot_);
    shared_.k_pipeline.wait(k_slot_);
    ptx::fence_async_proxy();  // The producer wrote both stages through the generic proxy.
    if (peers_ > 1) ping_pong_.wait();
    queries_.issue(scores_, shared_.k[k_slot_.stage]);
    issue_pv();
    if (peers_ > 1) ping_pong_.pass(Config::kConsumers == 2 ? 2 : peers_);
    collect_scores<1>();
  }

  TW_DEVICE void issue_pv() {
    ptx::pin(p_);
    ptx::pin(output_.blocks[0]);
    ptx::wgmma_fence();
    issue_nn(output_, p_, shared_.v[v_slot_.stage]);
    ptx::wgmma_commit();
  }

  template <int kLaterGemms>
  TW_DEVICE void collect_scores() {
    ptx::wgmma_wait<kLaterGemms>();
    ptx::pin(scores_.blocks[0]);
    shared_.k_pipeline.release(k_slot_);
    k_slot_.advance();
  }

  TW_DEVICE void collect_output() {
    ptx::wgmma_wait<0>();
    ptx::pin(output_.blocks[0]);
    shared_.v_pipeline.release(v_slot_);
    v_slot_.advance();
  }

  // S becomes P. P V still reads the last P, so it must end before the next is written.
  template <bool kFirstTile>
  TW_DEVICE void softmax_step(const ScoreScales<float>& scales, Tile tile) {
    const auto scale = softmax_scale(scales);
    if (Config::kFp8 && !defers_factors(scales)) scale_rows(scores_, queries_.factors());
    if (scales.modifiers != 0 || TW_RARELY(tile.needs_mask())) {
      for_each_row_apart([&](auto& row, TileCoord at) TW_LAMBDA {
        RowState<Element, cuda::RowOf<Scores>, true>::to_logits(row, problem_, scales,
                                                                job().sequence, tile, at);
      });
      if (!Config::kModified && TW_RARELY(tile.masks_end && problem_.tree_mask)) {
        for_each_row_apart([&](auto& row, TileCoord at) TW_LAMBDA {
          mask_by_tree(row, problem_, job().sequence.q_offset, at);
        });
      }
    }
    Update update;
    softmax_.template update_max<kFirstTile>(scores_, scale, update);
    if constexpr (kGainLog2 != 0)
      for_each_row<Scores>([&](int r) TW_LAMBDA { update.shift[r] += kGainLog2; });
    if constexpr (!kFirstTile) collect_output();
    softmax_.exponentiate(scores_, scale, update);
    if (TW_RARELY(scales.modifiers & kDropoutModifier)) {
      for_each_row_apart([&](auto& row, TileCoord at)
                             TW_LAMBDA { drop_weights(row, problem_.dropout, at); });
    }
    round_into<Operand>(p_, scores_);
    ptx::pin(p_);
    if (!kFirstTile && TW_RARELY(update.rescales)) scale_rows(output_, update.rescale);
    walk_.advance();
  }

  // Plain scores leave the factors of an fp8 cache to the multiply-add before each exponential.
  TW_DEVICE static bool defers_factors(const ScoreScales<float>& scales) {
    return Config::kFp8 && !Config::kModified && (scales.modifiers & kSoftcapModifier) == 0;
  }

  // Beyond these limits, P is all ones or is only the row's maximum.
  [[nodiscard]] TW_DEVICE auto softmax_scale(const ScoreScales<float>& scales) const {
    if constexpr (Config::kFp8) {
      PerRow<Scores> result;
      for_each_row<Scores>([&](int r) TW_LAMBDA {
        result[r] = defers_factors(scales)
                        ? clamped(scales.softmax * queries_.factors()[r], 0x1p-100F, 0x1p90F)
                        : scales.softmax;
      });
      return result;
    } else {
      return scales.softmax;
    }
  }

  // A lane's two rows differ in head or token, so core sees each as a fragment of its own.
  template <class Visit>
  TW_DEVICE void for_each_row_apart(Visit visit) {
    for_each_row<Scores>([&](int r) TW_LAMBDA {
      cuda::RowOf<Scores> row{scores_, r};
      const auto [token, head] = held_row(r);
      visit(row, TileCoord{job().batch, head, token, walk_.first() + cuda::lane_column()});
    });
  }

  // ---- Jobs ----

  // There is time for this while the scheduler runs.
  TW_DEVICE void clear_unowned_rows() const {
    if (ping_pong_.group != 0 || warp_row() != 0) return;
    UnownedRows<true>::clear_outputs(
        problem_, {static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x), cuda::lane_index(),
                   cuda::kWarpSize});
  }

  TW_DEVICE void request_queries(JobSlot slot) {
    shared_.job_pipeline.wait(slot);
    const ServingJob& next = shared_.jobs[slot.stage];
    if (cuda::uniform(next.batch) != ServingJob::kNone && has_rows(next, ping_pong_.group))
      queries_.request(next);
  }

  TW_DEVICE void start_job() {
    peers_ = cuda::uniform(job().consumers);
    const Interval rows = Interval{0, kGroupRows} + ping_pong_.group * kGroupRows;
    unmasked_ =
        cuda::uniform(job().sequence.keys_seen_by_all(job().tokens_of(arguments_.group, rows)));
    if (TW_RARELY(problem_.tree_mask)) {
      unmasked_.end = smaller(unmasked_.end, cuda::uniform(job().sequence.q_offset));
      for (int r = 0; r < 2; ++r) cuda::prefetch_tree(problem_, job().batch, held_row(r).token);
    }
    queries_.take(job());
    softmax_ = Softmax({-kInfinity<float>, 0});
    output_ = {};
  }

  // The epilogue, straight from the registers: to out and lse, or for a split, to the workspace.
  TW_DEVICE void write_row(int r) {
    const ServingJob& done = job();
    const GqaRow row = held_row(r);
    cuda::RowOf<Output> values{output_, r};
    PartialState<float> state = softmax_.partial_state(r);
    state.row_sum /= kGain;
    if (defers_factors(problem_.scales)) state.row_max *= queries_.factors()[r];
    const float gain =
        (Config::kFp8 ? scale_of(problem_.v_scale, done.batch, done.kv_head) / kGain : 1) *
        softmax_.rounding_gain(r);
    if (cuda::uniform(done.splits) > 1) {
      if (row.token >= done.sequence.query_rows.size()) return;
      const SplitKvRow<float> partials =
          arguments_.schedule.partials(done.first_partial, done.splits, row);
      if (cuda::lane_column() == 0) partials.state(done.split) = state;
      for_each_element(values, [&](float& x, int, int) TW_LAMBDA { x *= gain; });
      const View destination{partials.output(done.split)};
      return cuda::store_float_rows(values, {destination, 0, 0, {0, 1}, {0, problem_.value_size}},
                                    0);
    }
    const auto scales = finish_combined<ptx::Math>(state, problem_, done.sequence, done.batch, row,
                                                   cuda::lane_column() == 0);
    const float factor = scales.empty[0] ? 0 : scales.factor[0] * gain;
    clear_empty_rows(values, scales);
    for_each_element(values, [&](float& x, int, int) TW_LAMBDA { x *= factor; });
    cuda::store_rows<Element>(
        values, problem_.out_type,
        {problem_.out, done.batch, row.head, done.sequence.query_rows, {0, problem_.value_size}},
        row.token);
  }

  [[nodiscard]] TW_DEVICE const ServingJob& job() const { return shared_.jobs[job_slot_.stage]; }

  [[nodiscard]] TW_DEVICE bool has_rows(const ServingJob& of, int consumer) const {
    return consumer < cuda::uniform(of.consumers);
  }

  [[nodiscard]] TW_DEVICE GqaRow held_row(int r) const {
    return job().row(arguments_.group, ping_pong_.group * kGroupRows + warp_row() +
                                           cuda::lane_row() + Scores::row_offset(r));
  }

  const ServingArguments& arguments_;
  const TypedProblem<float>& problem_;
  ServingShared<Config>& shared_;
  const PingPong<Config::kConsumers> ping_pong_;

  JobSlot job_slot_;
  PipelineState<Config::kStages> k_slot_, v_slot_;
  Walk walk_;
  Interval unmasked_;  // The keys that all 64 rows see.
  int peers_ = 1;      // How many consumers have rows in this job.

  PackedQueries<Config> queries_;
  Scores scores_;
  Softmax softmax_{{-kInfinity<float>, 0}};
  ptx::Matrices p_[Scores::kSteps];
  Output output_;
};

}  // namespace tw::sm90
