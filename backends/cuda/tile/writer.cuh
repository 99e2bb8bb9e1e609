// Lends some of a kernel's threads to core/tasks/unowned.hpp.
#pragma once

#include "core/tasks/unowned.hpp"
#include "cuda/tile/accumulator.cuh"

namespace tw::cuda {

// For a thread in the nth of so many blocks.
TW_DEVICE Writer warps_of_blocks(unsigned nth, unsigned blocks) {
  const unsigned warps = blockDim.x / kWarpSize;
  return {static_cast<int>(nth * warps + threadIdx.x / kWarpSize), static_cast<int>(blocks * warps),
          lane_index(), kWarpSize};
}

// For a thread in one of the grid's first `blocks` blocks. The grid may have fewer than that.
TW_DEVICE Writer warps_of_first_blocks(unsigned blocks) {
  return warps_of_blocks(blockIdx.x, smaller<unsigned>(gridDim.x, blocks));
}

}  // namespace tw::cuda
