// The schedule of the backward kernel where dQ has a kernel of its own. Both consumers have the
// same 64 keys, and run the same loop on different operands:
//
//   consumer 1   S = K Q     S -> P           dV += P dO
//                                 |
//   consumer 2   dP = V dO        +-> dS      dK += dS Q
//
// So each GEMM has its full width, and its A operand in registers. Only P is exchanged, in fp32.
#pragma once

#include "cuda/sm90/backward/state.cuh"
#include "cuda/sm90/gemm.cuh"
#include "cuda/tile/epilogue.cuh"

namespace tw::sm90 {

template <class Config>
class DkDvConsumer {
 public:
  static_assert(!Config::kModified && Config::kKeySlots == 2);

  TW_DEVICE DkDvConsumer(const BackwardArguments& arguments, BackwardShared<Config>& shared,
                         int group)
      : problem_(arguments.pass.problem), shared_(shared), takes_dv_(group == 0) {}

  TW_DEVICE void run() {
    shared_.jobs.follow([&](const Job& job) TW_LAMBDA {
      gradient_ = {};
      if (const int tiles = cuda::uniform(job.walk.count()); tiles > 0) main_loop(job, tiles);
      gradient_.scale(takes_dv_ ? 1 : problem_.typed_scale);
      const Interval columns{0, takes_dv_ ? problem_.value_size : problem_.head_size};
      cuda::store_rows<Element>(gradient_, problem_.d.type,
                                {takes_dv_ ? problem_.d.v : problem_.d.k, job.batch, job.kv_head,
                                 job.sequence.key_rows, columns},
                                job.first_key + warp_row() + cuda::lane_row());
    });
  }

 private:
  using Element = typename Config::Element;
  using Job = typename Config::Job;
  static constexpr int kRows = Config::kQueryTile;
  using Scores = cuda::Transposed<cuda::Accumulator<1, kRows>>;

  TW_DEVICE void main_loop(const Job& job, int tiles) {
    const Interval unmasked =
        cuda::uniform(job.sequence.rows_seeing_all(Interval{0, kGroupRows} + job.first_key));
    const PipelineState<2> held{takes_dv_ ? 1 : 0, key_phase_};  // K, or V.
    auto& first = takes_dv_ ? shared_.row_pipeline : shared_.d_out_pipeline;
    auto& second = takes_dv_ ? shared_.d_out_pipeline : shared_.row_pipeline;
    shared_.key_pipeline.wait(held);
    for (HeadTile tile = job.walk.first(); tiles > 0; --tiles, tile = job.walk.after(tile)) {
      const auto& [q, d_out] = shared_.rows[slot_.stage];
      Scores scores;
      first.wait(slot_);
      issue_nt(scores.tile, shared_.keys[held.stage], 0, takes_dv_ ? q : d_out);
      second.wait(slot_);
      ptx::wgmma_wait<0>();
      ptx::pin(scores.tile.blocks[0]);
      if (tiles == 1) shared_.key_pipeline.release(held);

      const cuda::TermsOf<Scores> terms{shared_.terms[slot_.stage].from(cuda::lane_column())};
      if (takes_dv_) {
        if (TW_RARELY(!unmasked.contains(Interval{0, kRows} + tile.first_row))) {
          mask_by_column(scores, job.sequence,
                         {job.batch, tile.head, tile.first_row + cuda::lane_column(),
                          job.first_key + warp_row() + cuda::lane_row()});
        }
        produce_p(scores, terms);
      } else {
        consume_p(scores, terms);
      }
      first.release(slot_);

      ptx::Matrices rounded[kRows / 16];
      round_into<Element>(rounded, scores.tile);
      gemm_nn(gradient_, rounded, takes_dv_ ? d_out : q);
      second.release(slot_);
      slot_.advance();
      exchange_.advance();
    }
    key_phase_ ^= 1;
  }

  // Where this thread and its counterpart in the other consumer keep their i-th four elements of P.
  // stmatrix and ldmatrix move any 32-bit words unchanged, so they serve for fp32 too.
  [[nodiscard]] TW_DEVICE std::uint32_t exchange_address(int i) const {
    return ptx::shared_address(&shared_.scores[exchange_.stage]) +
           (i * kGroupThreads + threadIdx.x % kGroupThreads) * sizeof(uint4);
  }

  TW_DEVICE void produce_p(Scores& scores, const cuda::TermsOf<Scores>& terms) {
    const float to_log2 = problem_.scales.softmax * kLog2E<float>;
    for_each_element(scores, [&](float& score, int r, int) TW_LAMBDA {
      score = ptx::Math::exp2(score * to_log2 + terms.shift(r));
    });
    ptx::MBarrier& full = shared_.score_pipeline.acquire(exchange_);
    TW_UNROLL
    for (int i = 0; i < kRows / 8; ++i) {
      const float* four = &scores.tile.blocks[0][4 * i];
      ptx::store_matrices(exchange_address(i),
                          bit_cast<ptx::Matrices>(float4{four[0], four[1], four[2], four[3]}));
    }
    __syncwarp();
    full.warp_arrive();
  }

  TW_DEVICE void consume_p(Scores& gradients, const cuda::TermsOf<Scores>& terms) {
    for_each_element(gradients,
                     [&](float& gradient, int r, int) TW_LAMBDA { gradient -= terms.delta(r); });
    shared_.score_pipeline.wait(exchange_);
    TW_UNROLL
    for (int i = 0; i < kRows / 8; ++i) {
      const ptx::Matrices p = ptx::load_matrices(exchange_address(i));
      TW_UNROLL
      for (int j = 0; j < 4; ++j)
        gradients.tile.blocks[0][4 * i + j] *= __uint_as_float(p.pairs[j]);
    }
    __syncwarp();
    shared_.score_pipeline.release(exchange_);
  }

  const TypedProblem<float>& problem_;
  BackwardShared<Config>& shared_;
  const bool takes_dv_;

  std::uint32_t key_phase_ = 0;
  PipelineState<Config::kStages> slot_;
  PipelineState<Config::kScoreStages> exchange_;
  cuda::Accumulator<1, Config::kHeadSize> gradient_;
};

}  // namespace tw::sm90
