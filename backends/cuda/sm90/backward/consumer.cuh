// What the two schedules that reduce dQ share: a consumer warpgroup's accumulators for dK and dV,
// and the parts of its work on one query tile. Each schedule puts those parts in its own order.
//
// Scores are computed transposed, so P and dS are already the A operands for dV and dK. Only dQ
// sums over both warpgroups' keys. For that they exchange dS, and each takes half of the GEMM.
#pragma once

#include "cuda/sm90/backward/row_cursor.cuh"
#include "cuda/sm90/gemm.cuh"
#include "cuda/sm90/staged_rows.cuh"

namespace tw::sm90 {

// RowTerms in shared memory, of which the first few shifts are read ahead of their use.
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
class BackwardGroup {
  using Element = typename Config::Element;
  static constexpr int kRows = Config::kQueryTile;
  static constexpr int kDqColumns = Config::kHeadSize / (Config::kSplitsDqColumns ? 2 : 1);
  static_assert(Config::kHeadSize == Config::kValueSize);

 public:
  // While GEMMs run, any access to shared memory takes hundreds of cycles. All but a general
  // kernel have the registers to make those of the next query tile early.
  static constexpr bool kReadsAhead = !Config::kModifiers.is_general();

  using Job = typename Config::Job;
  using Scores = cuda::Transposed<cuda::Accumulator<1, kRows>>;
  using Terms = EarlyTerms<Scores, Config::kModifiers.is_plain() ? 8 : 0>;
  using Dq = cuda::Accumulator<1, kDqColumns>;

  // The pipeline stages of one query tile.
  struct Slots {
    PipelineState<Config::kStages> rows;
    PipelineState<2> scores;

    TW_DEVICE void advance() {
      rows.advance();
      scores.advance();
    }
  };

  TW_DEVICE BackwardGroup(const BackwardArguments& arguments, BackwardShared<Config>& shared,
                          int group)
      : arguments_(arguments), problem_(arguments.pass.problem), shared_(shared), group_(group) {
    bias_slot_.advance(group);
  }

  // ---- Jobs ----

  // Calls main_loop(job, tiles) for each job that has query tiles, and writes every job's dK and
  // dV.
  template <class MainLoop>
  TW_DEVICE void for_each_job(MainLoop main_loop) {
    shared_.jobs.follow([&](const Job& job) TW_LAMBDA {
      writes_dq_ = cuda::uniform(arguments_.pass.writes_dq_directly(job.sequence.key_rows)) != 0;
      d_keys_ = {};
      d_values_ = {};
      key_sums_[0] = key_sums_[1] = 0;
      if (const int tiles = cuda::uniform(job.walk.count()); tiles > 0) main_loop(job, tiles);
      write_key_gradients(job);
      if (sums_keys()) write_key_sums(job);
    });
  }

  [[nodiscard]] TW_DEVICE RowCursor<Config> rows_of(const Job& job) const {
    return {shared_, job, group_};
  }

  TW_DEVICE void advance_rows(RowCursor<Config>& rows) const {
    rows.advance(arguments_.pass.rotates_walks);
  }

  TW_DEVICE void wait_for_keys_and_values() {
    key_slot_ = value_slot_;
    key_slot_.advance();
    shared_.key_pipeline.wait(value_slot_);
    if constexpr (Config::kValuesInRegisters) {
      take_operand(values_, shared_.values(value_slot_.stage), group_key());
      shared_.key_pipeline.release(value_slot_);
    }
    shared_.key_pipeline.wait(key_slot_);
  }

  // After a job's last dP and dS.
  TW_DEVICE void finish_scores() {
    shared_.last_scores_stored.arrive();
    if constexpr (!Config::kValuesInRegisters) shared_.key_pipeline.release(value_slot_);
  }

  TW_DEVICE void release_keys() {
    shared_.key_pipeline.release(key_slot_);
    value_slot_ = key_slot_;
    value_slot_.advance();
  }

  // ---- S and dP become P and dS ----

  // For the current tile's Q, dO and RowTerms.
  TW_DEVICE void wait_for_rows() const { shared_.row_pipeline.wait(current_.rows); }

  // The caller declares the two accumulators in a function of their own. Declared in its main loop,
  // nvcc would carry them from one tile to the next, and run out of registers.
  TW_DEVICE Terms issue_s_and_dp(Scores& scores, Scores& gradients, RowCursor<Config>& rows) {
    const int stage = current_.rows.stage;
    rows.rows_have_landed(stage);
    issue_nt(scores.tile, shared_.keys[key_slot_.stage], group_key(), shared_.rows[stage].q);
    const Terms terms(shared_.terms[stage].from(cuda::lane_column()));
    if constexpr (Config::kValuesInRegisters) {
      issue_nt(gradients.tile, values_, shared_.rows[stage].d_out);
    } else {
      issue_nt(gradients.tile, shared_.values(value_slot_.stage), group_key(),
               shared_.rows[stage].d_out);
    }
    return terms;
  }

