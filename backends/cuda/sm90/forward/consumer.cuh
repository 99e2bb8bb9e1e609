// A consumer warpgroup of the forward kernel: 64 query rows, from scores to output.
//
// It follows FlashAttention-3's intra-warpgroup pipeline. Each step issues two GEMMs, and takes the
// softmax of the first while the second runs:
//
//   tensor cores   S = Q K(j)   O += P(j-1) V(j-1)
//   other units                 softmax of S          rescale O, round S to P(j)
//
// By ping-pong, the next warpgroup's GEMMs run under the rest of that work. (ptxas lifts the wait
// for P V above the exponentials. Forcing it below them measured 2% slower.)
//
// The pipeline does not drain between jobs. The step that starts a job also issues the last P V of
// the job before, and runs that job's epilogue where another step would rescale O.
#pragma once

#include "cuda/sm90/forward/key_cursor.cuh"
#include "cuda/sm90/forward/pv_gemm.cuh"
#include "cuda/sm90/forward/qk_gemm.cuh"
#include "cuda/tile/prefetch.cuh"

namespace tw::sm90 {

template <class Config>
class Consumer {
 public:
  TW_DEVICE Consumer(const ForwardArguments& arguments, ForwardShared<Config>& shared, int group)
      : problem_(arguments.problem),
        shared_(shared),
        ping_pong_{group},
        walk_(shared, group),
        qk_(shared, group),
        pv_(shared),
        epilogue_(arguments.problem, shared, group) {
    bias_slot_.advance(group);
  }

  TW_DEVICE void run() {
    ping_pong_.start();
    take_job();  // Every block has a first job.
    first_step();
    for (;;) {
      middle_steps();
      const JobSlot finished = job_slot_;
      job_slot_.advance();
      qk_.end_job();
      if (!take_job()) return last_step(finished);
      step_between_jobs(finished);
    }
  }

 private:
  using Job = typename Config::Job;
  using Scores = typename Config::Scores;
  static constexpr ModifierSet kModifiers = Config::kModifiers;
  using State = RowState<typename Config::Element, Scores, !kModifiers.is_plain(), Ceiling::kHigh>;
  using Update = typename State::Update;
  // Whether fp8's second accumulator level can be worked on while a tile of scores is live.
  static constexpr bool kHasSpareRegisters = Config::kConsumers == 2 && Config::kValueSize <= 128;
  enum Step : std::uint8_t { kInterior, kMiddle, kBetweenJobs };

  // ---- The schedule ----

  TW_DEVICE void first_step() {
    wait_for_keys();
    ping_pong_.wait();
    qk_.issue(scores_);
    ping_pong_.pass();
    collect_scores<0>(/*first_tile=*/true);
    const ScoreScales<float> scales = scales_of(job_slot_);
    exponentiate(scales, first_max(scales));
  }

  TW_DEVICE void middle_step() {
    issue_both_gemms<kMiddle>();
    const ScoreScales<float> scales = scales_of(job_slot_);
    collect_scores<1>(/*first_tile=*/false);
    softmax_and_rescale<kMiddle>(scales);
  }

  // The exponentials leave most issue slots free. With all of the epilogue's branches before them,
  // the finished O is scaled and rounded in those slots.
  TW_DEVICE void step_between_jobs(JobSlot finished) {
    constexpr bool kOverlapsEpilogue = !Config::kFp8 || kHasSpareRegisters;
    issue_both_gemms<kBetweenJobs>();
    auto output_scales = finish_rows(finished);
    collect_scores<1>(/*first_tile=*/true);
    if constexpr (!kOverlapsEpilogue) whole_epilogue(output_scales, finished);
    const ScoreScales<float> scales = scales_of(job_slot_);
    const Update update = first_max(scales);
    if constexpr (kOverlapsEpilogue) {
      pv_.collect();
      auto& output = pv_.result(epilogue_);
      epilogue_.prepare(output, output_scales, finished);
      exponentiate(scales, update);
      epilogue_.stage(output, output_scales, finished);
    } else {
      exponentiate(scales, update);
    }
  }

