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
// The series does not drain between jobs. The step that opens a job carries the last P V of the job
// before, and writes that output where another step would rescale it.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/common/prefetch.cuh"
#include "cuda/ptx/wgmma.cuh"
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
      while (tiles_left_ > 0) middle_step();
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
  using State = RowState<Element, Scores, Config::kModified>;
  using Rows = typename State::Rows;
  using QueryTile = typename Config::QueryTile;
  using KeyTile = typename Config::KeyTile;
  using ValueTile = typename Config::ValueTile;
  using OutputTile = typename Config::OutputTile;
  using JobSlot = Cursor<kJobStages>;
  static constexpr int kHeadSteps = Config::kHeadSize / 16;

  TW_DEVICE void middle_step() {
    issue_both_products();
    collect_scores<1, false>();
    Rows rescale;
    const bool moved = weigh<false>(rescale);
    collect_output();
    round_weights();
    if (TW_RARELY(moved)) scale_rows(output_, rescale);
    output_started_ = true;
  }

  TW_DEVICE void step_between_jobs(JobSlot finished) {
    issue_both_products();
    const Rows factors = finish(finished);
    collect_scores<1>();
    weigh_first_tile();
    collect_output();
    round_weights();
    write_output(finished, factors);
  }

  TW_DEVICE void first_step() {
    shared_.k_pipeline.wait(key_slot_);
    wait_turn(group_);
    issue_scores();
    pass_turn(group_, Config::kConsumers);
    collect_scores<0>();
    weigh_first_tile();
    round_weights();
  }

  TW_DEVICE void last_step(JobSlot finished) {
    shared_.v_pipeline.wait(value_slot_);
    issue_output();
    const Rows factors = finish(finished);
    collect_output();
    write_output(finished, factors);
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

  TW_DEVICE void issue_both_products() {
    shared_.k_pipeline.wait(key_slot_);
    wait_turn(group_);
    issue_scores();
    // The second product could not start yet anyway.
    if (Config::kModified && tiles_left_ > 1)
      cuda::prefetch_entries<Scores>(problem_, corner(job_at(job_slot_)));
    shared_.v_pipeline.wait(value_slot_);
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
    const ptx::Descriptor values(ptx::shared_address(&shared_.v[value_slot_.stage]),
                                 ValueTile::kPanelBytes);
    ptx::pin(output_.blocks[0]);
    ptx::pin(weights_);
    ptx::wgmma_fence();
    TW_UNROLL
    for (int step = 0; step < Scores::kSteps; ++step) {
      ptx::wgmma<Element, true>(output_.blocks[0], weights_[step],
                                values.at(ValueTile::offset(16 * step, 0)),
                                step > 0 || output_started_);
    }
    ptx::wgmma_commit();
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

  template <bool kFirstTile>
  TW_DEVICE bool weigh(Rows& rescale) {
    const Job& job = job_at(job_slot_);
    const bool moved = state_.template weigh<kFirstTile>(
        scores_, problem_, job.sequence, {first_key_, first_key_ + Config::kKeyTile}, unmasked_,
        corner(job), rescale);
    first_key_ += Config::kAscends ? Config::kKeyTile : -Config::kKeyTile;
    return moved;
  }

  TW_DEVICE void weigh_first_tile() {
    state_ = {};
    output_started_ = false;
    Rows unused;
    weigh<true>(unused);
  }

  TW_DEVICE void round_weights() {
    TW_UNROLL
    for (int step = 0; step < Scores::kSteps; ++step)
      weights_[step] = scores_.template packed<Element>(0, step);
  }

  // ---- The output ----

  TW_DEVICE Rows finish(JobSlot at) const {
    const Job& job = job_at(at);
    return state_.finish(problem_, job.sequence, corner(job), cuda::lane_column() == 0);
  }

  TW_DEVICE void write_output(JobSlot at, const Rows& factors) {
    normalise(output_, factors);
    // Jobs take ring slots in order, so a slot's parity is its job's.
    shared_.output_free[group_].wait(at.stage % 2);
    if (TW_RARELY(problem_.out_type == DType::kFloat32)) {
      const Job& job = job_at(at);
      cuda::store_float_rows(
          output_,
          {problem_.out, job.batch, job.head, job.sequence.query_rows, {0, problem_.value_size}},
          corner(job).row);
    } else {
      const std::uint32_t block = warp_block(shared_.out[group_ % Config::kOutputBuffers]);
      TW_UNROLL
      for (int step = 0; step < Output::kSteps; ++step) {
        ptx::store_matrices(OutputTile::step(block, 0, 2 * step),
                            output_.template packed<Element>(0, step));
      }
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
  ptx::Matrices weights_[Scores::kSteps];
  Output output_;
};

}  // namespace tw::sm90
