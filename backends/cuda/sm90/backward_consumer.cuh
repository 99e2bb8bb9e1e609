// A consumer warpgroup of the backward kernel: 64 keys, with their dK and dV in its registers.
//
// Scores are computed transposed, so P and dS are already the operands for dV and dK. Only dQ sums
// over both warpgroups' keys. For that they exchange dS, and each takes half of the product:
//
//   tensor cores   S = K Q(i), dP = V dO(i)          dQ(i-1) = dS K   dV += P dO, dK += dS Q
//   other units                  S -> P, dP -> dS(i)                  stage dQ(i-1)
//
// The other warpgroup's products fill the gap. Taking dQ a step late lets it run that far
// behind, which measured 8% faster.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/sm90/backward_state.cuh"

namespace tw::sm90 {

// Rows' terms, of which the first few shifts are read ahead of their use.
template <class Scores, int kShifts>
class EarlyTerms : public cuda::TermsOf<Scores> {
 public:
  TW_DEVICE explicit EarlyTerms(cuda::TermsAt at) : Stored{at} {
    TW_UNROLL
    for (int r = 0; r < kShifts; ++r) shifts_[r] = Stored::shift(r);
  }

  [[nodiscard]] TW_DEVICE float shift(int r) const {
    return r < kShifts ? shifts_[r] : Stored::shift(r);
  }

 private:
  using Stored = cuda::TermsOf<Scores>;
  PerRow<Scores> shifts_;
};

template <class Config>
class BackwardConsumer {
 public:
  TW_DEVICE BackwardConsumer(const BackwardArguments& arguments, BackwardShared<Config>& shared,
                             int group)
      : problem_(arguments.pass.problem), shared_(shared), group_(group) {}

  TW_DEVICE void run() {
    if (group_ == kBackwardConsumers - 1) end_products();
    shared_.jobs.follow([&](const Job& job) TW_LAMBDA {
      d_keys_ = {};
      d_values_ = {};
      if (const int steps = cuda::uniform(job.steps()); steps > 0) take_steps(job, steps);
      cuda::store_key_gradients<Element, Config::kModified>(
          d_keys_, d_values_, problem_, job, group_key() + warp_row(), group_column());
    });
  }

 private:
  using Element = typename Config::Element;
  using Job = typename Config::Job;
  using KeyTile = typename Config::KeyTile;
  using RowTile = typename Config::RowTile;
  using ScoreTile = typename Config::ScoreTile;
  static constexpr bool kShares = Config::kSharesKeys;
  static constexpr int kRows = Config::kRowTile / (kShares ? 2 : 1);
  static constexpr int kColumns = Config::kHeadSize / (kShares ? 2 : 1);
  // The warpgroups split dQ by rows if there are enough, and otherwise by columns.
  static constexpr bool kSplitsRows = Config::kRowTile == 2 * kGroupRows;
  static constexpr int kShareColumns = Config::kHeadSize / (kSplitsRows ? 1 : 2);
  // One turn can run from a step's sums through the next one's scores, which leaves a whole turn
  // for P and dS. The warpgroups are then half a step apart, and that takes a fourth stage of rows.
  static constexpr bool kOneTurn = Config::kStages > 3;
  // While products run, any access to shared memory takes hundreds of cycles. A plain kernel has
  // the registers to make those of the next step early.
  static constexpr bool kReadsAhead = !Config::kModified;
  using Scores = cuda::Transposed<cuda::Accumulator<1, kRows>>;
  using Terms = EarlyTerms<Scores, kReadsAhead ? 8 : 0>;
  using Rounded = ptx::Matrices[kRows / 16];
  using Sums = cuda::Accumulator<1, kColumns>;
  using Share = cuda::Accumulator<1, kShareColumns>;

  // The buffers of one step.
  struct Slots {
    Cursor<Config::kStages> rows;
    Cursor<Config::kScoreStages> scores;

    TW_DEVICE void advance() {
      rows.advance();
      scores.advance();
    }
  };

