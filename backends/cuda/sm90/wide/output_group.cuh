// An output warpgroup of the wide kernel: O += P V for half of the columns, and its share of
// gathering.
#pragma once

#include "cuda/sm90/gemm.cuh"
#include "cuda/sm90/wide/gather.cuh"
#include "cuda/tile/epilogue.cuh"

namespace tw::sm90 {

template <class Config>
class OutputGroup {
 public:
  TW_DEVICE OutputGroup(const ServingArguments& arguments, WideShared<Config>& shared, int half)
      : arguments_(arguments), shared_(shared), first_column_(half * kColumns) {}

  TW_DEVICE void run() {
    for (int slot = 0;; slot ^= 1) {
      ptx::barrier_sync_unaligned(kJobPosted, Config::kThreads);
      const WideJob& job = shared_.jobs[slot];
      if (cuda::uniform(job.batch) == ServingJob::kNone) break;
      output_ = {};
      if (const int tiles = cuda::uniform(job.tiles); tiles != 0) main_loop(job, tiles);
      shared_.factors_posted.wait(slot);
      apply_factors(job);
      for_each_row<Output>([&](int r) TW_LAMBDA { write_row(job, r); });
    }
    ptx::commit_copies();  // A thread may not end while its copies are in flight.
    ptx::wait_for_copies<0>();
  }

 private:
  using Element = typename Config::Element;
  using Output = typename Config::Output;
  using Gather = WideGather<Config>;
  static constexpr int kColumns = Config::kValueSize / 2;

  // A tile is requested so many tiles ahead of its P V, into the stage that the last P V has freed.
  // The requests go under the present P V, but for a separate K, which is wanted sooner than its V.
  static constexpr int kLead = Config::kStages - 1;
  // An fp8 tile is widened so many ahead. With fewer, its Q K could not release the P before it.
  static constexpr int kWideningLead = 2;

  TW_DEVICE void main_loop(const WideJob& job, int tiles) {
    Gather gather(arguments_, shared_, job);
    fill_stages(gather, tiles);
    TW_NO_UNROLL
    for (int tile = 0; tile < tiles; ++tile, slot_.advance()) {
      const bool requests = tile + kLead < tiles;
      if (requests) {
        ptx::barrier_sync(kOutputGroups, Config::kGatherThreads);  // The last tile's stage is free.
        if constexpr (!Config::kLatent) gather.request_keys(tile + kLead, stage_after(kLead));
      }
      shared_.weights_full[slot_.stage].wait(slot_.phase);
      rescale();
      issue_pv();
      if (requests) {
        if constexpr (Config::kLatent) {
          gather.request_keys(tile + kLead, stage_after(kLead));
        } else {
          gather.request_values(tile + kLead, stage_after(kLead));
        }
      }
      if constexpr (Config::kFp8) {
        ptx::commit_copies();
        ptx::wait_for_copies<kLead - kWideningLead>();
        if (tile + kWideningLead < tiles) gather.widen(stage_after(kWideningLead));
      }
      ptx::wgmma_wait<0>();
      ptx::pin(output_.blocks[0]);
    }
  }

  TW_DEVICE void fill_stages(Gather& gather, int tiles) const {
    TW_NO_UNROLL
    for (int tile = 0; tile < kLead; ++tile) {
      if (tile < tiles) {
        gather.request_keys(tile, stage_after(tile));
        if constexpr (!Config::kLatent) gather.request_values(tile, stage_after(tile));
      }
      if constexpr (Config::kFp8) ptx::commit_copies();
    }
    if constexpr (Config::kFp8) {
      ptx::wait_for_copies<kLead - kWideningLead>();
      TW_NO_UNROLL
      for (int tile = 0; tile < smaller(tiles, int{kWideningLead}); ++tile)
        gather.widen(stage_after(tile));
    }
  }

  [[nodiscard]] TW_DEVICE int stage_after(int tiles) const {
    PipelineState<Config::kStages> later = slot_;
    later.advance(tiles);
    return later.stage;
  }

  TW_DEVICE void rescale() {
    const float2 factors = shared_.rescales[slot_.stage][threadIdx.x % kGroupThreads];
    const PerRow<Output> own{{factors.x, factors.y}};
    if (TW_RARELY(Output::any(own[0] != 1 || own[1] != 1))) scale_rows(output_, own);
  }

  TW_DEVICE void issue_pv() {
    const ptx::Descriptor p = operand(shared_.weights[slot_.stage / 2U]);
    const unsigned first = slot_.stage % 2U * Config::kKeyTile;
    const ptx::Descriptor v = operand(shared_.stages[slot_.stage].values(), 0, first_column_);
    ptx::pin(output_.blocks[0]);
    ptx::wgmma_fence();
    TW_UNROLL
    for (int key = 0; key < Config::kKeyTile; key += 16) {
      ptx::wgmma<Element, true>(output_.blocks[0], p.at((first + key) * sizeof(Element)),
                                v.at(Config::KeyTile::offset(key, 0)), true);
    }
    ptx::wgmma_commit();
  }

  TW_DEVICE void apply_factors(const WideJob& job) {
    OutputScales<Output> scales;
    for_each_row<Output>([&](int r) TW_LAMBDA {
      scales.factor[r] = job.factors[held_row(r)];
      scales.empty[r] = job.empty[held_row(r)];
    });
    normalise(output_, scales);
    ptx::pin(output_.blocks[0]);  // In place, for there are no registers to spare.
  }

  // Straight from the registers: to out, or for a split, to the workspace.
  TW_DEVICE void write_row(const WideJob& job, int r) {
    const Problem& problem = arguments_.problem;
    const GqaRow row = row_of(arguments_, job, held_row(r));
    cuda::RowOf<Output> values{output_, r};
    const Interval columns{first_column_, problem.value_size};
    if (cuda::uniform(job.splits) == 1) {
      cuda::store_rows<Element>(
          values, problem.out_type,
          {problem.out, job.batch, row.head, job.sequence.query_rows, columns}, row.token);
    } else if (row.token < job.sequence.query_rows.size()) {
      const View partials{
          arguments_.schedule.partials(job.first_partial, job.splits, row).output(job.split)};
      cuda::store_float_rows(values, {partials, 0, 0, {0, 1}, columns}, 0);
    }
  }

  const ServingArguments& arguments_;
  WideShared<Config>& shared_;
  const int first_column_;
  PipelineState<Config::kStages> slot_;
  Output output_;
};

}  // namespace tw::sm90
