// A consumer warpgroup of the backward kernel where dQ has a kernel of its own. The two have the
// same 64 keys, and run the same loop on different operands:
//
//   warpgroup 1   S = K Q     S -> P           dV += P dO
//                                  |
//   warpgroup 2   dP = V dO        +-> dS      dK += dS Q
//
// So each product has its full width, and its weights in registers. Only P crosses, in fp32.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/sm90/backward_state.cuh"

namespace tw::sm90 {

template <class Config>
class KeyConsumer {
 public:
  static_assert(!Config::kModified && Config::kKeySlots == 2);

  TW_DEVICE KeyConsumer(const BackwardArguments& arguments, BackwardShared<Config>& shared,
                        int group)
      : problem_(arguments.pass.problem), shared_(shared), weighs_(group == 0) {}

  TW_DEVICE void run() {
    shared_.jobs.follow([&](const Job& job) TW_LAMBDA {
      sums_ = {};
      if (const int steps = cuda::uniform(job.steps()); steps > 0) take_steps(job, steps);
      sums_.scale(weighs_ ? 1 : problem_.typed_scale);
      const Interval columns{0, weighs_ ? problem_.value_size : problem_.head_size};
      cuda::store_rows<Element>(sums_, problem_.d.type,
                                {weighs_ ? problem_.d.v : problem_.d.k, job.batch, job.kv_head,
                                 job.sequence.key_rows, columns},
                                job.first_key + warp_row() + cuda::lane_row());
    });
  }

 private:
  using Element = typename Config::Element;
  using Job = typename Config::Job;
  static constexpr int kRows = Config::kRowTile;
  using Scores = cuda::Transposed<cuda::Accumulator<1, kRows>>;

  TW_DEVICE void take_steps(const Job& job, int steps) {
    const Interval unmasked =
        uniform(job.sequence.rows_seeing_all(Interval{0, kGroupRows} + job.first_key));
    const Cursor<2> held{weighs_ ? 1 : 0, key_lap_};  // K, or V.
    auto& first = weighs_ ? shared_.row_pipeline : shared_.d_out_pipeline;
    auto& second = weighs_ ? shared_.d_out_pipeline : shared_.row_pipeline;
    shared_.key_pipeline.wait(held);
    for (cuda::Step step = job.first_step(); steps > 0; --steps, step = job.after(step)) {
      const auto& [q, d_out] = shared_.rows[slot_.stage];
      Scores scores;
      first.wait(slot_);
      issue_dots<Element>(scores.held, shared_.keys[held.stage], 0, weighs_ ? q : d_out);
      second.wait(slot_);
      ptx::wgmma_wait<0>();
      ptx::pin(scores.held.blocks[0]);
      if (steps == 1) shared_.key_pipeline.release(held);

      const cuda::TermsOf<Scores> terms{shared_.terms[slot_.stage].from(cuda::lane_column())};
      if (weighs_) {
        if (TW_RARELY(!unmasked.contains(Interval{0, kRows} + step.first_row))) {
          hide_unseeing(scores, job.sequence,
                        {job.batch, step.head, step.first_row + cuda::lane_column(),
                         job.first_key + warp_row() + cuda::lane_row()});
        }
        weigh(scores, terms);
      } else {
        differentiate(scores, terms);
      }
      first.release(slot_);

      ptx::Matrices rounded[kRows / 16];
      round_into<Element>(rounded, scores.held);
      finish_weighted_rows<Element>(sums_, rounded, weighs_ ? d_out : q);
      second.release(slot_);
      slot_.advance();
      handed_.advance();
    }
    key_lap_ ^= 1;
  }

  // Where this thread and its counterpart keep their i-th four weights. Matrices go in and out
  // unchanged, whatever their words hold.
  [[nodiscard]] TW_DEVICE std::uint32_t handed(int i) const {
    return ptx::shared_address(&shared_.scores[handed_.stage]) +
           (i * kGroupThreads + threadIdx.x % kGroupThreads) * sizeof(uint4);
  }

  TW_DEVICE void weigh(Scores& scores, const cuda::TermsOf<Scores>& terms) {
    const float to_log2 = problem_.scales.softmax * kLog2E<float>;
    for_each_element(scores, [&](float& score, int r, int) TW_LAMBDA {
      score = ptx::Math::exp2(score * to_log2 + terms.shift(r));
    });
    ptx::MBarrier& filled = shared_.score_pipeline.acquire(handed_);
    TW_UNROLL
    for (int i = 0; i < kRows / 8; ++i) {
      const float* four = &scores.held.blocks[0][4 * i];
      ptx::store_matrices(handed(i),
                          bit_cast<ptx::Matrices>(float4{four[0], four[1], four[2], four[3]}));
    }
    __syncwarp();
    filled.warp_arrive();
  }

  TW_DEVICE void differentiate(Scores& gradients, const cuda::TermsOf<Scores>& terms) {
    for_each_element(gradients,
                     [&](float& gradient, int r, int) TW_LAMBDA { gradient -= terms.delta(r); });
    shared_.score_pipeline.wait(handed_);
    TW_UNROLL
    for (int i = 0; i < kRows / 8; ++i) {
      const ptx::Matrices weights = ptx::load_matrices(handed(i));
      TW_UNROLL
      for (int j = 0; j < 4; ++j)
        gradients.held.blocks[0][4 * i + j] *= __uint_as_float(weights.pairs[j]);
    }
    __syncwarp();
    shared_.score_pipeline.release(handed_);
  }

  const TypedProblem<float>& problem_;
  BackwardShared<Config>& shared_;
  const bool weighs_;

  std::uint32_t key_lap_ = 0;
  Cursor<Config::kStages> slot_;
  Cursor<Config::kScoreStages> handed_;
  cuda::Accumulator<1, Config::kHeadSize> sums_;
};

}  // namespace tw::sm90
