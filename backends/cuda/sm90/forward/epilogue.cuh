// A consumer's epilogue: O is normalised, rounded and staged in shared memory, from where the
// producer stores it by TMA. It has two halves, so that the next job's softmax can go between them.
#pragma once

#include "cuda/sm90/forward/state.cuh"
#include "cuda/tile/epilogue.cuh"

namespace tw::sm90 {

template <class Config>
class Epilogue {
 public:
  using Output = typename Config::Output;
  using Scales = OutputScales<typename Config::Scores>;

  TW_DEVICE Epilogue(const Problem& problem, ForwardShared<Config>& shared, int group)
      : problem_(problem), shared_(shared), group_(group) {}

  // Where this lane points stmatrix in the warpgroup's output buffer.
  [[nodiscard]] TW_DEVICE std::uint32_t buffer() const {
    return warp_block(shared_.out[group_ % Config::kOutputBuffers]);
  }

  // Jobs take the stages in order, so a stage's parity is that of the job's number.
  TW_DEVICE void wait_for_buffer(JobSlot at) const {
    shared_.output_free[group_].wait(at.stage % 2);
  }

  // The half with the branches. A float32 output is written here, straight from the registers.
  TW_DEVICE void prepare(Output& output, Scales& scales, JobSlot at) const {
    clear_empty_rows(output, scales);
    if constexpr (Config::kFp8) scales.multiply(shared_.scales[at.stage].value);
    if constexpr (!kSharesBuffer) wait_for_buffer(at);
    if (TW_RARELY(problem_.out_type == DType::kFloat32)) {
      const auto& job = shared_.jobs[at.stage];
      scale_rows(output, scales.factor);
      cuda::store_float_rows(
          output,
          {problem_.out, job.batch, job.head, job.sequence.query_rows, {0, problem_.value_size}},
          job.first_row(group_, problem_) + warp_row() + cuda::lane_row());
    }
  }

  // The straight-line half, which ends the job. The producer ignores its copy of a float32 output.
  TW_DEVICE void stage(Output& output, const Scales& scales, JobSlot at) const {
    scale_rows(output, scales.factor);
    // A shared buffer is awaited as late as possible, since the other consumer has just used it.
    if constexpr (kSharesBuffer) wait_for_buffer(at);
    const std::uint32_t block = buffer();
    TW_UNROLL
    for (int step = 0; step < Output::kSteps; ++step) {
      ptx::store_matrices(Tile::step(block, 0, 2 * step),
                          output.template packed<typename Tile::Element>(0, step));
    }
    __syncwarp();
    shared_.output_staged[group_].arrive();
    shared_.job_pipeline.release(at);
  }

 private:
  using Tile = typename Config::OutputTile;
  static constexpr bool kSharesBuffer = Config::kOutputBuffers < Config::kConsumers;

  const Problem& problem_;
  ForwardShared<Config>& shared_;
  const int group_;
};

}  // namespace tw::sm90
