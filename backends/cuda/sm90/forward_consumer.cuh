// A consumer warpgroup: 64 query rows, from scores to output.
//
// Its life is one unbroken series of steps. Each issues two products and works on the first while
// the second runs:
//
//   tensor cores   S = Q K(j)   O += P(j-1) V(j-1)
//   other units                 S -> weights          rescale O, round S to P(j)
//
// The next warpgroup's products run under the rest of that work. (ptxas lifts the wait for P V
// above the exponentials. Forcing it below them measured 2% slower.)
//
// Where the softmax is the limit, a step speculates: it takes the exponentials without looking for
// a high score first, and in the rare case that there was one it takes them again.
//
// The series does not drain between jobs. The step that opens a job carries the last P V of the job
// before, and writes that output where another step would rescale it.
//
// In fp8, a step now and then carries the leading bits of O out of the accumulator.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/common/key_mask.cuh"
#include "cuda/common/prefetch.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/carried_sums.cuh"
#include "cuda/sm90/forward_state.cuh"

namespace tw::sm90 {

template <class Config>
class Consumer {
 public:
  TW_DEVICE Consumer(const ForwardArguments& arguments, ForwardShared<Config>& shared, int group)
      : problem_(arguments.problem), shared_(shared), group_(group) {}

  TW_DEVICE void run() {
    if (group_ == Config::kConsumers - 1) pass_turn(group_, Config::kConsumers);
    take_job();  // Every block has a first job.
    first_step();
    for (;;) {
      middle_steps();
      const JobSlot finished = job_slot_;
      job_slot_.advance();
      query_slot_.advance();
      if (!take_job()) return last_step(finished);
      step_between_jobs(finished);
    }
  }

 private:
  using Element = typename Config::Element;
  using Scores = cuda::Accumulator<1, Config::kKeyTile>;
  using Output = cuda::Accumulator<1, Config::kValueSize>;
  using State = RowState<Element, Scores, Config::kModified || Config::kFp8>;
  using Rows = typename State::Rows;
  using QueryTile = typename Config::QueryTile;
  using KeyTile = typename Config::KeyTile;
  using ValueTile = typename Config::ValueTile;
  using OutputTile = typename Config::OutputTile;
  using JobSlot = Cursor<kJobStages>;
  using KeyMask = cuda::KeyMask<Scores>;
  using Fp8Values = typename Config::Fp8Values;
  static constexpr int kDepth = 16 * Config::kPerColumn;  // Of one wgmma.
  static constexpr int kHeadSteps = Config::kHeadSize / kDepth;
  static constexpr int kKeySteps = Config::kKeyTile / kDepth;
  static constexpr bool kSharesOutput = Config::kOutputBuffers < Config::kConsumers;
  // Whether there are registers to do the extra work of fp8 beside a tile of scores.
  static constexpr bool kHasRoom = Config::kConsumers == 2 && Config::kValueSize <= 128;
  enum Step : std::uint8_t { kInterior, kMiddle, kBetweenJobs };

  // Each branch that a step skips costs as much as a dozen instructions, and keeps the work on its
  // two sides from being interleaved. So the usual options have a loop of their own, for the tiles
  // that every row sees whole. Plain scores skip so few that it pays only with four consumers.
  TW_DEVICE void middle_steps() {
    constexpr bool kPlain = !Config::kModified && !Config::kFp8;
    if constexpr (kPlain && Config::kConsumers < 4) {
      while (tiles_left_ > 0) middle_step();
    } else if constexpr (kPlain || Config::kOnlySoftcap) {
      for (;; middle_step()) {
        interior_steps<kPlain ? 0 : kCapStep>();
        if (tiles_left_ == 0) return;
      }
    } else {
      for (;; middle_step()) {
        const unsigned steps = cuda::uniform(static_cast<int>(scales_at(job_slot_).steps));
        if constexpr (!Config::kModified) {
          if (steps == 0) interior_steps<0>();
        } else if (steps == kCapStep) {
          interior_steps<kCapStep>();
        } else if (steps == kAlibiStep) {
          interior_steps<kAlibiStep>();
        } else if (steps == kMaskStep && KeyMask::takes(problem_.mask)) {
          interior_steps<kMaskStep>(
              {problem_.mask, job_at(job_slot_).batch, job_at(job_slot_).head});
        }
        if (tiles_left_ == 0) return;
      }
    }
  }

