// The consumers of the wide backward kernel. Their first GEMMs leave one with a step's S and the
// other with its dP, and both need all of dS. So they divide the step's 32 rows:
//
//   consumer 0   S    \ /   S, dP -> dS of the first 16   \ /   += dS B, for the first 256 columns
//   consumer 1   dP   / \   S, dP -> dS of the last 16    / \   += dS B, for the last 256 columns
//
// For dV each has one term of S instead, and they swap P. A thread swaps only with the same thread
// of the other consumer, so a barrier joins just two warps.
#pragma once

#include "cuda/key_mask/apply.cuh"
#include "cuda/sm90/backward/wide/state.cuh"
#include "cuda/sm90/gemm.cuh"
#include "cuda/tile/epilogue.cuh"

namespace tw::sm90 {

template <class Config>
class WideConsumer {
 public:
  TW_DEVICE WideConsumer(const typename Config::Arguments& arguments,
                         WideBackwardShared<Config>& shared, int group)
      : problem_(arguments.pass.problem), shared_(shared), group_(group) {}

  TW_DEVICE void run() {
    shared_.jobs.follow([&](const Job& job) TW_LAMBDA {
      gradient_ = {};
      if (Config::has_steps(job)) {
        take_held_operand();
        for (bool is_last = false; !is_last;) is_last = take_step(job);
        back_slot_.advance();
      }
      store(job);
    });
  }

 private:
  using Element = typename Config::Element;
  using Job = typename Config::Job;
  using StepTile = typename Config::StepTile;
  using Step = typename WideBackwardShared<Config>::Step;
  using Words = typename WideBackwardShared<Config>::Words;

  static constexpr int kShare = kStepRows / kBackwardConsumers;
  static constexpr int kFrontSteps = Config::Front::kColumns / 16;
  static constexpr unsigned kAddends = kBiasModifier | kMaskModifier | kTreeModifier;
  using Product = cuda::Accumulator<1, kStepRows>;
  using Share = cuda::Accumulator<1, kShare>;
  using Scores = std::conditional_t<Config::kHoldsKeys, cuda::Transposed<Share>, Share>;

  TW_DEVICE static unsigned thread() { return threadIdx.x % kGroupThreads; }

  // Of this thread's first score, from the step's first.
  [[nodiscard]] TW_DEVICE TileCoord offset() const {
    const int held = warp_row() + cuda::lane_row();
    const int passing = group_ * kShare + cuda::lane_column();
    return {.row = Config::kHoldsKeys ? passing : held, .key = Config::kHoldsKeys ? held : passing};
  }

  [[nodiscard]] TW_DEVICE TileCoord first_score(const Job& job, const Step& step) const {
    return {job.batch, step.place.head, step.place.first_row + offset().row,
            step.place.first_key + offset().key};
  }

  [[nodiscard]] TW_DEVICE cuda::TermsAt terms_of(Step& step) const {
    const int row = offset().row;
    return step.terms[Config::kHoldsKeys ? 0 : row / kStepRows].from(row & (kStepRows - 1));
  }

  TW_DEVICE void take_held_operand() {
    for (auto& pipeline : shared_.pipelines) pipeline.wait(slot_);
    take_operand(front_, shared_.front(slot_.stage, group_));
    for (auto& pipeline : shared_.pipelines) pipeline.release(slot_);
    slot_.advance();
    shared_.back_pipelines[group_].wait(back_slot_);
  }