  TW_DEVICE void take_steps(const Job& job, int steps) {
    const Interval unmasked = uniform(
        job.sequence.rows_seeing_all(Interval{0, kGroupRows} + job.first_key + group_key()));
    const Interval heads = uniform(job.heads);
    cuda::Step step = job.first_step();
    if constexpr (kReadsAhead) step = {heads.begin, cuda::uniform(step.first_row)};
    key_slot_ = value_slot_;
    key_slot_.advance();
    shared_.key_pipeline.wait(value_slot_);
    shared_.key_pipeline.wait(key_slot_);
    await_next_rows(steps);
    if constexpr (kOneTurn) begin_products();
    for (int left = steps; left > 0; --left) {
      if constexpr (!kReadsAhead) shared_.row_pipeline.wait(current_.rows);
      differentiate(job, step, unmasked);
      if constexpr (kReadsAhead) step = Job::after(step, heads);
      if (left == 1) shared_.key_pipeline.release(value_slot_);
      if constexpr (kShares) {
        finish_shared_step();
        await_next_rows(left - 1);
      } else if (left < steps) {
        finish_step<true>(left);
      } else {
        finish_step<false>(left);
      }
      if constexpr (!kReadsAhead) step = job.after(step);
    }
    if constexpr (kOneTurn) end_products();
    if constexpr (!kShares) {
      Share share;
      shared_.score_pipeline.wait(owed_.scores);
      issue_d_queries(share);
      collect_d_queries<0>(share);
    }
    shared_.key_pipeline.release(key_slot_);
    value_slot_ = key_slot_;
    value_slot_.advance();
  }

  // A step's dK and dV, and the dQ of the one before. Having the turn shows that the other
  // warpgroup has finished with that one, so it needs no other wait.
  template <bool kOwes>
  TW_DEVICE void finish_step(int left) {
    Share share;
    const Slots step = advance();
    begin_products();
    if constexpr (kOwes) issue_d_queries(share);
    issue_d_keys(step);
    if constexpr (!kOneTurn) end_products();
    if constexpr (kOneTurn) await_next_rows(left - 1);
    if constexpr (kOwes) collect_d_queries<1>(share);
    if constexpr (!kOneTurn) await_next_rows(left - 1);
    collect_d_keys<0>(step);
  }

  TW_DEVICE Slots advance() {
    const Slots step = current_;
    current_.advance();
    return step;
  }

  TW_DEVICE void await_next_rows(int steps_to_come) const {
    if (kReadsAhead && steps_to_come > 0) shared_.row_pipeline.wait(current_.rows);
  }

  // Sharers owe nothing from one step to the next.
  TW_DEVICE void finish_shared_step() {
    Share share;
    const Slots step = advance();
    shared_.score_pipeline.wait(step.scores);
    issue_d_keys(step);
    issue_d_queries(share);
    collect_d_keys<1>(step);
    collect_d_queries<0>(share);
  }

  [[nodiscard]] TW_DEVICE int group_key() const { return kShares ? 0 : group_ * kGroupRows; }
  [[nodiscard]] TW_DEVICE int group_row() const { return kShares ? group_ * kRows : 0; }
  [[nodiscard]] TW_DEVICE int group_column() const { return kShares ? group_ * kColumns : 0; }
  [[nodiscard]] TW_DEVICE int share_row() const { return kSplitsRows ? group_ * kGroupRows : 0; }
  [[nodiscard]] TW_DEVICE int share_column() const {
    return kSplitsRows ? 0 : group_ * kShareColumns;
  }

  // Sharers need each other's scores at once, and so work in step.
  TW_DEVICE void begin_products() const {
    if constexpr (!kShares) wait_turn(group_);
  }
  TW_DEVICE void end_products() const {
    if constexpr (!kShares) pass_turn(group_, kBackwardConsumers);
  }

  // ---- P and dS ----

  TW_DEVICE void differentiate(const Job& job, cuda::Step step, Interval unmasked) {
    const int stage = current_.rows.stage;
    Scores scores;
    Scores gradients;
    if constexpr (!kOneTurn) begin_products();
    issue_dots<Element>(scores.held, shared_.keys[key_slot_.stage], group_key(),
                        shared_.rows[stage].q, group_row());
    const Terms terms(shared_.terms[stage].from(group_row() + cuda::lane_column()));
    issue_dots<Element>(gradients.held, shared_.keys[value_slot_.stage], group_key(),
                        shared_.rows[stage].d_out, group_row());
    end_products();
    ptx::wgmma_wait<1>();
    ptx::pin(scores.held.blocks[0]);

    const Interval rows = Interval{0, kRows} + step.first_row + group_row();
    const Corner at{job.batch, step.head, rows.begin + cuda::lane_column(),
                    job.first_key + group_key() + warp_row() + cuda::lane_row()};
    const auto hide = [&]() TW_LAMBDA {
      if (TW_RARELY(!unmasked.contains(rows))) hide_unseeing(scores, job.sequence, at);
    };
    const auto await = [&]() TW_LAMBDA {
      ptx::pin(scores.held.blocks[0]);
      ptx::wgmma_wait<0>();
      ptx::pin(gradients.held.blocks[0]);
    };
    differentiate_scores<Element, Config::kModified>(scores, gradients, terms, problem_,
                                                     job.sequence.q_offset, at, hide, await);

    round_into<Element>(weights_, scores.held);
    round_into<Element>(gradients_, gradients.held);
    ptx::MBarrier& handed = shared_.score_pipeline.acquire(current_.scores);
    hand_over(shared_.scores[current_.scores.stage], gradients_);
    if constexpr (kShares) hand_over(shared_.scores[1], weights_);
    ptx::fence_async_proxy();
    __syncwarp();
    handed.warp_arrive();
  }