  template <unsigned kSteps>
  TW_DEVICE void interior_steps(KeyMask mask = {}) {
    const ScoreScales<float> scales = scales_at(job_slot_).with_steps(kSteps & ~kMaskStep);
    while (tiles_left_ > 0 && unmasked_.contains(tile())) {
      if constexpr (kSteps == kMaskStep) mask.fetch(first_key_);
      issue_both_products<kInterior>();
      const std::uint32_t kept = kSteps == kMaskStep ? mask.vote() : 0;
      collect_scores<1, false>();
      if constexpr (kSteps == kMaskStep) KeyMask::apply(scores_, kept);
      weigh_later_tile(scales, {}, {});
    }
  }

  TW_DEVICE void middle_step() {
    issue_both_products<kMiddle>();
    const ScoreScales<float> scales = scales_at(job_slot_);
    collect_scores<1, false>();
    weigh_later_tile(scales, tile(), unmasked_);
  }

  // The exponentials leave most issue slots free. With all the branches before them, the finished
  // output is scaled and rounded in those.
  TW_DEVICE void step_between_jobs(JobSlot finished) {
    issue_both_products<kBetweenJobs>();
    Rows factors = finish(finished);
    collect_scores<1>();
    const auto take_output = [&]() TW_LAMBDA {
      collect_output();
      prepare_output(finished, factors);
    };
    if constexpr (Config::kFp8 && !kHasRoom) {
      take_output();
      stage_output(finished, factors);
      weigh_first_tile([]() TW_LAMBDA {});
    } else {
      weigh_first_tile(take_output);
      stage_output(finished, factors);
    }
  }

  TW_DEVICE void first_step() {
    shared_.k_pipeline.wait(key_slot_);
    wait_turn(group_);
    issue_scores();
    pass_turn(group_, Config::kConsumers);
    collect_scores<0>();
    weigh_first_tile([]() TW_LAMBDA {});
  }

  TW_DEVICE void last_step(JobSlot finished) {
    issue_output();
    Rows factors = finish(finished);
    collect_output();
    prepare_output(finished, factors);
    stage_output(finished, factors);
  }

  // ---- Jobs ----

  TW_DEVICE bool take_job() {
    shared_.job_pipeline.wait(job_slot_);
    const Job& job = job_at(job_slot_);
    tiles_left_ = cuda::uniform(job.key_tiles);
    if (tiles_left_ == 0) return false;
    first_key_ = cuda::uniform(job.first_key);
    const int first_row = job.first_row(group_, problem_);
    const Interval unmasked = job.sequence.keys_seen_by_all({first_row, first_row + kGroupRows});
    unmasked_ = {cuda::uniform(unmasked.begin), cuda::uniform(unmasked.end)};

    shared_.q_pipeline[group_].wait(query_slot_);
    if constexpr (Config::kQueryInRegisters) {
      const std::uint32_t block = warp_block(query_buffer());
      TW_UNROLL
      for (int step = 0; step < kHeadSteps; ++step) {
        query_[step] = ptx::load_matrices(QueryTile::step(block, 0, 2 * step));
      }
    }
    return true;
  }

  TW_DEVICE const Job& job_at(JobSlot at) const { return shared_.jobs[at.stage]; }

  // Plain scores in fp8 need one step, for scales that are zero, negative or extreme.
  TW_DEVICE ScoreScales<float> scales_at(JobSlot at) const {
    const ScoreScales<float>& scales =
        Config::kFp8 ? shared_.scales[at.stage].scores : problem_.scales;
    if constexpr (Config::kOnlySoftcap) return scales.with_steps(kCapStep);
    return Config::kModified ? scales : scales.with_steps(scales.steps & kEagerStep);
  }

  TW_DEVICE Interval tile() const { return {first_key_, first_key_ + Config::kKeyTile}; }

  TW_DEVICE const QueryTile& query_buffer() const { return shared_.q[group_][query_slot_.stage]; }

  // Where this lane points ldmatrix or stmatrix, in a tile of the warpgroup's rows.
  template <class Tile>
  TW_DEVICE static std::uint32_t warp_block(const Tile& tile) {
    return ptx::shared_address(&tile) + Tile::column_major_block(warp_row(), cuda::lane_index());
  }

  TW_DEVICE Corner corner(const Job& job) const {
    return {job.batch, job.head, job.first_row(group_, problem_) + warp_row() + cuda::lane_row(),
            first_key_ + cuda::lane_column()};
  }

  // ---- The tensor cores ----