  // Returns whether it was the job's last.
  TW_DEVICE bool take_step(const Job& job) {
    auto& [late, early] = shared_.pipelines;
    Step& step = shared_.steps[step_slot_.stage];
    const int own = Config::kNeedsDp ? group_ : kEarly;
    Product product;
    shared_.pipelines[own].wait(slot_);
    issue_first_gemm(product, shared_.tiles[slot_.stage][own]);
    shared_.step_pipeline.wait(step_slot_);
    const bool is_last = cuda::uniform(step.is_last) != 0;
    Scores scores;
    Scores gradients;
    const auto finish_first_gemm = [&]() TW_LAMBDA {
      if constexpr (Config::kNeedsDp) shared_.pipelines[1 - own].wait(slot_);
      ptx::wgmma_wait<0>();
      ptx::pin(product.blocks[0]);
      early.release(slot_);
      if (is_last) shared_.back_pipelines[group_].release(back_slot_);
      group_ == 0 ? swap_share<1>(product) : swap_share<0>(product);
      scores = {product.template columns_from<kShare>(0)};
      gradients = {product.template columns_from<kShare>(kShare)};
      if constexpr (!Config::kNeedsDp) {
        for_each_element(scores,
                         [&](float& score, int r, int c) TW_LAMBDA { score += gradients(r, c); });
      }
    };
    if (TW_RARELY(cuda::uniform(step.is_plain) == 0)) {
      differentiate_with_options(scores, gradients, job, step, finish_first_gemm);
    } else {
      differentiate_plainly(scores, gradients, step, finish_first_gemm);
    }

    const auto share = bit_cast<Share>(Config::kNeedsDp ? gradients : scores);
    if constexpr (!Config::kNeedsDp) late.wait(slot_);
    second_gemm(share.template packed<Element>(0, 0), shared_.tiles[slot_.stage][kLate]);
    late.release(slot_);
    shared_.step_pipeline.release(step_slot_);
    slot_.advance();
    step_slot_.advance();
    return is_last;
  }

  TW_DEVICE void issue_first_gemm(Product& product, const StepTile& tile) {
    using Back = typename Config::Back;
    const ptx::Descriptor back = operand(shared_.backs[group_]).unhoisted();
    const ptx::Descriptor b = operand(tile, 0, Config::first_column(group_));
    const auto b_at = [&](int step) TW_LAMBDA { return b.at(StepTile::offset(0, 2 * step)); };
    ptx::pin(front_);
    ptx::wgmma_fence();
    TW_UNROLL
    for (int step = 0; step < kFrontSteps; ++step)
      ptx::wgmma<Element, false>(product.blocks[0], front_[step], b_at(step), step > 0);
    TW_UNROLL
    for (int step = 0; step < Back::kColumns / 16; ++step) {
      ptx::wgmma<Element, false>(product.blocks[0], back.at(Back::offset(0, 2 * step)),
                                 b_at(kFrontSteps + step), true);
    }
    ptx::wgmma_commit();
  }

  TW_DEVICE static std::uint32_t own_words(const Words& words) {
    return ptx::shared_address(&words[thread()]);
  }

  // Each of the two swaps shows that the other's buffer has been read, so one barrier each will do.
  TW_DEVICE static void meet_other_consumer() {
    ptx::barrier_sync(1 + static_cast<int>(thread() / cuda::kWarpSize),
                      kBackwardConsumers * cuda::kWarpSize);
  }

  // Gives the other consumer's share of the product for this one's share of the other product.
  // Both then have the first consumer's values in the first half, and the second's in the second.
  template <int kOther>
  TW_DEVICE void swap_share(Product& product) const {
    float* share = &product.blocks[0][kOther * kShare / 2];
    TW_UNROLL
    for (int i = 0; i < 2; ++i) {
      const float* four = share + 4 * i;
      ptx::store_shared(own_words(shared_.products[kOther][i]),
                        bit_cast<uint4>(float4{four[0], four[1], four[2], four[3]}));
    }
    meet_other_consumer();
    TW_UNROLL
    for (int i = 0; i < 2; ++i) {
      const auto four =
          bit_cast<ptx::Matrices>(ptx::load_shared(own_words(shared_.products[1 - kOther][i])));
      TW_UNROLL
      for (int j = 0; j < 4; ++j) share[4 * i + j] = __uint_as_float(four.pairs[j]);
    }
  }

  // The tensor cores are idle from finish() until the second GEMM. So this and the next do all that
  // they can before they call it.
  template <class Finish>
  TW_DEVICE void differentiate_plainly(Scores& scores, Scores& gradients, Step& step,
                                       Finish finish) const {
    cuda::HeldTerms<Scores> terms;
    for_each_row<Scores>([&](int r) TW_LAMBDA {
      terms.read(r, terms_of(step).from(Scores::row_offset(r)), /*drops=*/false);
    });
    finish();
    // The RowTerms have the form for a kernel that may have a bias.
    constexpr ModifierSet kSameTerms{.optional = kBiasModifier};
    const auto nothing = []() TW_LAMBDA {};
    differentiate_scores<Element, kSameTerms>(scores, gradients, terms, problem_, 0, {}, nothing,
                                              nothing, /*skipped=*/kEveryModifier);
  }

