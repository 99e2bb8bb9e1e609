// Decoding on sm_80, which widens fp8 with integer instructions.
#pragma once

#include "cuda/decode/async.cuh"

namespace tw::sm80 {

namespace decode_policies = cuda::decode_policies;

struct DecodeChip {
  using Mma = ptx::MmaK16;
  static constexpr bool kConvertsFloat8 = false;
  static constexpr bool kOverlapsGrids = false;
};

template <class Element, const cuda::DecodePolicy& kPolicy>
constexpr Kernel decode(const char* name) {
  return cuda::async_decode<Element, DecodeChip, kPolicy>(name);
}

}  // namespace tw::sm80