  template <Step kStep>
  TW_DEVICE void issue_both_products() {
    // A carry is made while Q K runs, if there are registers for both.
    constexpr bool kMayCarry = Config::kFp8 && kStep != kBetweenJobs;
    if constexpr (kMayCarry && !kHasRoom) carry_if_due();
    shared_.k_pipeline.wait(key_slot_);
    wait_turn(group_);
    issue_scores();
    // The second product could not start yet anyway.
    if (Config::kModified && !Config::kOnlySoftcap && kStep != kInterior && tiles_left_ > 1)
      cuda::prefetch_entries<Scores>(problem_, corner(job_at(job_slot_)));
    if constexpr (kMayCarry && kHasRoom) carry_if_due();
    issue_output();
    pass_turn(group_, Config::kConsumers);
  }

  TW_DEVICE void issue_scores() {
    const ptx::Descriptor keys(ptx::shared_address(&shared_.k[key_slot_.stage]), 0);
    const ptx::Descriptor queries(ptx::shared_address(&query_buffer()), 0);
    if constexpr (Config::kQueryInRegisters) ptx::pin(query_);
    ptx::wgmma_fence();
    TW_UNROLL
    for (int step = 0; step < kHeadSteps; ++step) {
      const std::uint64_t b = keys.at(KeyTile::offset(0, 2 * step));
      if constexpr (Config::kQueryInRegisters) {
        ptx::wgmma<Element, false>(scores_.blocks[0], query_[step], b, step > 0);
      } else {
        ptx::wgmma<Element, false>(scores_.blocks[0], queries.at(QueryTile::offset(0, 2 * step)), b,
                                   step > 0);
      }
    }
    ptx::wgmma_commit();
  }

  TW_DEVICE void issue_output() {
    if constexpr (Config::kFp8) {
      shared_.v_transposed[value_slot_.stage].wait(value_slot_.lap);
    } else {
      shared_.v_pipeline.wait(value_slot_);
    }
    const ptx::Descriptor values(ptx::shared_address(&shared_.v[value_slot_.stage]),
                                 ValueTile::kPanelBytes);
    ptx::pin(output_.blocks[0]);
    ptx::pin(weights_);
    ptx::wgmma_fence();
    TW_UNROLL
    for (int step = 0; step < kKeySteps; ++step) {
      const bool accumulate = step > 0 || output_started_;
      if constexpr (Config::kFp8) {
        using Squares = float[Fp8Values::kAcross][Fp8Values::kSide / 2];
        TW_UNROLL
        for (int square = 0; square < Fp8Values::kAcross; ++square) {
          ptx::wgmma<Element, false>(
              reinterpret_cast<Squares&>(output_.blocks)[square], weights_[step],
              values.at(Fp8Values::operand(kDepth * step, square)), accumulate);
        }
      } else {
        ptx::wgmma<Element, true>(output_.blocks[0], weights_[step],
                                  values.at(ValueTile::offset(kDepth * step, 0)), accumulate);
      }
    }
    ptx::wgmma_commit();
    if constexpr (Config::kFp8) carried_.count(Config::kKeyTile);
  }

  template <int kStillRunning, bool kFirstTile = true>
  TW_DEVICE void collect_scores() {
    ptx::wgmma_wait<kStillRunning>();
    ptx::pin(scores_.blocks[0]);
    shared_.k_pipeline.release(key_slot_);
    key_slot_.advance();
    --tiles_left_;
    if (Config::kQueryInRegisters ? kFirstTile : tiles_left_ == 0)
      shared_.q_pipeline[group_].release(query_slot_);
  }

  TW_DEVICE void collect_output() {
    ptx::wgmma_wait<0>();
    ptx::pin(output_.blocks[0]);
    shared_.v_pipeline.release(value_slot_);
    value_slot_.advance();
  }

  // ---- Between the products ----

  template <bool kFirstTile, class Pause>
  TW_DEVICE bool weigh(const ScoreScales<float>& scales, Interval keys, Interval unmasked,
                       Rows& rescale, Pause pause) {
    const Job& job = job_at(job_slot_);
    const auto keep = [&](const Scores& weights) TW_LAMBDA { round_weights(weights); };
    bool moved = false;
    if constexpr (Config::kSpeculates && !kFirstTile) {
      moved = state_.speculate(scores_, problem_, scales, job.sequence, keys, unmasked, corner(job),
                               rescale, pause, keep);
    } else {
      moved = state_.template weigh<kFirstTile>(scores_, problem_, scales, job.sequence, keys,
                                                unmasked, corner(job), rescale, pause);
      keep(scores_);
    }
    first_key_ += Config::kAscends ? Config::kKeyTile : -Config::kKeyTile;
    return moved;
  }

