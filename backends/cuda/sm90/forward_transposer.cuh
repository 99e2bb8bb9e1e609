// In fp8, a further warpgroup transposes each tile of V between the producer and the consumers.
#pragma once

#include "cuda/sm90/forward_state.cuh"

namespace tw::sm90 {

template <class Config>
TW_DEVICE void transpose_values(ForwardShared<Config>& shared, int warp) {
  Cursor<Config::kStages> slot;
  shared.for_each_job([&](const Job& job) TW_LAMBDA {
    for (int left = cuda::uniform(job.key_tiles); left > 0; --left, slot.advance()) {
      shared.v_pipeline.wait(slot);
      Config::Fp8Values::transpose(shared.v[slot.stage], warp);
      ptx::fence_async_proxy();
      __syncwarp();
      shared.v_transposed[slot.stage].warp_arrive();
    }
  });
}

}  // namespace tw::sm90
