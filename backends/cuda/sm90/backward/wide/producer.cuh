// The producer warpgroup of the wide backward kernel. One warp is the walker. Of the next two, one
// loads the late tiles and the first consumer's held operand, and the other loads the early tiles
// and the second consumer's. The last prefetches any bias and mask.
#pragma once

#include "cuda/ptx/copy.cuh"
#include "cuda/sm90/backward/clean_loader.cuh"
#include "cuda/sm90/backward/wide/walker.cuh"

namespace tw::sm90 {

template <class Config>
class WideProducer {
 public:
  TW_DEVICE WideProducer(const typename Config::Arguments& arguments,
                         WideBackwardShared<Config>& shared)
      : arguments_(arguments), problem_(arguments.pass.problem), shared_(shared) {}

  TW_DEVICE void run(int warp) {
    if (warp == 0) WideWalker<Config>(arguments_, shared_).run();
    if (warp == 1 || warp == 2) load_tiles(warp - 1);
    if (warp == 3) prefetch_entries();
  }

 private:
  using Job = typename Config::Job;

  [[nodiscard]] TW_DEVICE TileSource held_by(const Job& job) const {
    if constexpr (Config::kHoldsKeys) {
      return SequenceSource::of_keys(problem_, job).tile(job.kv_head, job.first_key);
    } else {
      return SequenceSource::of_queries(problem_, job).tile(job.head, job.first_row);
    }
  }

  // The job must have steps.
  template <class Body>
  TW_DEVICE void for_each_step(Body body) {
    for (bool is_last = false; !is_last; step_slot_.advance()) {
      shared_.step_pipeline.wait(step_slot_);
      const StepPlace place = shared_.steps[step_slot_.stage].place;
      is_last = cuda::uniform(shared_.steps[step_slot_.stage].is_last) != 0;
      __syncwarp();
      shared_.step_pipeline.release(step_slot_);
      body(place);
    }
  }

  // `which` is kLate or kEarly, and so also a consumer.
  TW_DEVICE void load_tiles(int which) {
    const bool is_of_scores = (which == kLate) == Config::kNeedsDp;  // Q or K, and not dO or V.
    const CUtensorMap& of_rows = is_of_scores ? arguments_.q : arguments_.d_out;
    const CUtensorMap& of_keys = is_of_scores || !Config::kNeedsDp ? arguments_.k : arguments_.v;
    auto& pipeline = shared_.pipelines[which];
    CleanLoader loader(shared_.ragged_landed[which]);
    PipelineState<Config::kStages> slot;
    PipelineState<1> back_slot;

    const auto load_held = [&](auto& tile, TileSource from, int column, ptx::MBarrier& full)
                               TW_LAMBDA {
                                 from.corner.column = Config::first_column(which) + column;
                                 loader.load_tile(tile, Config::kHoldsKeys ? of_keys : of_rows,
                                                  from, full, ptx::L2Policy::kEvictFirst);
                               };
    shared_.jobs.follow([&](const Job& job) TW_LAMBDA {
      if (!Config::has_steps(job)) return;
      load_held(shared_.front(slot.stage, which), held_by(job), 0, pipeline.acquire(slot));
      load_held(shared_.backs[which], held_by(job), Config::Front::kColumns,
                shared_.back_pipelines[which].acquire(back_slot));
      slot.advance();
      back_slot.advance();

      int kv_head = 0;
      if constexpr (!Config::kHoldsKeys) kv_head = problem_.kv_head_of(job.head);
      const auto streamed = Config::kHoldsKeys ? SequenceSource::of_queries(problem_, job)
                                               : SequenceSource::of_keys(problem_, job);
      for_each_step([&](StepPlace place) TW_LAMBDA {
        const TileSource from = Config::kHoldsKeys ? streamed.tile(place.head, place.first_row)
                                                   : streamed.tile(kv_head, place.first_key);
        loader.load_tile(shared_.tiles[slot.stage][which], Config::kHoldsKeys ? of_rows : of_keys,
                         from, pipeline.acquire(slot), ptx::L2Policy::kNormal);
        slot.advance();
      });
    });
  }

  // The consumers read these between their GEMMs, where a trip to memory would stall the tensor
  // cores. Steps are posted some way ahead of them.
  TW_DEVICE void prefetch_entries() {
    const auto prefetch = [&](const View& tensor, int entry_bytes, TileCoord at) TW_LAMBDA {
      constexpr int kSectorBytes = 32;
      const int last_row = smaller(at.row + Config::kQueryTile, problem_.queries) - 1;
      const int end_key = smaller(at.key + Config::kKeyTile, problem_.keys);
      TW_NO_UNROLL
      for (int row = at.row + cuda::lane_index(); row <= last_row; row += cuda::kWarpSize) {
        const std::int64_t first =
            at.batch * tensor.batch_stride + at.head * tensor.head_stride + row * tensor.row_stride;
        TW_NO_UNROLL
        for (int key = at.key; key < end_key; key += kSectorBytes / entry_bytes) {
          ptx::prefetch_to_l1(static_cast<const char*>(tensor.data) +
                              (first + key * tensor.column_stride) * entry_bytes);
        }
      }
    };
    shared_.jobs.follow([&](const Job& job) TW_LAMBDA {
      if (!Config::has_steps(job)) return;
      for_each_step([&](StepPlace place) TW_LAMBDA {
        const unsigned modifiers = problem_.scales.modifiers & ~place.skipped_modifiers(problem_);
        const TileCoord at{job.batch, place.head, place.first_row, place.first_key};
        if (modifiers & kBiasModifier) {
          const bool is_float = problem_.bias_type == DType::kFloat32;
          prefetch(problem_.bias, is_float ? 4 : 2, at);
        }
        if (modifiers & kMaskModifier) prefetch(problem_.mask, 1, at);
      });
    });
  }

  const typename Config::Arguments& arguments_;
  const TypedProblem<float>& problem_;
  WideBackwardShared<Config>& shared_;
  PipelineState<kPostedSteps> step_slot_;
};

}  // namespace tw::sm90