  template <class Finish>
  TW_DEVICE void differentiate_with_options(Scores& scores, Scores& gradients, const Job& job,
                                            Step& step, Finish finish) const {
    Scores addends = bias_and_masks(job, step);
    finish();
    const auto add = [&]() TW_LAMBDA {
      const float unit = problem_.scales.modifiers & kBiasModifier ? problem_.scales.unit : 1;
      for_each_element(scores, [&](float& score, int r, int c) TW_LAMBDA {
        score = biased<ptx::Math>(score, unit, addends(r, c));
      });
    };
    differentiate_scores<Element, kGeneral>(
        scores, gradients, cuda::TermsOf<Scores>{terms_of(step)}, problem_, job.sequence.q_offset,
        first_score(job, step), add, []() TW_LAMBDA {}, /*skipped=*/kAddends);
  }

  // Each score's bias, or -inf if anything hides it.
  [[nodiscard]] TW_DEVICE Scores bias_and_masks(const Job& job, const Step& step) const {
    const StepPlace place = step.place;
    const TileCoord at = first_score(job, step);
    const unsigned modifiers = problem_.scales.modifiers & ~place.skipped_modifiers(problem_);
    Scores addends{};
    modify_scores<Element>(addends, problem_, problem_.scales.with_modifiers(modifiers & kAddends),
                           job.sequence.q_offset, at);
    if (TW_RARELY(step.is_cut != 0)) {
      mask_by_column(addends, job.sequence, at);
      if (!job.holes.empty()) cuda::apply_key_mask(addends, problem_, at);
    }
    if (TW_RARELY(place.cell != kFullCell && problem_.cells.has_patterns()))
      mask_by_cell(addends, problem_.cells, place.cell, at);
    return addends;
  }

  // This consumer's own share goes first, and runs while the other's arrives.
  TW_DEVICE void second_gemm(ptx::Matrices rounded, const StepTile& tile) {
    const auto issue = [&](ptx::Matrices(&share)[1], int consumer) TW_LAMBDA {
      const ptx::Descriptor b = operand(tile, consumer * kShare, group_ * kConsumerColumns);
      ptx::pin(share);
      ptx::wgmma_fence();
      ptx::wgmma<Element, true>(gradient_.blocks[0], share[0], b.at(0), true);
    };
    ptx::store_shared(own_words(shared_.rounded[1 - group_]), bit_cast<uint4>(rounded));
    ptx::Matrices own[]{rounded};
    ptx::pin(gradient_.blocks[0]);
    issue(own, group_);
    meet_other_consumer();
    ptx::Matrices other[]{
        bit_cast<ptx::Matrices>(ptx::load_shared(own_words(shared_.rounded[group_])))};
    issue(other, 1 - group_);
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(gradient_.blocks[0]);
  }

  TW_DEVICE void store(const Job& job) {
    const auto write = [&](const View& view, int head, Interval rows, int first) TW_LAMBDA {
      const Interval columns{group_ * kConsumerColumns,
                             Config::kNeedsDp ? problem_.head_size : problem_.value_size};
      cuda::store_rows<Element>(gradient_, problem_.d.type, {view, job.batch, head, rows, columns},
                                first + warp_row() + cuda::lane_row());
    };
    gradient_.scale(Config::kNeedsDp ? problem_.typed_scale : problem_.dropout_gain);
    if constexpr (Config::kHoldsKeys) {
      write(Config::kNeedsDp ? problem_.d.k : problem_.d.v, job.result_head, job.sequence.key_rows,
            job.first_key);
    } else {
      write(problem_.d.q, job.head, job.sequence.query_rows, job.first_row);
    }
  }

  const TypedProblem<float>& problem_;
  WideBackwardShared<Config>& shared_;
  const int group_;

  PipelineState<Config::kStages> slot_;
  PipelineState<kPostedSteps> step_slot_;
  PipelineState<1> back_slot_;
  ptx::Matrices front_[kFrontSteps];
  cuda::Accumulator<1, kConsumerColumns> gradient_;
};

}  // namespace tw::sm90
