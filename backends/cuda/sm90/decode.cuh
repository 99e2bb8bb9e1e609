// Decoding on sm_90. Memory is the limit, so mma and cp.async do as well as wgmma and TMA would,
// and they take any page size and fp8. Hopper adds an instruction that converts fp8, and starts
// the split-KV combine early.
#pragma once

#include "cuda/decode/async.cuh"

namespace tw::sm90 {

namespace decode_policies = cuda::decode_policies;

struct DecodeChip {
  using Mma = ptx::MmaK16;
  static constexpr bool kConvertsFloat8 = true;
  static constexpr bool kOverlapsGrids = true;
};

template <class Element, const cuda::DecodePolicy& kPolicy>
constexpr Kernel decode(const char* name) {
  return cuda::async_decode<Element, DecodeChip, kPolicy>(name);
}

}  // namespace tw::sm90
