// Converts a row of bf16 queries to fp16, for a GEMM with keys that were widened from e4m3.
#pragma once

#include "cuda/tile/accumulator.cuh"

namespace tw::cuda {

// A quad of lanes holds the row, and pair(i) refers to a lane's i-th packed pair. They are scaled
// by the power of two that puts the row's largest element in fp16's top binade, and its inverse is
// returned. That is exact for every element down to 2^-32 of the largest.
template <int kPairs, class Pair>
TW_DEVICE float rescale_row_to_half(Pair pair) {
  const auto low = [&](int i) TW_LAMBDA { return __uint_as_float(pair(i) << 16); };
  const auto high = [&](int i) TW_LAMBDA { return __uint_as_float(pair(i) & 0xFFFF0000U); };
  float top = 0x1p-64F;
  TW_UNROLL
  for (int i = 0; i < kPairs; ++i) top = fmaxf(top, fmaxf(fabsf(low(i)), fabsf(high(i))));
  const int excess = (__float_as_int(Accumulator<1, 16>::max_across_row(top)) >> 23) - (127 + 15);
  const float gain = __int_as_float((127 - excess) << 23);
  TW_UNROLL
  for (int i = 0; i < kPairs; ++i) pair(i) = ptx::pack<Half>(low(i) * gain, high(i) * gain);
  return __int_as_float((127 + excess) << 23);
}

}  // namespace tw::cuda
