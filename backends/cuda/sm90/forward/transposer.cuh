// In fp8, a further warpgroup transposes each tile of V between the producer and the consumers.
#pragma once

#include "cuda/sm90/forward/fp8_value_layout.cuh"
#include "cuda/sm90/forward/state.cuh"

namespace tw::sm90 {

template <class Config>
TW_DEVICE void transpose_values(ForwardShared<Config>& shared, int warp) {
  PipelineState<Config::kStages> slot;
  shared.for_each_job([&](const typename Config::Job& job) TW_LAMBDA {
    for (int left = cuda::uniform(job.walk.remaining()); left > 0; --left, slot.advance()) {
      shared.v_pipeline.wait(slot);
      Fp8ValueLayout<typename Config::ValueTile>::transpose(shared.v[slot.stage], warp);
      ptx::fence_async_proxy();
      shared.v_transposed[slot.stage].arrive();
    }
  });
}

}  // namespace tw::sm90
