// Lends some of a kernel's threads to core/unowned.hpp.
#pragma once

#include "core/unowned.hpp"
#include "cuda/common/accumulator.cuh"

namespace tw::cuda {

// For a thread in one of them. The grid may have fewer.
TW_DEVICE Writer warps_of_first_blocks(unsigned blocks) {
  const unsigned warps = blockDim.x / kWarpSize;
  return {static_cast<int>(blockIdx.x * warps + threadIdx.x / kWarpSize),
          static_cast<int>(smaller<unsigned>(gridDim.x, blocks) * warps), lane_index(), kWarpSize};
}

}  // namespace tw::cuda
