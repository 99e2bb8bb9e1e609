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
      : arguments_(arguments),
        shared_(shared),
        gather_(arguments, shared),
        first_column_(half * kColumns) {}

  TW_DEVICE void run() {
    for (int slot = 0;; slot ^= 1) {
      shared_.lockstep();  // The job is posted.
      const WideJob& job = shared_.jobs[slot];
      if (cuda::uniform(job.batch) == ServingJob::kNone) break;
      main_loop(job);
      shared_.lockstep();  // The factors are posted, and every stage is free.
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

  TW_DEVICE void main_loop(const WideJob& job) {
    const int tiles = cuda::uniform(job.tiles);
    const unsigned first_stage = slot_.stage;
    TW_NO_UNROLL
    for (int tile = -Gather::kKeyLead; tile < 0; ++tile) gather_.step(job, tile, first_stage);
    output_ = {};
    TW_NO_UNROLL
    for (int tile = 0; tile < tiles; ++tile, slot_.advance()) {
      shared_.lockstep();  // This tile's P is stored, and no warp still reads the last tile's V.
      rescale(shared_.rescales[tile % 2]);
      if constexpr (!Config::kLatent) shared_.values_full[slot_.stage].wait(slot_.phase);
      ptx::fence_async_proxy();  // P and V were written through the generic proxy.
      issue_pv(tile % 2);
      gather_.step(job, tile, first_stage);
      ptx::wgmma_wait<0>();
      ptx::pin(output_.blocks[0]);
    }
  }

  TW_DEVICE void rescale(const float* factors) {
    const PerRow<Output> own{{factors[held_row(0)], factors[held_row(1)]}};
    if (TW_RARELY(Output::any(own[0] != 1 || own[1] != 1))) scale_rows(output_, own);
  }

  TW_DEVICE void issue_pv(int buffer) {
    const ptx::Descriptor p = operand(shared_.p);
    const ptx::Descriptor v = operand(shared_.stages[slot_.stage].values(), 0, first_column_);
    ptx::pin(output_.blocks[0]);
    ptx::wgmma_fence();
    TW_UNROLL
    for (int key = 0; key < Config::kKeyTile; key += 16) {
      ptx::wgmma<Element, true>(output_.blocks[0],
                                p.at((buffer * Config::kKeyTile + key) * sizeof(Element)),
                                v.at(Config::KeyTile::offset(key, 0)), true);
    }
    ptx::wgmma_commit();
  }

  // Straight from the registers: to out, or for a split, to the workspace.
  TW_DEVICE void write_row(const WideJob& job, int r) {
    const Problem& problem = arguments_.problem;
    const GqaRow row = job.row(arguments_, held_row(r));
    const float factor = job.factors[held_row(r)];
    const bool is_empty = job.empty[held_row(r)];
    cuda::RowOf<Output> values{output_, r};
    for_each_element(values, [&](float& x, int, int) TW_LAMBDA { x = is_empty ? 0 : x * factor; });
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
  const Gather gather_;
  const int first_column_;
  PipelineState<Config::kStages> slot_;
  Output output_;
};

}  // namespace tw::sm90
