// A consumer's first GEMM, S = Q K, with its ends of the Q and K pipelines.
#pragma once

#include "cuda/sm90/forward/state.cuh"
#include "cuda/sm90/gemm.cuh"

namespace tw::sm90 {

template <class Config>
class QkGemm {
 public:
  using Scores = typename Config::Scores;

  TW_DEVICE QkGemm(ForwardShared<Config>& shared, int group) : shared_(shared), group_(group) {}

  // At the start of a job.
  TW_DEVICE void wait_for_queries() {
    shared_.q_pipeline[group_].wait(query_slot_);
    if constexpr (Config::kQueryInRegisters) load_operand(query_, query_buffer());
  }

  TW_DEVICE void end_job() { query_slot_.advance(); }

  TW_DEVICE void wait_for_keys() { shared_.k_pipeline.wait(key_slot_); }

  TW_DEVICE void issue(Scores& scores) {
    const ptx::Descriptor keys(ptx::shared_address(&shared_.k[key_slot_.stage]), 0);
    const ptx::Descriptor queries(ptx::shared_address(&query_buffer()), 0);
    if constexpr (Config::kQueryInRegisters) ptx::pin(query_);
    ptx::wgmma_fence();
    TW_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const std::uint64_t b = keys.at(KeyTile::offset(0, 2 * step));
      if constexpr (Config::kQueryInRegisters) {
        ptx::wgmma<Element, false>(scores.blocks[0], query_[step], b, step > 0);
      } else {
        ptx::wgmma<Element, false>(scores.blocks[0], queries.at(QueryTile::offset(0, 2 * step)), b,
                                   step > 0);
      }
    }
    ptx::wgmma_commit();
  }

  // Waits for S, though not for the kLaterGemms issued since, and releases the stages that it read.
  template <int kLaterGemms>
  TW_DEVICE void collect(Scores& scores, bool first_tile, bool last_tile) {
    ptx::wgmma_wait<kLaterGemms>();
    ptx::pin(scores.blocks[0]);
    shared_.k_pipeline.release(key_slot_);
    key_slot_.advance();
    if (Config::kQueryInRegisters ? first_tile : last_tile)
      shared_.q_pipeline[group_].release(query_slot_);
  }

 private:
  using Element = typename Config::Element;
  using QueryTile = typename Config::QueryTile;
  using KeyTile = typename Config::KeyTile;
  static constexpr int kSteps = Config::kHeadSize / ptx::kWgmmaK<Element>;

  [[nodiscard]] TW_DEVICE const QueryTile& query_buffer() const {
    return shared_.q[group_][query_slot_.stage];
  }

  ForwardShared<Config>& shared_;
  const int group_;
  PipelineState<Config::kQueryStages> query_slot_;
  PipelineState<Config::kStages> key_slot_;
  ptx::Matrices query_[Config::kQueryInRegisters ? kSteps : 1];
};

}  // namespace tw::sm90