  TW_DEVICE void last_step(JobSlot finished) {
    pv_.issue();
    auto output_scales = finish_rows(finished);
    whole_epilogue(output_scales, finished);
  }

  // A branch that a step skips still costs as much as a dozen instructions, and keeps the work on
  // its two sides from being interleaved. So the tiles that need no mask have a loop of their own,
  // where the modifiers are known. Plain scores skip so few that it pays only with four consumers.
  TW_DEVICE void middle_steps() {
    constexpr bool kHasInteriorLoop =
        Config::kFp8 ||
        (kModifiers.is_plain() ? Config::kConsumers == 4 : !kModifiers.is_general());
    static_assert(!kHasInteriorLoop || !Config::kSparse, "a CellCursor cannot look ahead");
    for (;; middle_step()) {
      if constexpr (kHasInteriorLoop) interior_steps();
      if (walk_.done()) return;
    }
  }

  TW_DEVICE void interior_steps() {
    // In fp8, a general kernel serves mostly for a softcap.
    constexpr unsigned kUsual =
        (kModifiers.is_general() ? kSoftcap : kModifiers.without(kDropoutModifier)).narrow(0);
    const ScoreScales<float> scales = scales_of(job_slot_);
    if (Config::kFp8 && cuda::uniform(static_cast<int>(scales.modifiers)) != kUsual) return;
    while (!walk_.done() && walk_.is_interior()) {
      issue_both_gemms<kInterior>();
      collect_scores<1>(/*first_tile=*/false);
      softmax_and_rescale<kInterior>(scales.with_modifiers(kUsual));
    }
  }

  // ---- The parts of a step ----

  TW_DEVICE void wait_for_keys() {
    qk_.wait_for_keys();
    walk_.keys_have_landed();
  }

  template <Step kStep>
  TW_DEVICE void issue_both_gemms() {
    constexpr bool kMayPromote = Config::kFp8 && kStep != kBetweenJobs;
    if constexpr (kMayPromote && !kHasSpareRegisters) pv_.promote_if_due(epilogue_, job_slot_);
    wait_for_keys();
    ping_pong_.wait();
    qk_.issue(scores_);
    // P V cannot start until Q K ends, so the work between the two is free.
    if constexpr (kModifiers.is_general() && kStep != kInterior) {
      if (!walk_.is_last()) cuda::prefetch_entries<Scores>(problem_, coord(job()), reads_mask());
    }
    if constexpr (kMayPromote && kHasSpareRegisters) pv_.promote_if_due(epilogue_, job_slot_);
    pv_.issue();
    ping_pong_.pass();
  }

  template <int kLaterGemms>
  TW_DEVICE void collect_scores(bool first_tile) {
    qk_.template collect<kLaterGemms>(scores_, first_tile, walk_.is_last());
  }

  // Where a boolean mask has a summary, that shows which tiles it leaves whole.
  [[nodiscard]] TW_DEVICE bool reads_mask() const {
    return !(Config::kSparse && problem_.cells.is_summary() && walk_.is_interior());
  }

  template <Step kStep>
  TW_DEVICE void to_logits(ScoreScales<float> scales) {
    if (kModifiers.is_general() && !reads_mask()) scales.modifiers &= ~kMaskModifier;
    const TileCoord at = coord(job());
    State::to_logits(scores_, problem_, scales, job().sequence, Tile{}, at);
    if constexpr (Config::kBiasCells > 0) {
      shared_.bias.template add_to<Config::kConsumers>(
          scores_, problem_, at, warp_row() + cuda::lane_row(), cuda::lane_column(), bias_slot_);
    }
    if constexpr (kStep != kInterior) {
      walk_.mask(scores_, problem_, job(),
                 [&]() TW_LAMBDA { return kModifiers.is_plain() ? coord(job()) : at; });
    }
  }