  TW_DEVICE void hand_over(ScoreTile& tile, const Rounded& rounded) const {
    const std::uint32_t block =
        ptx::shared_address(&tile) +
        ScoreTile::column_major_block(group_key() + warp_row(), cuda::lane_index(), group_row());
    TW_UNROLL
    for (int i = 0; i < kRows / 16; ++i)
      ptx::store_matrices(ScoreTile::step(block, 0, 2 * i), rounded[i]);
  }

  // ---- dK and dV ----

  TW_DEVICE void issue_d_keys(Slots step) {
    const auto& [q, d_out] = shared_.rows[step.rows.stage];
    if constexpr (!kShares) {
      ptx::pin(weights_);
      ptx::pin(gradients_);
    }
    ptx::pin(d_values_.blocks[0]);
    ptx::pin(d_keys_.blocks[0]);
    ptx::wgmma_fence();
    add_product(d_values_, weights_, shared_.scores[1], d_out);
    add_product(d_keys_, gradients_, shared_.scores[0], q);
    ptx::wgmma_commit();
  }

  // The left operand is this warpgroup's own, or what the sharers handed over.
  TW_DEVICE void add_product(Sums& sums, const Rounded& own, const ScoreTile& handed,
                             const RowTile& rows) const {
    if constexpr (kShares) {
      const ptx::Descriptor a = operand(handed);
      const ptx::Descriptor b = operand(rows, 0, group_column());
      TW_UNROLL
      for (int step = 0; step < Config::kRowTile / 16; ++step) {
        ptx::wgmma<Element, true>(sums.blocks[0], a.at(ScoreTile::offset(0, 2 * step)),
                                  b.at(RowTile::offset(16 * step, 0)), true);
      }
    } else {
      add_weighted_rows<Element>(sums, own, rows);
    }
  }

  template <int kStillRunning>
  TW_DEVICE void collect_d_keys(Slots step) {
    ptx::wgmma_wait<kStillRunning>();
    ptx::pin(d_values_.blocks[0]);
    ptx::pin(d_keys_.blocks[0]);
    shared_.rows_read[step.rows.stage].warp_arrive();
  }

  // ---- dQ ----

  TW_DEVICE void issue_d_queries(Share& share) {
    const ptx::Descriptor a = operand(shared_.scores[owed_.scores.stage], 0, share_row());
    const ptx::Descriptor b = operand(shared_.keys[key_slot_.stage], 0, share_column()).afresh();
    ptx::wgmma_fence();
    TW_UNROLL
    for (int step = 0; step < Config::kKeyTile / 16; ++step) {
      ptx::wgmma<Element, true, true>(share.blocks[0], a.at(ScoreTile::offset(16 * step, 0)),
                                      b.at(KeyTile::offset(16 * step, 0)), step > 0);
    }
    ptx::wgmma_commit();
  }

  template <int kStillRunning>
  TW_DEVICE void collect_d_queries(Share& share) {
    ptx::wgmma_wait<kStillRunning>();
    ptx::pin(share.blocks[0]);
    shared_.score_pipeline.release(owed_.scores);
    // With dK still running, this is within a turn. See finish_step.
    if constexpr (kStillRunning == 0) shared_.rows_read[owed_.rows.stage].wait(owed_.rows.lap);
    const int first = (share_row() + warp_row()) * Config::kHeadSize +
                      share_column() * cuda::kStripRows + 4 * cuda::lane_index();
    const std::uint32_t piece = ptx::shared_address(&shared_.rows[owed_.rows.stage]) + 4 * first;
    TW_UNROLL
    for (int i = 0; i < kShareColumns / 8; ++i) {
      const float* four = &share.blocks[0][4 * i];
      ptx::store_shared(piece + i * cuda::kPieceFloats * 4,
                        bit_cast<uint4>(float4{four[0], four[1], four[2], four[3]}));
    }
    __syncwarp();
    shared_.d_q_staged[owed_.rows.stage].warp_arrive();
    owed_.advance();
  }

  const TypedProblem<float>& problem_;
  BackwardShared<Config>& shared_;
  const int group_;

  Cursor<Config::kKeySlots> value_slot_;
  Cursor<Config::kKeySlots> key_slot_;
  Slots current_;
  Slots owed_;  // Of the earliest step whose dQ has not been staged.

  Rounded weights_;
  Rounded gradients_;
  Sums d_keys_;
  Sums d_values_;
};

}  // namespace tw::sm90
