// The sm_80 forward kernel, which is that of mma/forward_async.cuh.
#pragma once

#include "cuda/mma/forward_async.cuh"
#include "cuda/sm80/policies.hpp"

namespace tw::sm80 {

template <class Element, const ForwardPolicy& kPolicy>
constexpr Kernel forward(const char* name) {
  static_assert(sizeof(cuda::MmaShared<Element, kPolicy>) <= kSharedLimit);
  return cuda::async_forward<Element, kPolicy>(name);
}

}  // namespace tw::sm80