  TW_DEVICE void set_p(Scores& weights) {
    if (drops()) dropout_.drop(weights, problem_.dropout, walk_.first() + cuda::lane_column());
    pv_.set_p(weights);
  }

  // For the first tile of a job: the softmax up to the row max.
  TW_DEVICE Update first_max(const ScoreScales<float>& scales) {
    state_ = {};
    pv_.set_accumulates(false);
    Update update;
    if (drops()) dropout_ = {problem_.dropout, coord(job())};
    to_logits<kBetweenJobs>(scales);
    state_.template update_max<true>(scores_, scales, update);
    return update;
  }

  // The rest of the softmax, which ends the tile.
  TW_DEVICE void exponentiate(const ScoreScales<float>& scales, const Update& update) {
    state_.exponentiate(scores_, problem_, scales, coord(job()), update);
    set_p(scores_);
    walk_.advance();
  }

  // For every later tile. P V still reads the last P, so it must end before the next is written.
  template <Step kStep>
  TW_DEVICE void softmax_and_rescale(const ScoreScales<float>& scales) {
    Update update;
    to_logits<kStep>(scales);
    if constexpr (Config::kSpeculates) {
      pv_.collect();
      state_.speculate(scores_, scales, update, [&](Scores& p) TW_LAMBDA { set_p(p); });
      walk_.advance();
    } else {
      state_.update_max(scores_, scales, update);
      pv_.collect();
      exponentiate(scales, update);
    }
    if (TW_RARELY(update.rescales)) pv_.rescale(update.rescale);
    pv_.set_accumulates(true);
  }

  // Writes a job's LSE.
  [[nodiscard]] TW_DEVICE OutputScales<Scores> finish_rows(JobSlot at) const {
    const Job& finished = shared_.jobs[at.stage];
    return state_.finish(problem_, scales_of(at), finished.sequence, coord(finished),
                         cuda::lane_column() == 0);
  }

  TW_DEVICE void whole_epilogue(OutputScales<Scores>& output_scales, JobSlot at) {
    pv_.collect();
    auto& output = pv_.result(epilogue_);
    epilogue_.prepare(output, output_scales, at);
    epilogue_.stage(output, output_scales, at);
  }

  // ---- Jobs ----

  TW_DEVICE bool take_job() {
    shared_.job_pipeline.wait(job_slot_);
    walk_.start(job());
    if (walk_.done()) return false;
    walk_.set_rows(job(), job().first_row(ping_pong_.group, problem_));
    qk_.wait_for_queries();
    return true;
  }

  [[nodiscard]] TW_DEVICE const Job& job() const { return shared_.jobs[job_slot_.stage]; }

  // Dropout is left out, since this class keeps the rows' states from tile to tile and applies it.
  [[nodiscard]] TW_DEVICE ScoreScales<float> scales_of(JobSlot at) const {
    constexpr ModifierSet kLeftToCore = Config::kModifiers.without(kDropoutModifier);
    return (Config::kFp8 ? shared_.scales[at.stage].scores : problem_.scales).within(kLeftToCore);
  }

  [[nodiscard]] TW_DEVICE bool drops() const {
    return ModifierSet{kModifiers}.drops(problem_.scales.modifiers);
  }

  [[nodiscard]] TW_DEVICE TileCoord coord(const Job& of) const {
    return {of.batch, of.head,
            of.first_row(ping_pong_.group, problem_) + warp_row() + cuda::lane_row(),
            walk_.first() + cuda::lane_column()};
  }

  const TypedProblem<float>& problem_;
  ForwardShared<Config>& shared_;
  const PingPong<Config::kConsumers> ping_pong_;

  JobSlot job_slot_;
  typename Config::Bias::Slot bias_slot_;
  KeyCursor<Config> walk_;

  QkGemm<Config> qk_;
  Scores scores_;
  State state_;
  DropoutRows<Scores> dropout_;
  std::conditional_t<Config::kFp8, Fp8PvGemm<Config>, PvGemm<Config>> pv_;
  const Epilogue<Config> epilogue_;
};

}  // namespace tw::sm90