  // Leaves P and dS in registers, and stores what the other warpgroup needs of them.
  TW_DEVICE void differentiate(Scores& scores, Scores& gradients, const Terms& terms,
                               const Job& job, const RowCursor<Config>& rows) {
    ptx::wgmma_wait<1>();
    ptx::pin(scores.tile.blocks[0]);

    const auto coord = [&]() TW_LAMBDA {
      return TileCoord{job.batch, rows.tile().head, rows.tile().first_row + cuda::lane_column(),
                       job.first_key + group_key() + warp_row() + cuda::lane_row()};
    };
    const TileCoord at = coord();
    const auto mask = [&]() TW_LAMBDA {
      finish_softcap<Config>(gradients.tile.blocks[0]);
      if constexpr (Config::kBiasCells > 0) {
        shared_.bias.template add_to<kBackwardConsumers>(scores, problem_, at, cuda::lane_column(),
                                                         warp_row() + cuda::lane_row(), bias_slot_);
      }
      rows.mask(scores, problem_, [&]() TW_LAMBDA { return Config::kSparse ? coord() : at; });
    };
    const auto wait_for_dp = [&]() TW_LAMBDA {
      ptx::pin(scores.tile.blocks[0]);
      ptx::wgmma_wait<0>();
      ptx::pin(gradients.tile.blocks[0]);
    };
    differentiate_scores<Element, Config::kModifiers>(scores, gradients, terms, problem_,
                                                      job.sequence.q_offset, at, mask, wait_for_dp,
                                                      rows.skipped_modifiers(problem_));

    if (TW_RARELY(sums_keys()))
      for_each_element(gradients, [&](float ds, int, int c) TW_LAMBDA { key_sums_[c] += ds; });
    round_into<Element>(p_, scores.tile);
    round_into<Element>(ds_, gradients.tile);
    shared_.score_pipeline.acquire(current_.scores);
    store_for_exchange(shared_.scores[current_.scores.stage], ds_);
    ptx::fence_async_proxy();
  }

  // Makes the next tile the current one, and returns the stages of the one just differentiated.
  TW_DEVICE Slots advance() {
    const Slots finished = current_;
    current_.advance();
    return finished;
  }

  // ---- dV += P dO and dK += dS Q ----

  TW_DEVICE void issue_dkdv(Slots tile) {
    const auto& [q, d_out] = shared_.rows[tile.rows.stage];
    issue_two_nn(d_values_, p_, d_out, d_keys_, ds_, q);
  }

  template <int kLaterGemms>
  TW_DEVICE void collect_dkdv() {
    ptx::wgmma_wait<kLaterGemms>();
    ptx::pin(d_values_.blocks[0]);
    ptx::pin(d_keys_.blocks[0]);
  }

  // ---- dQ = dS K, of the earliest tile whose dQ has not been staged ----

  TW_DEVICE void issue_dq(Dq& dq) {
    const ptx::Descriptor a = operand(shared_.scores[pending_.scores.stage], 0, dq_row());
    const ptx::Descriptor b = operand(shared_.keys[key_slot_.stage], 0, dq_column()).unhoisted();
    ptx::wgmma_fence();
    TW_UNROLL
    for (int step = 0; step < Config::kKeyTile / 16; ++step) {
      ptx::wgmma<Element, true, true>(dq.blocks[0], a.at(ScoreTile::offset(16 * step, 0)),
                                      b.at(Config::KeyTile::offset(16 * step, 0)), step > 0);
    }
    ptx::wgmma_commit();
  }

  // Stages dQ for the producer, over that tile's Q and dO, which both warpgroups must have read. A
  // caller with a later GEMM in flight knows so already, from the ping-pong barrier.
  template <int kLaterGemms>
  TW_DEVICE void collect_dq(Dq& dq, const Job& job) {
    ptx::wgmma_wait<kLaterGemms>();
    ptx::pin(dq.blocks[0]);
    shared_.score_pipeline.release(pending_.scores);
    const int stage = pending_.rows.stage;
    if constexpr (kLaterGemms == 0) shared_.last_rows_read.wait(job_phase_);
    if (TW_RARELY(writes_dq_)) {
      write_dq(dq, job, shared_.tiles[stage]);
    } else {
      stage_dq(dq, stage);
    }
    shared_.d_q_staged[stage].arrive();
    pending_.advance();
  }

  // The last of a job, with nothing to overlap it.
  TW_DEVICE void last_dq(const Job& job) {
    Dq dq;
    shared_.last_rows_read.arrive();
    shared_.last_scores_stored.wait(job_phase_);
    issue_dq(dq);
    collect_dq<0>(dq, job);
    job_phase_ ^= 1;
  }

 private:
  using ScoreTile = typename Config::ScoreTile;
  using Operand = ptx::Matrices[kRows / 16];
  using Gradient = cuda::Accumulator<1, Config::kHeadSize>;