  template <class Pause>
  TW_DEVICE void weigh_first_tile(Pause pause) {
    state_ = {};
    output_started_ = false;
    Rows unused;
    weigh<true>(scales_at(job_slot_), tile(), unmasked_, unused, pause);
  }

  TW_DEVICE void weigh_later_tile(const ScoreScales<float>& scales, Interval keys,
                                  Interval unmasked) {
    Rows rescale;
    const bool moved =
        weigh<false>(scales, keys, unmasked, rescale, [&]() TW_LAMBDA { collect_output(); });
    if (TW_RARELY(moved)) {
      scale_rows(output_, rescale);
      if constexpr (Config::kFp8) carried_.rescale(rescale);
    }
    output_started_ = true;
  }

  TW_DEVICE void round_weights(const Scores& weights) {
    TW_UNROLL
    for (int step = 0; step < kKeySteps; ++step) {
      if constexpr (Config::kFp8) {
        weights_[step] = Fp8Values::weights(weights, step);
      } else {
        weights_[step] = weights.template packed<Element>(0, step);
      }
    }
    ptx::pin(weights_);
  }

  // ---- The output ----

  TW_DEVICE std::uint32_t output_block() const {
    return warp_block(shared_.out[group_ % Config::kOutputBuffers]);
  }

  TW_DEVICE void carry_if_due() {
    if (!carried_.is_due()) return;
    if (carried_.is_empty()) wait_for_output_buffer(job_slot_);
    carried_.carry(output_, output_block());
  }

  // Jobs take ring slots in order, so a slot's parity is its job's.
  TW_DEVICE void wait_for_output_buffer(JobSlot at) {
    shared_.output_free[group_].wait(at.stage % 2);
  }

  TW_DEVICE Rows finish(JobSlot at) const {
    const Job& job = job_at(at);
    return state_.finish(problem_, scales_at(at), job.sequence, corner(job),
                         cuda::lane_column() == 0);
  }

  TW_DEVICE void prepare_output(JobSlot at, Rows& factors) {
    if constexpr (Config::kFp8) carried_.restore(output_, output_block());
    clear_empty_rows(output_, factors);
    if constexpr (Config::kFp8) {
      const float v_scale = shared_.scales[at.stage].value;
      for_each_row<Output>([&](int r) TW_LAMBDA { factors[r] *= factors[r] == 0 ? 0 : v_scale; });
    }
    if constexpr (!kSharesOutput) wait_for_output_buffer(at);
    if (TW_RARELY(problem_.out_type == DType::kFloat32)) {
      const Job& job = job_at(at);
      scale_rows(output_, factors);
      cuda::store_float_rows(
          output_,
          {problem_.out, job.batch, job.head, job.sequence.query_rows, {0, problem_.value_size}},
          corner(job).row);
    }
  }

  // A float32 output has gone already, and the producer ignores this copy of it.
  TW_DEVICE void stage_output(JobSlot at, const Rows& factors) {
    scale_rows(output_, factors);
    if constexpr (kSharesOutput)
      wait_for_output_buffer(at);  // Late: another has only just used it.
    const std::uint32_t block = output_block();
    TW_UNROLL
    for (int step = 0; step < Output::kSteps; ++step) {
      ptx::store_matrices(OutputTile::step(block, 0, 2 * step),
                          output_.template packed<Companion<Element>>(0, step));
    }
    __syncwarp();
    shared_.output_staged[group_].warp_arrive();
    shared_.job_pipeline.release(at);
  }

  const TypedProblem<float>& problem_;
  ForwardShared<Config>& shared_;
  const int group_;

  JobSlot job_slot_;
  Cursor<Config::kQueryStages> query_slot_;
  Cursor<Config::kStages> key_slot_;
  Cursor<Config::kStages> value_slot_;
  int tiles_left_ = 0;
  int first_key_ = 0;
  Interval unmasked_;
  bool output_started_ = false;

  State state_;
  ptx::Matrices query_[Config::kQueryInRegisters ? kHeadSteps : 1];
  Scores scores_;
  ptx::Matrices weights_[kKeySteps];
  Output output_;
  CarriedSums<Output, OutputTile> carried_;  // Only in fp8.
};

}  // namespace tw::sm90
