// A consumer's second GEMM, O += P V, with its end of the V pipeline. P is the A operand, in
// registers. There is one class for 16-bit types, and one for fp8.
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/forward/epilogue.cuh"
#include "cuda/sm90/forward/fp8_value_layout.cuh"
#include "cuda/sm90/forward/two_level_accumulator.cuh"

namespace tw::sm90 {

template <class Config>
class PvGemmBase {
 public:
  using Scores = typename Config::Scores;
  using Output = typename Config::Output;

  TW_DEVICE explicit PvGemmBase(ForwardShared<Config>& shared) : shared_(shared) {}

  // Whether the next GEMM adds to O. The first of a job overwrites it, so O is never zeroed.
  TW_DEVICE void set_accumulates(bool accumulates) { accumulates_ = accumulates; }

  // Waits for every GEMM in flight, and releases the stage of V.
  TW_DEVICE void collect() {
    ptx::wgmma_wait<0>();
    ptx::pin(output_.blocks[0]);
    shared_.v_pipeline.release(slot_);
    slot_.advance();
  }

 protected:
  using Element = typename Config::Element;
  using ValueTile = typename Config::ValueTile;
  static constexpr int kDepth = ptx::kWgmmaK<Element>;
  static constexpr int kSteps = Config::kKeyTile / kDepth;

  // Fences the registers, and returns the descriptor of V.
  TW_DEVICE ptx::Descriptor begin_issue() {
    const ptx::Descriptor values(ptx::shared_address(&shared_.v[slot_.stage]),
                                 ValueTile::kPanelBytes);
    ptx::pin(output_.blocks[0]);
    ptx::pin(p_);
    ptx::wgmma_fence();
    return values;
  }

  ForwardShared<Config>& shared_;
  PipelineState<Config::kStages> slot_;
  bool accumulates_ = false;
  ptx::Matrices p_[kSteps];
  Output output_;
};

template <class Config>
class PvGemm : public PvGemmBase<Config> {
  using Base = PvGemmBase<Config>;

 public:
  using Base::Base;

  TW_DEVICE void set_p(const typename Base::Scores& p) {
    TW_UNROLL
    for (int step = 0; step < Base::kSteps; ++step)
      this->p_[step] = p.template packed<typename Base::Element>(0, step);
    ptx::pin(this->p_);
  }

  TW_DEVICE void issue() {
    this->shared_.v_pipeline.wait(this->slot_);
    const ptx::Descriptor values = this->begin_issue();
    TW_UNROLL
    for (int step = 0; step < Base::kSteps; ++step) {
      ptx::wgmma<typename Base::Element, true>(
          this->output_.blocks[0], this->p_[step],
          values.at(Base::ValueTile::offset(Base::kDepth * step, 0)),
          step > 0 || this->accumulates_);
    }
    ptx::wgmma_commit();
  }

  template <class Factors>
  TW_DEVICE void rescale(const Factors& factors) {
    scale_rows(this->output_, factors);
  }

  // After the last collect() of a job.
  TW_DEVICE typename Base::Output& result(const Epilogue<Config>& /*epilogue*/) {
    return this->output_;
  }
};

// V comes from the transposer, in squares, and O has a second level.
template <class Config>
class Fp8PvGemm : public PvGemmBase<Config> {
  using Base = PvGemmBase<Config>;
  using Layout = Fp8ValueLayout<typename Config::ValueTile>;

 public:
  using Base::Base;

  TW_DEVICE void set_p(const typename Base::Scores& p) {
    TW_UNROLL
    for (int step = 0; step < Base::kSteps; ++step) this->p_[step] = Layout::weights(p, step);
    ptx::pin(this->p_);
  }

  TW_DEVICE void issue() {
    using Squares = float[Layout::kAcross][Layout::kSide / 2];
    this->shared_.v_transposed[this->slot_.stage].wait(this->slot_.phase);
    const ptx::Descriptor values = this->begin_issue();
    TW_UNROLL
    for (int step = 0; step < Base::kSteps; ++step) {
      TW_UNROLL
      for (int square = 0; square < Layout::kAcross; ++square) {
        ptx::wgmma<Float8, false>(reinterpret_cast<Squares&>(this->output_.blocks)[square],
                                  this->p_[step],
                                  values.at(Layout::operand(Base::kDepth * step, square)),
                                  step > 0 || this->accumulates_);
      }
    }
    ptx::wgmma_commit();
    second_level_.count(Config::kKeyTile);
  }

  template <class Factors>
  TW_DEVICE void rescale(const Factors& factors) {
    scale_rows(this->output_, factors);
    second_level_.rescale(factors);
  }

  // Between a collect() and the next issue().
  TW_DEVICE void promote_if_due(const Epilogue<Config>& epilogue, JobSlot job) {
    if (!second_level_.is_due()) return;
    if (second_level_.is_empty()) epilogue.wait_for_buffer(job);
    second_level_.promote(this->output_, epilogue.buffer());
  }

  TW_DEVICE typename Base::Output& result(const Epilogue<Config>& epilogue) {
    second_level_.restore(this->output_, epilogue.buffer());
    return this->output_;
  }

 private:
  TwoLevelAccumulator<typename Config::Output, typename Config::OutputTile> second_level_;
};

}  // namespace tw::sm90