  [[nodiscard]] TW_DEVICE int group_key() const { return group_ * kGroupRows; }
  [[nodiscard]] TW_DEVICE int dq_row() const {
    return Config::kSplitsDqColumns ? 0 : group_ * kGroupRows;
  }
  [[nodiscard]] TW_DEVICE int dq_column() const {
    return Config::kSplitsDqColumns ? group_ * kDqColumns : 0;
  }

  // They pass through the buffer in which the next job will first exchange dS.
  TW_DEVICE void write_key_gradients(const Job& job) {
    const int thread = ptx::fresh_thread_index() & (kGroupThreads - 1);
    const int own = group_key() + thread / cuda::kWarpSize * 16;
    const int first_key = job.first_key + own;
    const auto store = [&](Gradient& gradient, const cuda::Destination& to) TW_LAMBDA {
      store_strip(shared_.scores[current_.scores.stage], own, gradient, problem_.d.type, to,
                  first_key);
    };
    shared_.score_pipeline.acquire(current_.scores);
    cuda::finish_key_gradients<Config::kMayDrop>(d_keys_, d_values_, problem_, job, 0, store);
  }

  [[nodiscard]] TW_DEVICE bool sums_keys() const {
    return Config::kBiasCells > 0 && arguments_.key_bias_parts != nullptr;
  }

  // The parts of one element of d_bias are numbered by what it sums over: batch, head and split.
  TW_DEVICE void write_key_sums(const Job& job) const {
    const ScoreShape shape = problem_.d.bias_shape;
    const int splits = arguments_.pass.splits.count();
    const int of_sequence = shape.heads == 1 ? problem_.kv_heads * splits : splits;
    const std::int64_t part = std::int64_t{shape.batch == 1 ? job.batch : 0} * of_sequence +
                              job.result_head % of_sequence;
    const std::int64_t row =
        (part * shape.batch + job.batch % shape.batch) * shape.heads + job.kv_head % shape.heads;
    TW_UNROLL
    for (int c = 0; c < Scores::columns(); ++c) {
      const int key =
          job.first_key + group_key() + warp_row() + cuda::lane_row() + Scores::column_offset(c);
      const float sum = Gradient::sum_across_row(key_sums_[c]);
      if (cuda::lane_column() == 0 && key < shape.keys)
        arguments_.key_bias_parts[row * shape.keys + key] = sum;
    }
  }

  TW_DEVICE void stage_dq(const Dq& dq, int stage) const {
    const int first = (dq_row() + warp_row()) * Config::kHeadSize + dq_column() * cuda::kStripRows +
                      4 * cuda::lane_index();
    const std::uint32_t address = ptx::shared_address(&shared_.rows[stage]) + 4 * first;
    TW_UNROLL
    for (int i = 0; i < kDqColumns / 8; ++i) {
      const float* four = &dq.blocks[0][4 * i];
      ptx::store_shared(address + i * cuda::kFragmentFloats * 4,
                        bit_cast<uint4>(float4{four[0], four[1], four[2], four[3]}));
    }
  }

  TW_DEVICE void write_dq(Dq& dq, const Job& job, HeadTile tile) const {
    dq.scale(problem_.typed_scale);
    const Interval columns{dq_column(), smaller(dq_column() + kDqColumns, problem_.head_size)};
    cuda::store_rows<Element>(
        dq, arguments_.pass.dq_type,
        {problem_.d.q, job.batch, tile.head, job.sequence.query_rows, columns},
        tile.first_row + dq_row() + warp_row() + cuda::lane_row());
  }

  TW_DEVICE void store_for_exchange(ScoreTile& tile, const Operand& rounded) const {
    const std::uint32_t block =
        ptx::shared_address(&tile) +
        ScoreTile::column_major_block(group_key() + warp_row(), cuda::lane_index());
    TW_UNROLL
    for (int i = 0; i < kRows / 16; ++i)
      ptx::store_matrices(ScoreTile::step(block, 0, 2 * i), rounded[i]);
  }

  const BackwardArguments& arguments_;
  const TypedProblem<float>& problem_;
  BackwardShared<Config>& shared_;
  const int group_;

  PipelineState<Config::kKeySlots> value_slot_;
  PipelineState<Config::kKeySlots> key_slot_;
  Slots current_;
  Slots pending_;  // Of the earliest tile whose dQ has not been staged.
  std::uint32_t job_phase_ = 0;

  typename Config::Bias::Slot bias_slot_;
  bool writes_dq_ = false;  // Whether the job has all the keys of its sequence.

  ptx::Matrices values_[Config::kValuesInRegisters ? Config::kValueSize / 16 : 1];
  float key_sums_[Scores::columns()];
  Operand p_;
  Operand ds_;
  Gradient d_keys_;
  Gradient d_values_;
};

}  // namespace tw::sm90
